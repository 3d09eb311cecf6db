"""Time rollouts under a JSON schema against stock vLLM.

Every text is checked against the schema, and our logprobs against a plain forward pass.

The schema has six fields and fixed separators, and draws are at temperature 1. Cells are medians of
tokens per second, forced ones included, once the grammar is compiled. In brackets is our speed
relative to vLLM's structured output, which gives no weights. The weightless model has SmolLM2's
tokenizer here.
"""

import contextlib
import itertools
import json
import statistics
import sys

import jsonschema
import torch
from tqdm import tqdm
from transformers import AutoTokenizer

from ..constrained import PROMPT, SCHEMA, Constrained
from ..models import SMOLLM, WEIGHTLESS, Plain, download_smollm, located
from ..report import print_table
from .speed import Host, has_gpu, tolerance

# By heading: the host, and its method.
ROLLOUTS = {
    "Ours": ("ours", "roll_out"),
    "Stock, llguidance": ("guidance", "roll_out"),
    "Stock, xgrammar": ("xgrammar", "roll_out"),
}


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=[WEIGHTLESS, SMOLLM])
    parser.add_argument("--backend", default="vllm", choices=["vllm", "hf", "mlx"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--sizes", nargs="*", type=int, default=[1, 32], help="of rollouts")
    parser.add_argument("--repeats", type=int, default=5)


@contextlib.contextmanager
def with_real_tokens(model):
    """The weightless model gets SmolLM2's tokenizer, since a mask's cost depends on the tokens."""
    with located(download_smollm() if model == SMOLLM else model) as path:
        if model == WEIGHTLESS:
            AutoTokenizer.from_pretrained(download_smollm()).save_pretrained(path)
        yield path


class Bench:
    def __init__(self, path, args, stack, engine_opts):
        self.path, self.args, self.stack, self.engine_opts = path, args, stack, engine_opts
        self.plain, self.tokenizer = Plain(path), AutoTokenizer.from_pretrained(path)
        self.hosts, self.seeds = {}, itertools.count()

    def runs(self, columns, size):
        """Each column's (seconds, answers). Columns take turns, so that drift hits all alike."""
        runs = {heading: [] for heading in columns}
        prompt = tuple(self.tokenizer.encode(PROMPT))
        turns = list(itertools.product(range(self.args.repeats + 1), columns))  # the first warms up
        for repeat, heading in tqdm(turns, leave=False):
            host, method = columns[heading]
            workload = Constrained(size, prompt, next(self.seeds), self.plain.vocabulary)
            run = self.host(host).call((method, workload))
            runs[heading] += [run] if repeat else []
        return runs

    def host(self, name):
        if name not in self.hosts:
            self.hosts[name] = Host(name, self.path, self.args, self.engine_opts)
            self.stack.callback(self.hosts[name].close)
        return self.hosts[name]

    def rollouts(self, columns, size):
        runs = self.runs(columns, size)
        ours = [answer for _, answers in runs["Ours"] for answer in answers]
        for _, ids, _ in ours:
            jsonschema.validate(json.loads(self.tokenizer.decode(ids[:-1])), SCHEMA)
        prompt, ids, (logprobs, _) = ours[0]
        errors = (torch.tensor(logprobs) - self.plain.score(prompt, ids)).abs()
        error = errors.max() if self.args.dtype == "float32" else errors.mean()
        if not error <= tolerance(self.args.dtype):
            sys.exit(f"the logprobs are off by {error} nats")
        forced = statistics.mean(p == 0 for _, _, (_, proposal) in ours for p in proposal)
        rates = [
            statistics.median(sum(len(ids) for _, ids, _ in answers) / s for s, answers in each)
            for each in runs.values()
        ]
        others = [f"{rate:,.0f} ({rates[0] / rate:.2f})" for rate in rates[1:]]
        return [f"{forced:.0%}", f"{rates[0]:,.0f}", *others]


def main(args):
    columns = {k: v for k, v in ROLLOUTS.items() if v[0] == "ours" or args.backend == "vllm"}
    rollouts = []
    for model in args.models:
        name = model.split("/")[-1]
        with with_real_tokens(model) as path, contextlib.ExitStack() as stack:
            bench = Bench(path, args, stack, {"gpu_memory_utilization": 0.3} if has_gpu() else {})
            rollouts += [[name, size, *bench.rollouts(columns, size)] for size in args.sizes]
    print_table(["Model", "Rollouts", "Forced", *columns], rollouts)
