"""Time a step of many long contexts on a model that costs next to nothing, beside stock vLLM.

What is left is the host's work, which a GPU would not take over.

The model has one layer, one head, a 48-token window and 384 logits. The contexts share a prompt,
gain a token at each step, and are resampled at every fifth. The sampler's own appending is not
timed. "Gathered" is a call for each list, in one `asyncio.gather`. Generation is greedy.

A step is a 28-step run less a 4-step run, over 24. Cells are medians in milliseconds, with the
speed relative to stock vLLM in brackets.
"""

import contextlib
import itertools
import statistics
import sys
from dataclasses import replace

from tqdm import tqdm

from ..models import BARE, Plain, located
from ..populations import Population
from .speed import Host, has_gpu, tolerance

SHORT, LONG = 4, 28  # steps; the difference leaves out the intake of the prompts
# By heading: the host, the call, and the population's settings.
LISTS, GATHERED = {"as_lists": True}, {"as_lists": True, "is_gathered": True}
COLUMNS = {
    "Stock vLLM": ("stock", "generate", LISTS),
    "`batch_generate`": ("ours", "generate", {}),
    "Draws, arrays": ("ours", "draws", {}),
    "Draws, lists": ("ours", "draws", LISTS),
    "Draws, gathered": ("ours", "draws", GATHERED),
    "Rows, arrays": ("ours", "rows", {}),
    "Rows, lists": ("ours", "rows", LISTS),
    "Rows, gathered": ("ours", "rows", GATHERED),
}


def add_arguments(parser):
    parser.add_argument("--model", default=BARE)
    parser.add_argument("--backend", default="vllm", choices=["vllm", "hf", "mlx"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--sizes", nargs="+", type=int, default=[32, 192, 512])
    parser.add_argument("--lengths", nargs="+", type=int, default=[300, 6000, 32000])
    parser.add_argument("--repeats", type=int, default=5)


def step_milliseconds(host, population, seeds):
    """The time of one step, and the last step's answers."""
    short, _ = host.call(("step", replace(population, steps=SHORT, seed=next(seeds))))
    long, answers = host.call(("step", replace(population, steps=LONG, seed=next(seeds))))
    return 1000 * (long - short) / (LONG - SHORT), answers


def measure(hosts, columns, plain, size, length, args, seeds):
    """Each column's median. Columns take turns, so that drift hits all alike."""
    times = {heading: [] for heading in columns}
    turns = list(itertools.product(range(args.repeats + 1), columns))  # the first warms up
    for repeat, heading in tqdm(turns, f"{size} contexts of {length}", leave=False):
        host, call, settings = columns[heading]
        population = Population(call, size, length, plain.vocabulary, **settings)
        milliseconds, answers = step_milliseconds(hosts[host], population, seeds)
        times[heading] += [milliseconds] if repeat else []
        for answer in answers if repeat == args.repeats else ():
            error = plain.error(*answer, args.dtype)
            if not error <= tolerance(args.dtype):
                sys.exit(f"{heading} is off by {error} nats")
    return {heading: statistics.median(each) for heading, each in times.items()}


def cell(milliseconds, stock):
    ratio = "" if stock in (None, milliseconds) else f" ({stock / milliseconds:.2f})"
    return f"{milliseconds:.1f}{ratio}"


def main(args):
    columns = {k: v for k, v in COLUMNS.items() if v[0] == "ours" or args.backend == "vllm"}
    engine_opts = {"max_num_seqs": max(256, *args.sizes)}
    engine_opts |= {"gpu_memory_utilization": 0.4} if has_gpu() else {"block_size": 32}
    with located(args.model) as path, contextlib.ExitStack() as stack:
        plain, hosts, seeds = Plain(path), {}, itertools.count()
        for name in {host for host, _, _ in columns.values()}:
            hosts[name] = Host(name, path, args, engine_opts)
            stack.callback(hosts[name].close)
        print(f"| Contexts | Tokens | {' | '.join(columns)} |")
        print("|--:" * (2 + len(columns)) + "|")
        for size, length in itertools.product(args.sizes, args.lengths):
            times = measure(hosts, columns, plain, size, length, args, seeds)
            cells = [cell(each, times.get("Stock vLLM")) for each in times.values()]
            print(f"| {size} | {length:,} | {' | '.join(cells)} |", flush=True)
