"""Time the workloads against their baselines, check the rows, write a table, JSON and a plot.

Workloads:
- smc: 32 contexts grow from one 200-token prompt for 24 steps, and are resampled at every fourth.
  The prefill is timed too.
- smc-masked: the same through `sample_next`, with half of the vocabulary allowed.
- ragged: 32 unrelated contexts, each pausing up to 20 ms between calls. The baseline never pauses.
- single: one context, extended 64 times.
- cold: batches of 1, 8 and 32 unrelated 64-token prompts.
- rollouts: 64 greedy tokens for each of 32 unrelated prompts, through `batch_generate`.
- score: 8 continuations of 10 tokens, after a cached 900-token context.
The others are variants, in benchmarks/workloads.py.

Baselines:
- limit: stock vLLM makes as many greedy tokens in the caller's process, with our engine's options
  and a fully shared prompt. It returns no rows and never resamples. On a hybrid it can't share a
  short prompt, so it prefills that once and then decodes one-token prompts.
- reference: `ReferenceVirtualLM`, which asks vLLM for every logprob.
- prompt_logprobs: scoring through vLLM's option of that name.
- draw in caller: ours, fetching whole rows and drawing from them in torch.
- lockstep: a hand-written transformers loop over a preallocated KV cache, which it reorders on
  resampling.
- incumbent: the transformers backend of genlm-backend 0.3.1 from PyPI, with a `batch_size` of 32
  and the prompt given to its `cache_kv`.

Method:
- Each side has a process of its own. They take turns after a warm-up, with new token ids each time,
  so no cache is warm. Figures are medians, and the JSON file has each repeat.
- Ours is credited only with distinct contexts, since equal ones are computed once. A baseline that
  computes every context is credited with all.
- The error is the largest on a few of the returned answers, against a plain float32 forward pass.
- The random models are in benchmarks/models.py. `weightless` is a 2-layer Llama of hidden size 64,
  with 49,152 tokens. `windowed` has 12 of Gemma 3 270M's layers, and `hybrid` 8 of Granite 4.0 H
  350M's.
- On a GPU, up to three engines share 90% of its memory. `--without "plain capture"` leaves two.
"""

import contextlib
import itertools
import os
import pickle
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from genlm.backend.llm.vllm._caller.config import default_options
from genlm.backend.llm.vllm._caller.dtypes import float32_environment

from .. import report
from ..models import WEIGHTLESS, Plain, located
from ..workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
SMC = ("smc", "smc-24", "smc-wide", "smc-128", "smc-long")
DECODING = (*SMC, "single", "ragged", "cold", "prefixes", "rollouts", "rollouts-top-p")


class Contender(NamedTuple):
    host: str
    method: str
    workloads: tuple[str, ...]
    backends: tuple[str, ...] = ("vllm", "hf", "mlx", "mock")

    def rows(self, workload):
        """What it is credited with: only distinct contexts, unless it computes every one."""
        return workload.rows if self.host in ("stock", "transformers") else workload.distinct


CONTENDERS = {
    "ours": Contender("ours", "ask", tuple(WORKLOADS)),
    "limit": Contender("stock", "limit", DECODING, ("vllm",)),
    "stock sampling": Contender("stock", "sampling", ("smc",), ("vllm",)),
    "plain capture": Contender("blocks", "ask", ("smc",), ("vllm",)),
    "reference": Contender("stock", "ask_reference", ("smc",), ("vllm",)),
    "prompt_logprobs": Contender("stock", "prompt_logprobs", ("score",), ("vllm",)),
    "draw in caller": Contender("ours", "draw_in_caller", ("smc-masked",)),
    "lockstep": Contender("transformers", "lockstep", (*SMC, "single", "cold"), ("hf", "mlx")),
    "no mask": Contender("ours", "unmasked", ("grammar",)),
    "incumbent": Contender("incumbent", "ask_with_cache_kv", ("smc",), ("hf",)),
    "incumbent, no cache_kv": Contender("incumbent", "ask", ("control",), ("hf",)),
}


