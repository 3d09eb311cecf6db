"""Time what a vLLM worker does with a step's logits, on any device. It needs no vLLM."""

import statistics
import sys
import time

import numpy as np
import torch

from genlm.backend.llm._batch import Step
from genlm.backend.llm._reduce.ops import ROW, Analyze, Draw, Score, Top, floats
from genlm.backend.llm._reduce.transfer import wait_for
from genlm.backend.llm._tokens import pack
from genlm.backend.llm.vllm._messages import Reading, StepPlan
from genlm.backend.llm.vllm._shared_rows import SharedRows
from genlm.backend.llm.vllm._worker.capture import GlobalLogprobsCapture, read

from ..report import environment


def drawing(temperature=1.0, top_p=1.0):
    return lambda rng, width: Draw(temperature, 0, top_p, 0, None)


CASES = {
    "Whole rows, to pinned shared memory": lambda rng, width: ROW,
    "Whole rows, if pinning is refused": lambda rng, width: ROW,
    "Scores": lambda rng, width: Score(pack([int(rng.integers(width))])),
    "Top 10": lambda rng, width: Top(10),
    "Entropy and rank": lambda rng, width: Analyze(pack([int(rng.integers(width))]), 0),
    "Greedy draws": drawing(temperature=0),
    "Draws": drawing(),
    "Draws, each with its own bitmask": drawing(),
    "Draws with `top_p=0.9`": drawing(top_p=0.9),
}


def error(op, mask, answer, row):
    """How far an answer is from a float64 row."""
    match op:
        case Draw():
            token = int(answer[0])
            allowed = mask is None or mask[token // 8] >> token % 8 & 1
            return abs(answer[3] - row[token]) if allowed else np.inf
        case Score() | Analyze():
            return abs(answer[0] - row[np.frombuffer(op.targets, np.int32)[0]])
        case Top():
            return np.abs(answer[1::2] - np.sort(row)[: -op.k - 1 : -1]).max()
    return np.abs(answer - row).max()


def measure(label, count, width, device, repeats):
    """The median seconds from logits on the device to answers on the host, and the worst error."""
    callers = SharedRows.create(count, width)
    workers = SharedRows(callers.path, count, width)  # another mapping, as in another process
    callers.unlink()
    if "pinned" in label:
        workers.pin(device)
    capture, rng = GlobalLogprobsCapture(), np.random.default_rng(0)
    capture.start_publishing(width, workers)
    seconds, errors = [], []
    for _ in range(repeats + 1):  # the first warms up
        ops = [CASES[label](rng, width) for _ in range(count)]
        masks = [rng.bytes(-(-width // 8)) if "bitmask" in label else None for _ in ops]
        ids, seeds = list(range(count)), rng.integers(1 << 62, size=count).tolist()
        step, requests = (
            Step(ids, ops, masks, seeds, ids, [1] * count, [0] * count),
            [*map(str, ids)],
        )
        plan = StepPlan(
            last=Reading(0, step, requests), buffers={i: i for i in ids if ops[i] is ROW}
        )
        logits = (3 * torch.randn(count, width, device=device)).bfloat16()
        wait_for(device)
        start = time.perf_counter()
        capture.begin_step(plan, {})
        capture.capture(logits, requests)
        wait_for(device)
        last = read(capture.take_unread())[0].values[-1]
        seconds.append(time.perf_counter() - start)
        answer = callers.rows[-1].copy() if ops[-1] is ROW else floats(last)
        row = logits[-1].cpu().double().log_softmax(0).numpy()
        errors.append(error(ops[-1], masks[-1], answer, row))
    return statistics.median(seconds[1:]), np.max(errors)


def add_arguments(parser):
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 32, 128, 512])
    parser.add_argument("--width", type=int, default=151936)
    parser.add_argument("--repeats", type=int, default=21)


def main(args):
    print(environment(), file=sys.stderr)
    print(
        f"| Milliseconds, by rows in the step | {' | '.join(map(str, args.rows))} | Error, nats |"
    )
    print(f"|---|{'--:|' * (len(args.rows) + 1)}")
    for label in CASES:
        seconds, errors = zip(
            *(measure(label, n, args.width, args.device, args.repeats) for n in args.rows),
            strict=True,
        )
        print(f"| {label} | {' | '.join(f'{1e3 * s:.1f}' for s in seconds)} | {max(errors):.0e} |")
        if not np.max(errors) < 1e-3:
            sys.exit(f"wrong answers: {label}")
