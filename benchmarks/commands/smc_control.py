"""Time whole SMC runs under a pattern: `lm.smc`, and genlm-control with our sampler and its own.

The pattern is for a JSON record. All share one engine, start each run with empty caches, and
resample systematically below half of the particles. Cells are medians in seconds, with the speed
relative to the faster of genlm-control's own samplers in brackets.
"""

import asyncio
import itertools
import re
import statistics
import sys
import time

from tqdm import tqdm

from ..constrained import PROMPT
from ..models import SMOLLM
from ..report import print_table
from ..samplers import SMC, THEIR_OWN, WITH_OURS, loaded, samplers

# genlm-control cannot fix a schema's separators, so all get a regular expression.
RECORD = (
    r'\{"name": "[A-Z][a-z]{1,11}", "age": [1-9][0-9], '
    r'"city": "[A-Z][a-z]{1,11}", "subscribed": (true|false)\}'
)
COLUMNS = SMC, WITH_OURS, *THEIR_OWN


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=[SMOLLM])
    parser.add_argument("--backend", default="vllm", choices=["vllm", "hf", "mlx"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--pattern", default=RECORD)
    parser.add_argument("--particles", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)


async def measure(model, args):
    """A row of the table. Samplers take turns, so that drift hits all alike."""
    times = {name: [] for name in COLUMNS}
    async with loaded(model, args) as (lm, _), samplers(lm, args.pattern) as found:
        prompt = lm.tokenizer.encode(PROMPT)
        for _, name in tqdm(list(itertools.product(range(args.repeats), COLUMNS)), leave=False):
            lm.clear_cache()
            start = time.perf_counter()
            posterior = await found[name](prompt, args.particles)
            times[name].append(time.perf_counter() - start)
            if not (posterior and all(re.fullmatch(args.pattern, text) for text in posterior)):
                sys.exit(f"{name} found no text, or one that does not match")
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min(medians[name] for name in THEIR_OWN)
    cells = [f"{seconds:.1f} ({best / seconds:.1f})" for seconds in medians.values()]
    return [model.split("/")[-1], *cells]


def main(args):
    print_table(["Model", *COLUMNS], [asyncio.run(measure(model, args)) for model in args.models])
