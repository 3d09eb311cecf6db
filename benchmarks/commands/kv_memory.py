"""Peak KV memory of the transformers backend, beside that of one cache per context."""

import asyncio
import sys
from dataclasses import replace

from genlm.backend import load_model_by_name

from ..models import Plain, located, options
from ..workloads import WORKLOADS

MIB = 1 << 20


def add_arguments(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tight", type=int, default=128, help="a small budget, in MiB")


def main(args):
    print("| Workload | Budget, MiB | Tokens computed | Peak KV, MiB | Contexts x length, MiB |")
    print("|---|--:|--:|--:|--:|")
    with located(args.model) as path:
        plain = Plain(path)
        for name, budget in [("smc-wide", 2048), ("smc-long", 2048), ("smc-wide", args.tight)]:
            workload = replace(WORKLOADS[name], vocabulary=plain.vocabulary)
            opts = options("hf", "float32") | {"kv_cache_bytes": budget * MIB}
            with load_model_by_name(path, "hf", opts) as lm:
                runner = lm._engine.runner
                per_token = runner.strategy.pool.slot_bytes
                context, ids, row = asyncio.run(workload.run(lm, *workload.prepare()))[0]
                if not plain.error(context, ids, row.tolist()) <= 1e-3:
                    sys.exit(f"a wrong row in {name}")
                unshared = workload.size * workload.longest * per_token
                print(
                    f"| {name} | {budget:,} | {lm.stats.tokens_computed:,} "
                    f"| {runner.peak_kv_bytes / MIB:,.0f} | {unshared / MIB:,.0f} |"
                )
