"""lm-eval on a multiple-choice task with a shared 5-shot prompt: our model and its `hf`.

A question has 4 choices. Each side runs once, after a warm-up, and `hf` counts at the best of
`--batch-sizes`.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.harness_tasks import evaluate, write_tasks

from ..models import located


def timed(path, folder, backend, batch_size):
    """Seconds for the task, after a warm-up on one of its questions, and its log-likelihoods."""
    from lm_eval.models.huggingface import HFLM

    from genlm.backend.harness import HarnessLM

    if backend:
        model = HarnessLM(path, backend, dtype="float32")
    else:
        model = HFLM(path, dtype="float32", device="cpu", batch_size=batch_size)
    evaluate(model, folder, ["choice"], limit=1)
    if backend:
        model.lm.clear_cache()
        model.lm.next_token_logprobs_sync([0])
    start = time.perf_counter()
    responses = evaluate(model, folder, ["choice"])["choice"]
    return time.perf_counter() - start, [value for doc in responses for value, _ in doc]


def add_arguments(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--backends", nargs="+", default=["hf"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--questions", type=int, default=16)


def main(args):
    def apart(*arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(timed, path, Path(folder), *arguments).result()

    with located(args.model) as path, tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder), args.questions)
        (best, expected), size = min((apart(None, size), size) for size in args.batch_sizes)
        print("| Model | Seconds | Speed | Largest difference, nats |\n|---|--:|--:|--:|")
        print(f"| Its `hf`, at its best batch size ({size}) | {best:.1f} | 1 | |")
        for backend in args.backends:
            seconds, values = apart(backend, None)
            error = max(abs(a - b) for a, b in zip(values, expected, strict=True))
            speed = best / seconds
            print(f"| Ours, `backend={backend}` | {seconds:.1f} | {speed:.1f} | {error:.0e} |")
            if not error <= 1e-2:
                sys.exit("the log-likelihoods differ")
