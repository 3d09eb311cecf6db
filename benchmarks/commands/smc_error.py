"""Set each sampler's error against its seconds and tokens, and write a table, JSON and a plot.

The error is the total variation from the model's own distribution over `--texts`.

That distribution is enumerated over the texts' spellings, and the bound on its own error is
printed. It is genlm-control's target, so the spellings that `lm.smc` leaves out count as its error.
In the default texts the country comes last, so masking alone picks the name and the city without
regard to it.

A point is the mean error and the median cost of about `--seconds` of runs, and of at least 3. The
prompt is cached. Bars are standard errors. genlm-control may resample after each token, and
`lm.smc` after each choice, so their errors can differ for as many particles.
"""

import asyncio
import json
import math
import re
import statistics
import sys
import time
from pathlib import Path

from tqdm import tqdm

from .. import report
from ..enumeration import enumerate_texts
from ..models import SMOLLM, Plain
from ..samplers import loaded, samplers
from .speed import tolerance

PROMPT = "Our guests:\nMaria from Madrid, Spain.\nHans from Berlin, Germany.\n"
# The country comes last, so a mask alone chooses the name and the city without regard to it.
TEXTS = [
    f"{name} from {city}, France."
    for name in ("John", "Anna", "Pierre", "Marie")
    for city in ("London", "Paris", "Rome", "Lyon")
]
FEWEST_RUNS = 3


def add_arguments(parser):
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--backend", default="vllm", choices=["vllm", "hf", "mlx"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--texts", nargs="+", default=TEXTS)
    parser.add_argument("--particles", nargs="+", type=int, default=[4, 16, 64, 256, 1024])
    parser.add_argument("--seconds", type=float, default=6, help="of runs for each point")
    parser.add_argument(
        "--longest",
        type=float,
        default=2,
        help="seconds of a run, past which a sampler gets no more particles",
    )
    parser.add_argument("--out", type=Path, default=Path(".build/smc-error"), help="a file stem")


async def exact_posterior(lm, path, prompt, args):
    """The posterior, and a bound on its own error."""
    end = lm.tokenizer.eos_token_id
    ids = [*lm.tokenizer.encode(args.texts[0], add_special_tokens=False), end]
    error = (await lm.score(prompt, ids) - Plain(path).score(prompt, ids)).abs().mean()
    if not error <= tolerance(args.dtype):
        sys.exit(f"the logprobs are off by {error} nats")
    masses, left_out = await enumerate_texts(lm, prompt, args.texts, end)
    total = math.fsum(masses.values())
    return {text: mass / total for text, mass in masses.items()}, left_out / (total + left_out)


async def add_run(point, lm, sampler, prompt, exact):
    lm.clear_cache()
    lm.cache_kv(prompt)
    before, start = lm.stats, time.perf_counter()
    found = await sampler(prompt, point["particles"])
    point["seconds"].append(round(time.perf_counter() - start, 3))
    point["tokens"].append((lm.stats - before).tokens_computed)
    if not found.keys() <= exact.keys():
        sys.exit(f"{point['sampler']} found a text that is not allowed")
    overlap = sum(min(share, exact[text]) for text, share in found.items())
    point["errors"].append(round(1 - overlap, 4))


async def measure(lm, prompt, exact, args):
    """A point for each sampler and size. Samplers take turns, so that drift hits all alike."""
    points = []
    async with samplers(lm, "|".join(map(re.escape, args.texts))) as found:
        names = list(found)
        for size in tqdm(args.particles, leave=False):
            new = [
                {"sampler": name, "particles": size, "seconds": [], "tokens": [], "errors": []}
                for name in names
            ]
            while due := [
                point
                for point in new
                if len(point["seconds"]) < FEWEST_RUNS or sum(point["seconds"]) < args.seconds
            ]:
                for point in due:
                    await add_run(point, lm, found[point["sampler"]], prompt, exact)
            points += new
            names = [p["sampler"] for p in new if statistics.median(p["seconds"]) < args.longest]
    return points


def table(points, sizes):
    rows = {point["sampler"]: dict.fromkeys(sizes, "") for point in points}
    for point in points:
        error, seconds = statistics.mean(point["errors"]), statistics.median(point["seconds"])
        rows[point["sampler"]][point["particles"]] = f"{error:.2f} in {seconds:.1f} s"
    return report.markdown(
        ["Particles", *sizes], [[name, *row.values()] for name, row in rows.items()]
    )


async def run(args):
    async with loaded(args.model, args) as (lm, path):
        prompt = lm.tokenizer.encode(args.prompt)
        exact, bound = await exact_posterior(lm, path, prompt, args)
        points = await measure(lm, prompt, exact, args)
    return {"exact": exact, "exact_within": bound, "points": points}


def main(args):
    results, machine = asyncio.run(run(args)), report.environment()
    settings = {name: vars(args)[name] for name in ("model", "backend", "dtype", "prompt")}
    text = table(results["points"], args.particles)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.with_suffix(".json").write_text(json.dumps(settings | machine | results) + "\n")
    args.out.with_suffix(".md").write_text(text + "\n")
    device = machine["accelerator"] or machine["cpu"]
    title = f"{args.model.split('/')[-1]}, {args.backend} backend, {device}"
    report.plot_errors(results["points"], title, args.out.with_suffix(".png"))
    print(f"{text}\n\nThe enumerated posterior is exact within {results['exact_within']:.1g}.")
