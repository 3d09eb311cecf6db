"""Time `lm.smc` on a simulated GPU, against as many rollouts on stock vLLM with async scheduling.

The device takes `--ms` for each forward pass, and no CPU. Use an idle machine. With `--model`, a
real model runs on this machine's own device, and there is no draft.

Whole calls are timed. The baseline's rollouts have no weights: they are plain ones of `--steps`
tokens, or structured ones under the schema of `json`. Cells are medians of the final particles'
tokens per second. Texts are checked against the schema, and the other weights against a plain
forward pass.

The draft is another random model, with an engine and a device of its own. The simulation charges
nothing for its extra tokens: scoring 8 for each particle takes one step. `timed --help` lists what
else it can't see. On a real model the ratios flatter SMC, since resampling leaves copies that count
but are computed once.
"""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
from dataclasses import replace

import jsonschema
from tqdm import tqdm

from .. import timed
from ..constrained import PROMPT, SCHEMA
from ..models import BARE_DRAFT, BARE_WORDS, Plain
from ..report import print_table
from ..timed.particles import Particles
from .json import Bench, with_real_tokens
from .speed import has_gpu, tolerance
from .timed import ENGINE, with_words

POWER, EVERY = 4, 8


def add_arguments(parser):
    parser.add_argument("--model")
    parser.add_argument("--ms", type=float, default=20, help="the device's time for a step")
    parser.add_argument("--draft-ms", type=float, default=2)
    parser.add_argument("--particles", type=int, default=32)
    parser.add_argument("--steps", type=int, default=96, help="tokens, where there is no schema")
    parser.add_argument("--repeats", type=int, default=5)
    parser.set_defaults(backend="vllm", dtype="float32")


def cases(plain, draft):
    """By heading: our call, and stock vLLM's method that it is set against."""
    schema = replace(plain, has_schema=True)
    found = {
        f"`power={POWER}`": (replace(plain, power=POWER), "decode"),
        "The JSON schema": (schema, "roll_out"),
    }
    if draft is not None:
        drafted = replace(plain, draft=draft, every=EVERY)
        found[f"The same, `every={EVERY}`"] = replace(schema, every=EVERY), "roll_out"
        found[f"A {draft[1]:g} ms draft, `every={EVERY}`"] = drafted, "decode"
    return found


def check(bench, workload):
    """Check the texts of a run under the schema, or else the weights of one without resampling."""
    if not workload.has_schema:
        workload = replace(workload, resample_below=0)
    _, answers = bench.host("ours").call(("smc", workload))
    proposer = Plain(workload.draft[0]) if workload.draft else bench.plain
    for prompt, ids, (log_weight,) in answers:
        if workload.has_schema:
            jsonschema.validate(json.loads(bench.tokenizer.decode(ids[:-1])), SCHEMA)
            continue
        proposal = proposer.score(prompt, ids, 1 / workload.power)
        expected = (workload.power * bench.plain.score(prompt, ids) - proposal).sum()
        if not (error := abs(log_weight - expected) / len(ids)) <= tolerance(bench.args.dtype):
            sys.exit(f"a weight is off by {error} nats for each token, in {workload}")


def measure(bench, workload, stock_method):
    """A row of the table. The two sides take turns, so that drift hits both alike."""
    check(bench, workload)
    sides = {"ours": "smc", "async": stock_method}
    rates = {host: [] for host in sides}
    turns = list(itertools.product(range(bench.args.repeats + 1), sides))  # the first warms up
    for repeat, host in tqdm(turns, leave=False):
        request = sides[host], replace(workload, seed=next(bench.seeds))
        seconds, answers = bench.host(host).call(request)
        rates[host] += [sum(len(ids) for _, ids, _ in answers) / seconds] if repeat else []
    ours, stock = map(statistics.median, rates.values())
    return f"{ours:,.0f}", f"{stock:,.0f}", f"{ours / stock:.2f}"


def main(args):
    with contextlib.ExitStack() as stack:
        if args.model:
            path, draft = stack.enter_context(with_real_tokens(args.model)), None
            options = {"gpu_memory_utilization": 0.4} if has_gpu() else {"block_size": 32}
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            os.environ.update(timed.environment(folder, args.ms))
            path, options = stack.enter_context(with_words(BARE_WORDS)), ENGINE
            draft = stack.enter_context(with_words(BARE_DRAFT)), args.draft_ms
        bench = Bench(path, args, stack, options)
        prompt = tuple(bench.tokenizer.encode(PROMPT))
        plain = Particles(
            args.particles, prompt, next(bench.seeds), bench.plain.vocabulary, args.steps
        )
        rows = [[heading, *measure(bench, *case)] for heading, case in cases(plain, draft).items()]
    print_table([f"{args.particles} particles", "`lm.smc`", "Stock vLLM", "Ratio"], rows)