def entered_for(workload, args):
    """The contenders that run a workload, by label."""
    return {
        label: contender
        for label, contender in CONTENDERS.items()
        if workload in contender.workloads
        and args.backend in contender.backends
        and (contender.host != "incumbent" or args.incumbent)
        and label not in args.without
    }


def tolerance(dtype):
    return 1e-3 if dtype == "float32" else 0.25


def has_gpu():
    return torch.cuda.is_available() or torch.xpu.is_available()


def engine_options(args, on_gpu):
    """Each host's vLLM options. All their engines are alive at once, so they share a GPU evenly."""
    if args.backend != "vllm" or not on_gpu:
        return {}
    hosts = {each.host for name in args.workloads for each in entered_for(name, args).values()}
    whole = default_options(on_cpu=False)["gpu_memory_utilization"]
    return {"gpu_memory_utilization": whole / len(hosts)}


class Host:
    """A process of `contenders.serve`. It is idle whenever another is being timed."""

    def __init__(self, name, path, args, engine_opts=None):
        env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        if name in ("stock", "async", "guidance", "xgrammar"):
            env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
            env |= float32_environment(args.dtype)
        # The repository comes last on the path, so that it cannot hide the incumbent.
        code = f"import sys; sys.path.append({str(ROOT)!r}); import benchmarks.contenders as c"
        self.process = subprocess.Popen(
            [
                args.incumbent if name == "incumbent" else sys.executable,
                "-Pc",
                f"{code}; c.serve()",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env | os.environ,
        )
        if engine_opts is None:
            engine_opts = engine_options(args, has_gpu())
        self.version = self.call((name, path, args.backend, args.dtype, engine_opts))

    def call(self, request):
        self.process.stdin.write(pickle.dumps(request))
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def close(self):
        self.process.communicate(pickle.dumps(None))


def measure(model, args, seeds):
    """One result per workload and contender. Repeats take turns, so that drift hits all alike."""
    results = []
    with located(model) as path, contextlib.ExitStack() as stack:
        plain, hosts = Plain(path), {}
        for name in args.workloads:
            if WORKLOADS[name].longest >= plain.positions:
                tqdm.write(f"{name} does not fit the context of {model}")
                continue
            entered = entered_for(name, args)
            turns = list(itertools.product(range(args.repeats + 1), entered))  # the first warms up
            rates, errors = {label: [] for label in entered}, {label: [] for label in entered}
            for repeat, label in tqdm(turns, f"{model} {name}", leave=False):
                contender = entered[label]
                if contender.host not in hosts:
                    hosts[contender.host] = Host(contender.host, path, args)
                    stack.callback(hosts[contender.host].close)
                workload = replace(WORKLOADS[name], vocabulary=plain.vocabulary, seed=next(seeds))
                seconds, answers = hosts[contender.host].call((contender.method, workload))
                if repeat:
                    rates[label].append(contender.rows(workload) / seconds)
                    errors[label] += answers if repeat == 1 else []
            for label in entered:
                error = max(
                    (plain.error(*answer, args.dtype) for answer in errors[label]), default=None
                )
                results.append(
                    {
                        "model": model,
                        "workload": name,
                        "contender": label,
                        "rows_per_second": round(statistics.median(rates[label]), 2),
                        "repeats": [round(rate, 2) for rate in rates[label]],
                        "max_error": error,
                        "genlm-backend": hosts[entered[label].host].version,
                    }
                )
    return results


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=[WEIGHTLESS, "openai-community/gpt2"])
    parser.add_argument("--backend", default="vllm", choices=["vllm", "hf", "mlx"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--without", nargs="+", default=[], choices=list(CONTENDERS)[1:])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--incumbent", help="a Python that has genlm-backend 0.3.1 from PyPI")
    parser.add_argument("--out", type=Path, default=Path(".build/benchmark"), help="a file stem")


def main(args):
    seeds = itertools.count()
    results = [result for model in args.models for result in measure(model, args, seeds)]
    print(report.write(results, args))
    for result in results:
        if result["contender"] == "ours" and not result["max_error"] <= tolerance(args.dtype):
            sys.exit(f"wrong rows: {result}")
