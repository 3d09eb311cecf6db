"""Where the transformers backend spends a step on a CPU, for one caller and for smc."""

import time
from collections import Counter

import torch

from genlm.backend import load_model_by_name

from ..models import download_smollm
from ..workloads import WORKLOADS, Workload

STEPS = 12


def take_steps(lm, contexts):
    for _ in range(STEPS):
        for token, context in enumerate(contexts):
            context.append(token)
        lm.batch_next_token_logprobs_sync(contexts)


def timed(function, totals, label):
    def call(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        totals[label] += 1e3 * (time.perf_counter() - start) / STEPS
        return result

    return call


def add_arguments(parser):
    parser.add_argument("--model", help="SmolLM2-135M by default")


def main(args):
    options = {"hf_opts": {"dtype": "float32", "device_map": "cpu"}}
    with load_model_by_name(args.model or download_smollm(), "hf", options) as lm:
        from genlm.backend.llm.hf._attention import PooledAttention

        totals, network = Counter(), lm._engine.runner.network
        linear = [m for m in network._model.modules() if isinstance(m, torch.nn.Linear)]
        for layer in linear:
            layer.forward = timed(layer.forward, totals, "linear layers")
        PooledAttention.attend = timed(PooledAttention.attend, totals, "attention")
        network._call = timed(network._call, totals, "the rest of the model")
        prompt = Workload(len(lm.byte_vocab)).tokens(WORKLOADS["single"].prompt_length)
        lm.cache_kv(prompt)
        for count in (1, 24):
            contexts = [list(prompt) for _ in range(count)]
            take_steps(lm, contexts)
            totals.clear()
            timed(take_steps, totals, "outside the model")(lm, contexts)
            print(f"A step of {count}: {totals['outside the model']:.0f} ms")
            totals["outside the model"] -= totals["the rest of the model"]
            totals["the rest of the model"] -= totals["linear layers"] + totals["attention"]
            for label, milliseconds in totals.items():
                print(f"  {label:24}{milliseconds:4.0f} ms")
