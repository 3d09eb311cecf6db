"""Time the llama.cpp and transformers backends against llama.cpp driven by hand, on a CPU.

It runs SmolLM2-135M on the workloads single and smc of `speed`. Both llama.cpp sides read the same
file. Figures are medians of distinct contexts per second, and ratios are taken within each repeat.
The second table compares 128 rows of English text with float32 in transformers.
"""

import asyncio
import contextlib
import importlib.metadata
import json
import multiprocessing
import platform
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoTokenizer

from genlm.backend import load_model_by_name
from tests.support.gguf_writer import write_gguf

from ..llama_by_hand import ByHand, distinct_tails
from ..models import PROSE, PROSE_TOKENS, SMOLLM, Plain, download_smollm
from ..report import plot_sides
from ..workloads import WORKLOADS

KINDS = {"float32": "F32", "Q8_0": "Q8_0", "Q4_0": "Q4_0"}
BY_HAND = "llama.cpp by hand"
SIDES = {
    "float32": [BY_HAND, "`llama_cpp`", "`hf`", "`hf`, `prepack_weights=False`"],
    "Q8_0": [BY_HAND, "`llama_cpp`"],
}
_side = None  # in a worker, what it times


class Backend:
    def __init__(self, path, backend, **options):
        self.lm = load_model_by_name(path, backend, options)

    def ask(self, workload, *traffic):
        self.lm.clear_cache()
        self.lm.next_token_logprobs_sync([0])  # the transformers backend prepacks again here
        return lambda: asyncio.run(workload.run(self.lm, *traffic))


def start_side(label, weights, folder, file):
    global _side
    if label == BY_HAND:
        _side = ByHand(file, torch.get_num_threads(), exact=weights == "float32")
    elif label == "`llama_cpp`":
        _side = Backend(file, "llama_cpp", n_gpu_layers=0)
    else:
        hf_opts = {"dtype": "float32", "device_map": "cpu"}
        _side = Backend(folder, "hf", hf_opts=hf_opts, prepack_weights=label == "`hf`")


def time_side(workload):
    """Distinct contexts per second, and some of the rows."""
    prompt, moves = workload.prepare()
    run = _side.ask(workload, prompt, moves)
    start = time.perf_counter()
    answers = run()
    seconds = time.perf_counter() - start
    contexts = 1 + sum(map(len, distinct_tails(workload.size, moves)))
    return contexts / seconds, [(context, row.numpy()) for context, _, row in answers]


@torch.no_grad()
def plain_rows(plain, context, count):
    logits = plain.model(torch.tensor([context]), logits_to_keep=count).logits
    return logits[0, :, : plain.width].log_softmax(-1)


def measure_speed(weights, folder, file, plain, args):
    """Each side has its own process. They take turns on the same traffic, after a warm-up."""
    spawn, results = multiprocessing.get_context("spawn"), []
    with contextlib.ExitStack() as stack:
        sides = {
            label: stack.enter_context(
                ProcessPoolExecutor(1, spawn, start_side, (label, weights, folder, file))
            )
            for label in SIDES[weights]
        }
        for name in ("single", "smc"):
            workload = replace(WORKLOADS[name], vocabulary=plain.vocabulary)
            for side in sides.values():
                side.submit(time_side, workload.shortened()).result()
            rates, answers = {label: [] for label in sides}, {}
            for seed in tqdm(range(1, args.repeats + 1), f"{weights} {name}", leave=False):
                for label, side in sides.items():
                    future = side.submit(time_side, replace(workload, seed=seed))
                    rate, answers[label] = future.result()
                    rates[label].append(rate)
            contexts = {tuple(context) for some in answers.values() for context, _ in some}
            truth = {c: plain_rows(plain, c, 1)[0].numpy() for c in contexts}
            for label in sides:
                ratios = [a / b for a, b in zip(rates[label], rates[BY_HAND], strict=True)]
                errors = [abs(row - truth[tuple(c)]).max() for c, row in answers[label]]
                results.append(
                    {
                        "weights": weights,
                        "workload": name,
                        "side": label,
                        "contexts_per_second": round(statistics.median(rates[label]), 1),
                        "ratio": round(statistics.median(ratios), 2),
                        "ratios": [round(ratio, 2) for ratio in ratios],
                        "max_error": float(max(errors)),
                    }
                )
    return results


def measure_error(weights, folder, file, plain):
    """How far rows of English text are from a plain float32 forward pass in transformers."""
    ids = AutoTokenizer.from_pretrained(folder).encode(" ".join(PROSE.split()))[:PROSE_TOKENS]
    with load_model_by_name(file, llm_opts={"n_gpu_layers": 0}) as lm:
        rows = torch.stack([lm.next_token_logprobs_sync(ids[: n + 1]) for n in range(len(ids))])
    truth = plain_rows(plain, ids, len(ids))
    error = truth - rows
    return {
        "weights": weights,
        "mean_error": error.abs().mean().item(),
        "max_error": error.abs().max().item(),
        "mean_kl": (truth.exp() * error).sum(1).mean().clamp(min=0).item(),
    }


def tables(speeds, errors):
    lines = [
        "| Weights | Workload | Side | Contexts/s | Ratio | Its range |",
        "|---|---|---|--:|--:|--:|",
    ]
    for r in speeds:
        ratio = f"{r['ratio']:.2f} | {min(r['ratios']):.2f} to {max(r['ratios']):.2f}"
        lines.append(
            f"| {r['weights']} | {r['workload']} | {r['side']} | {r['contexts_per_second']:.0f} "
            f"| {' | ' if r['side'] == BY_HAND else ratio} |"
        )
    lines += ["", "| Weights | Mean error, nats | Largest error | Mean KL divergence |"]
    lines += ["|---|--:|--:|--:|"]
    for r in errors:
        figures = " | ".join(f"{r[key]:.2g}" for key in ("mean_error", "max_error", "mean_kl"))
        lines.append(f"| {r['weights']} | {figures} |")
    return "\n".join(lines) + "\n"


def add_arguments(parser):
    parser.add_argument("--weights", nargs="+", default=list(KINDS), choices=list(KINDS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("docs/results/llama-cpp"), help="a stem")


def main(args):
    folder, speeds, errors = download_smollm(), [], []
    plain = Plain(folder)
    for weights in args.weights:
        with tempfile.TemporaryDirectory() as scratch:
            file = write_gguf(folder, Path(scratch, "model.gguf"), KINDS[weights])
            speeds += measure_speed(weights, folder, file, plain, args) if weights in SIDES else []
            errors.append(measure_error(weights, folder, file, plain))
    packages = ("genlm-backend", "llama-cpp-python", "torch", "transformers")
    record = {
        "model": SMOLLM,
        "machine": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "speed": speeds,
        "error": errors,
    }
    args.out.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
    args.out.with_suffix(".md").write_text(tables(speeds, errors))
    if speeds:
        plot_sides(speeds, f"{SMOLLM}, {record['machine']}", args.out.with_suffix(".png"))
    print(tables(speeds, errors))
    for result in speeds + errors:
        if result["weights"] == "float32" and not result["max_error"] <= 1e-3:
            sys.exit(f"wrong rows: {result}")
