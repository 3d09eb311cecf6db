"""Where the transformers backend spends a step of one caller on a CPU."""

import argparse
import statistics
import time
from collections import Counter

import torch

from genlm.backend import load_model_by_name

from .llama import download
from .workloads import WORKLOADS, Workload

STEPS = 24


def time_steps(lm, context):
    """The median milliseconds of a step. The steps extend `context`."""
    seconds = []
    for token in range(STEPS):
        context.append(token)
        start = time.perf_counter()
        lm.next_token_logprobs_sync(context)
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def timed(function, totals, label):
    def call(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        totals[label] += 1e3 * (time.perf_counter() - start) / STEPS
        return result

    return call


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step_profile", description=__doc__)
    parser.add_argument("--model", help="SmolLM2-135M by default")
    args = parser.parse_args()
    options = {"hf_opts": {"dtype": "float32", "device_map": "cpu"}}
    with load_model_by_name(args.model or download(), "hf", options) as lm:
        from genlm.backend.llm.hf._attention import PooledAttention

        context = Workload(len(lm.byte_vocab)).tokens(WORKLOADS["single"].prompt_length)
        time_steps(lm, context)
        print(f"{'a step':32}{time_steps(lm, context):6.1f} ms")
        totals, network = Counter(), lm._engine.runner.network
        linear = [m for m in network._model.modules() if isinstance(m, torch.nn.Linear)]
        for layer in linear:
            layer.forward = timed(layer.forward, totals, "linear layers")
        PooledAttention.attend = timed(PooledAttention.attend, totals, "attention")
        network._call = timed(network._call, totals, "the rest of the model")
        timed(time_steps, totals, "outside the model")(lm, context)
        totals["outside the model"] -= totals["the rest of the model"]
        totals["the rest of the model"] -= totals["linear layers"] + totals["attention"]
        read = timed(torch.sum, totals, "(only summing the weights)")
        for layer in linear * STEPS:
            read(layer.weight.detach())
        for label, milliseconds in totals.items():
            print(f"{label:32}{milliseconds:6.1f} ms")


if __name__ == "__main__":
    main()
