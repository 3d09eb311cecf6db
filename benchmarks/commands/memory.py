"""Memory of all the processes of a vLLM engine on the weightless and bare models. Needs Linux.

It follows the weightless model through a long score, batches of scores of many shapes, a soak, and
smc with a 2,000-token prompt (smc-long) and with 320 contexts (smc-wide). It then follows the model
of `host` through whole rows for 192 contexts that grow from 6,000 to 7,000 tokens, `--runs` times.
Pages that the caller and the engine share count twice.
"""

import asyncio
import itertools
import sys
from dataclasses import replace
from pathlib import Path

import psutil
from tqdm import tqdm

from genlm.backend import load_model_by_name

from ..models import BARE, WEIGHTLESS, Plain, located, options
from ..populations import Population
from ..workloads import WORKLOADS

MIB = 1 << 20
# How many texts, and their tokens. One shape alone may not show that the heap fragments.
SCORED = (4, 4000), (3, 3000), (8, 1000), (32, 500), (64, 120), (5, 2500), (200, 40), (2, 2000)


def processes():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def mebibytes(field):
    """A field of /proc/PID/status, summed over the processes."""
    lines = "".join(Path(f"/proc/{p.pid}/status").read_text() for p in processes()).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_rise(function):
    for process in processes():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before = mebibytes("VmRSS")
    result = function()
    return mebibytes("VmHWM") - before, result


def add_arguments(parser):
    parser.add_argument("--rows", type=int, default=30_000, help="the length of the soak")
    parser.add_argument("--runs", type=int, default=8, help="of 1,000 steps of long contexts")


def check(plain, answers):
    error = max(plain.error(context, ids, values.tolist()) for context, ids, values in answers)
    if not error <= 1e-3:
        sys.exit(f"a row is off by {error} nats")


def print_quarters(readings, subject):
    for percent in (25, 50, 75, 100):
        reading = readings[max(len(readings) * percent // 100 - 1, 0)]
        print(f"| Resident at {percent}% of {subject} | {reading:.0f} |")


def main(args):
    print("| Measure | MiB |\n|---|--:|")
    follow_short_contexts(args)
    follow_long_contexts(args)


def follow_long_contexts(args):
    """Whole rows for 192 contexts that grow from 6,000 tokens, as lists and arrays by turns."""
    with located(BARE) as path, load_model_by_name(path, "vllm", options("vllm", "float32")) as lm:
        plain, readings, answers = Plain(path), [], []
        for seed in tqdm(range(args.runs), "long contexts", leave=False):
            population = Population("rows", 192, 6000, plain.vocabulary, 1000, seed % 2 == 0, seed)
            answers = asyncio.run(population.run(lm))
            readings.append(mebibytes("VmRSS"))
    check(plain, answers)
    print_quarters(readings, f"{1000 * args.runs:,} steps of 192 long contexts")


def follow_short_contexts(args):
    with located(WEIGHTLESS) as path:
        plain, seeds = Plain(path), itertools.count()
        lm = load_model_by_name(path, "vllm", options("vllm", "float32"))

    def fresh(name):
        return replace(WORKLOADS[name], vocabulary=plain.vocabulary, seed=next(seeds))

    def run(name):
        workload = fresh(name)
        return asyncio.run(workload.run(lm, *workload.prepare()))

    def score_batches():
        for count, length in SCORED:
            texts = [fresh("smc").tokens(length) for _ in range(count)]
            lm.batch_score_sync([(text[:1], text[1:]) for text in texts])

    print(f"| Resident after loading | {mebibytes('VmRSS'):.0f} |")
    ids = fresh("smc").tokens(4001)
    rise, scores = peak_rise(lambda: lm.score_sync(ids[:1], ids[1:]))
    check(plain, [(ids[:-1], ids[-1:], scores[-1:])])
    print(f"| Peak rise while scoring 4,000 tokens | {rise:.0f} |")
    print(f"| (A 4,000-row float32 matrix) | {4000 * plain.width * 4 / MIB:.0f} |")
    print(f"| Further peak rise while scoring batches | {peak_rise(score_batches)[0]:.0f} |")

    readings = []
    for _ in tqdm(range(-(-args.rows // fresh("smc").rows)), "soak", leave=False):
        check(plain, run("smc"))
        readings.append(mebibytes("VmRSS"))
    print_quarters(readings, f"a soak of {args.rows:,} smc rows")

    for name in ("smc-long", "smc-wide"):
        rise, answers = peak_rise(lambda name=name: run(name))
        check(plain, answers)
        print(f"| Further peak rise during {name} | {rise:.0f} |")
    lm.cleanup()
    print(f"| Resident after `cleanup()` | {mebibytes('VmRSS'):.0f} |")
