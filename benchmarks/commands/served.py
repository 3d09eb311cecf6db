"""Time a population through `serve`, from one client process and from four, against a local one.

Answers are checked against a plain forward pass.

32 contexts grow from a 200-token prompt for 24 steps, on loopback. Four clients have 8 each. Times,
passes and bytes received are medians, for one step.
"""

import contextlib
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import time

from genlm.backend import load_model_by_name
from genlm.backend.llm._served.connecting import ClientSocket

from ..models import SMOLLM, WEIGHTLESS, Plain, download_smollm, located, options
from .speed import has_gpu, tolerance

PARTICLES, PROMPT_LENGTH, STEPS, RESAMPLED_EVERY = 32, 200, 24, 4
CALLS = {"generate": "`batch_generate`", "draws": "Draws", "rows": "Whole rows"}
RECEIVED = [0]  # bytes, by this process's connections
WORKER = {}


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=[WEIGHTLESS, SMOLLM])
    parser.add_argument("--backend", default="vllm", choices=["vllm", "hf", "mlx"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--calls", nargs="+", default=list(CALLS), choices=list(CALLS))
    parser.add_argument("--repeats", type=int, default=5)


def run_population(lm, call, size, seed, part=0):
    """Grow contexts from one prompt. Returns the last one, with some of its logprobs."""
    prompt = random.Random(seed).choices(range(1000), k=PROMPT_LENGTH)
    rng, contexts = random.Random(seed * 100 + part), [prompt] * size
    if call == "generate":
        made = lm.batch_generate_sync(contexts, STEPS, stop_ids=[])[0]
        return prompt + made.token_ids[:-1], made.token_ids[-1:], made.logprobs[-1:].tolist()
    for step in range(STEPS):
        if step:  # new tokens all differ, so that every context is computed
            parents = contexts if step % RESAMPLED_EVERY else rng.choices(contexts, k=size)
            contexts = [[*parent, part * size + n] for n, parent in enumerate(parents)]
        if call == "rows":
            rows = lm.batch_next_token_logprobs_sync(contexts)
        else:
            drawn = lm.batch_sample_next_sync(contexts)[0]
    if call == "rows":
        return contexts[0], None, rows[0].tolist()
    return contexts[0], [drawn.token_id], [drawn.model_logprob]


def start_client(address, barrier):
    receive = ClientSocket.data_received

    def count(self, data):
        RECEIVED[0] += len(data)
        receive(self, data)

    ClientSocket.data_received = count
    WORKER.update(lm=load_model_by_name(address), barrier=barrier)


def run_client(*arguments):
    lm = WORKER["lm"]
    steps, received = lm.stats.forward_steps, RECEIVED[0]
    WORKER["barrier"].wait()
    start = time.monotonic()
    answer = run_population(lm, *arguments)
    end = time.monotonic()
    return start, end, RECEIVED[0] - received, lm.stats.forward_steps - steps, answer


def measure(path, args, stack):
    """For each call and number of clients: (seconds, bytes, passes) of each repeat. 0 is local."""
    engine_opts = {"gpu_memory_utilization": 0.4} if has_gpu() else {}
    opts = options(args.backend, args.dtype, **engine_opts)
    command = [sys.executable, "-m", "genlm.backend", "serve", path, "--backend", args.backend]
    server = subprocess.Popen([*command, "--opts", json.dumps(opts)], stdout=subprocess.PIPE)
    stack.enter_context(server)
    stack.callback(server.terminate)
    address, spawn = server.stdout.readline().decode().strip(), multiprocessing.get_context("spawn")
    barriers = {count: spawn.Barrier(count) for count in (1, 4)}
    pools = {
        count: stack.enter_context(spawn.Pool(count, start_client, (address, barrier)))
        for count, barrier in barriers.items()
    }
    local = stack.enter_context(load_model_by_name(path, args.backend, opts))
    plain, runs, seed = Plain(path), {}, 0
    for call in args.calls:
        for repeat in range(args.repeats + 1):  # the first warms up. They take turns against drift.
            for count in 0, 1, 4:
                seed += 1
                if count:
                    tasks = [(call, PARTICLES // count, seed, part) for part in range(count)]
                    starts, ends, sizes, passes, answers = zip(
                        *pools[count].starmap(run_client, tasks, 1), strict=True
                    )
                    run = max(ends) - min(starts), sum(sizes), max(passes)
                else:
                    start = time.monotonic()
                    answers = [run_population(local, call, PARTICLES, seed)]
                    run = time.monotonic() - start, 0, STEPS
                if repeat:
                    runs.setdefault((call, count), []).append(run)
                elif not (error := plain.error(*answers[-1], args.dtype)) <= tolerance(args.dtype):
                    sys.exit(f"{call} from {count} clients is off by {error} nats")
    return runs


def main(args):
    rows = []
    for model in args.models:
        name = download_smollm() if model == SMOLLM else model
        with located(name) as path, contextlib.ExitStack() as stack:
            runs = measure(path, args, stack)
        for call in args.calls:
            local, one, four = (
                [statistics.median(each) / STEPS for each in zip(*runs[call, count], strict=True)]
                for count in (0, 1, 4)
            )
            ratios = [f"{local[0] / each[0]:.2f}" for each in (one, four)]
            cells = [f"{1000 * local[0]:.1f}", *ratios, f"{four[2]:.2f}", f"{one[1]:,.0f}"]
            rows.append(f"| {model.split('/')[-1]} | {CALLS[call]} | {' | '.join(cells)} |")
    print("| Model | Call | Local, ms | One client | Four | Four's passes | Bytes |")
    print("|---|---" + "|--:" * 5 + "|", *rows, sep="\n")
