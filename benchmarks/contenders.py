"""What gets timed. Each host is one process holding one engine, which may serve several contenders.

A contender's method takes a workload and its prepared traffic, and returns the function to time.
"""

import asyncio
import functools
import gc
import importlib.metadata
import itertools
import os
import pickle
import sys

import torch
from transformers import AutoModelForCausalLM

from . import constrained, lockstep
from .models import options
from .populations import STOPWATCH
from .timed import MILLISECONDS
from .workloads import Cold, Control, Prefixes, Ragged, Rollouts, Scoring, Smc, whole

INCUMBENT_BATCH_SIZE = 32


class Library:
    """Ours. In another environment, whichever genlm-backend is installed there."""

    def __init__(self, path, backend, dtype, engine_opts, **extra):
        from genlm.backend import load_model_by_name

        llm_opts = options(backend, dtype, **engine_opts) | extra
        self.load = functools.partial(load_model_by_name, backend=backend, llm_opts=llm_opts)
        self.lm, self.drafts = self.load(path), {}
        self.loop = asyncio.new_event_loop()

    def ask(self, workload, *traffic, **how):
        if isinstance(workload, Scoring):
            self.lm.cache_kv(traffic[0])
        elif isinstance(workload, Control):
            workload.program(self.lm)
        return lambda: self.loop.run_until_complete(workload.run(self.lm, *traffic, **how))

    def draw_in_caller(self, workload, *traffic):
        return self.ask(workload, *traffic, in_caller=True)

    def unmasked(self, workload, *traffic):
        return self.ask(workload, *traffic, masked=False)

    def step(self, population):
        return lambda: self.loop.run_until_complete(population.run(self.lm))

    def roll_out(self, workload, prompt):
        return lambda: self.loop.run_until_complete(workload.roll_out(self.lm, prompt))

    def smc(self, workload, prompt):
        draft = workload.draft and self._timed_model(*workload.draft)
        return lambda: self.loop.run_until_complete(workload.run(self.lm, prompt, draft))

    def _timed_model(self, path, milliseconds):
        """A second model, on a timed device of its own."""
        if path not in self.drafts:
            os.environ[MILLISECONDS] = str(milliseconds)
            self.drafts[path] = self.load(path)
        return self.drafts[path]


class Incumbent(Library):
    def __init__(self, path, backend, dtype, engine_opts):
        import genlm.backend

        if hasattr(genlm.backend.llm, "EngineDeadError"):
            raise SystemExit("--incumbent must name an environment with genlm-backend from PyPI")
        super().__init__(path, "hf", dtype, {}, hf_opts={"torch_dtype": dtype})
        self.lm.batch_size = INCUMBENT_BATCH_SIZE

    def ask(self, workload, *traffic):
        self.lm.clear_cache()  # it never evicts
        return super().ask(workload, *traffic)

    def ask_with_cache_kv(self, workload, prompt, moves):
        run = self.ask(workload, prompt, moves)
        return lambda: (self.lm.cache_kv(prompt), run())[1]


def stock_options(dtype, engine_opts):
    from vllm.platforms import current_platform

    from genlm.backend.llm.vllm._caller.config import default_options

    room = {"kv_cache_memory_bytes": 4 << 30} if current_platform.is_cpu() else {}
    return default_options(current_platform.is_cpu()) | room | engine_opts | {"dtype": dtype}


def structured(matcher):
    return {"structured_outputs_config": {"backend": matcher, "disable_any_whitespace": True}}


def json_params():
    from vllm.sampling_params import StructuredOutputsParams

    schema = StructuredOutputsParams(json=constrained.SCHEMA)
    return {"max_tokens": constrained.MAX_TOKENS, "structured_outputs": schema}


class Stock:
    """vLLM as it comes, with our engine's options, and in this process, where it is fastest."""

    def __init__(self, path, backend, dtype, engine_opts):
        from vllm import LLM

        from genlm.backend.llm import ReferenceVirtualLM

        self.llm = LLM(path, **stock_options(dtype, engine_opts), max_logprobs=-1)
        self.reference = ReferenceVirtualLM(self.llm)
        self.is_hybrid = self.llm.llm_engine.vllm_config.model_config.is_hybrid
        self.block_size = self.llm.llm_engine.vllm_config.cache_config.block_size

    def enqueue(self, prompts, **params):
        from vllm import SamplingParams

        params = SamplingParams(ignore_eos=True, detokenize=False, **{"temperature": 0} | params)
        prompts = [{"prompt_token_ids": ids} for ids in prompts]
        self.llm.enqueue(prompts, params, use_tqdm=False)

    def generate(self, prompts, **params):
        self.enqueue(prompts, **params)
        return self.llm.wait_for_completion(use_tqdm=False)

    def limit(self, workload, *traffic, **sampling):
        match workload:
            case Smc() if self.is_hybrid:  # it can't share a short prompt, so prefill one apart
                runs = [([traffic[0]], 1), ([[n] for n in range(workload.size)], workload.steps)]
            case Smc():  # cut to whole blocks and one token, so that all share the prefill
                prompt = traffic[0][: len(traffic[0]) // self.block_size * self.block_size + 1]
                prompt = traffic[0] if workload.size == 1 else prompt
                runs = [([prompt] * workload.size, workload.steps)]
            case Ragged():
                runs = [([ids[: workload.prompt_length] for ids in traffic[0]], workload.steps)]
            case Rollouts():
                runs = [(traffic[0], workload.steps)]
                sampling = {"temperature": workload.temperature, "top_p": workload.top_p}
            case Cold():
                runs = [(batch, 1) for batch in traffic[0]]
            case Prefixes():
                runs = [(traffic[0][-1:], 1)]

        def run():
            for batch, steps in runs:
                self.generate(batch, max_tokens=steps, **sampling)
            return []

        return run

    def step(self, population):
        def run():
            with STOPWATCH.paused():  # hashing long prompts varies by more than all steps take
                self.enqueue(population.contexts(as_lists=True), max_tokens=population.steps)
            self.llm.wait_for_completion(use_tqdm=False)
            return []

        return run

    def sampling(self, workload, *traffic):
        return self.limit(workload, *traffic, temperature=1)

    def ask_reference(self, workload, prompt, moves):
        def run():
            contexts = [prompt] * workload.size
            rows = asyncio.run(self.reference.batch_next_token_logprobs(contexts))
            for tokens, _ in moves:
                contexts = [[*c, token] for c, token in zip(contexts, tokens, strict=True)]
                rows = asyncio.run(self.reference.batch_next_token_logprobs(contexts))
            return [whole(contexts[0], rows[0])]

        return run

    def prompt_logprobs(self, workload, context, continuations):
        self.generate([context], max_tokens=1)

        def run():
            prompts = [context + tail for tail in continuations]
            last = self.generate(prompts, max_tokens=1, prompt_logprobs=0)[-1].prompt_logprobs[-1]
            return [(prompts[-1][:-1], prompts[-1][-1:], [last[prompts[-1][-1]].logprob])]

        return run


class StockStructured(Stock):
    """Stock vLLM's structured output, on one of its back ends."""

    def __init__(self, matcher, path, backend, dtype, engine_opts):
        super().__init__(path, backend, dtype, engine_opts | structured(matcher))

    def roll_out(self, workload, prompt):
        from vllm import SamplingParams

        params = SamplingParams(detokenize=False, **json_params())

        def run():
            prompts = [{"prompt_token_ids": prompt}] * workload.size
            results = self.llm.generate(prompts, params, use_tqdm=False)
            return [(prompt, list(result.outputs[0].token_ids), []) for result in results]

        return run


class StockAsync:
    """Stock vLLM's `AsyncLLM`. Its engine core has a process of its own, as ours has."""

    def __init__(self, path, backend, dtype, engine_opts):
        from vllm import AsyncEngineArgs
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        opts = {name: StructuredOutputsConfig(**v) for name, v in structured("guidance").items()}
        args = AsyncEngineArgs(path, **stock_options(dtype, engine_opts | opts))
        self.llm, self.ids = AsyncLLM.from_engine_args(args), map(str, itertools.count())
        self.loop = asyncio.new_event_loop()

    async def generate(self, prompts, **params):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        async def one(ids):
            each = SamplingParams(
                detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **params
            )
            results = self.llm.generate({"prompt_token_ids": ids}, each, next(self.ids))
            (result,) = [result async for result in results]
            return ids, list(result.outputs[0].token_ids), []

        return await asyncio.gather(*map(one, prompts))

    def ask(self, traffic, contexts):
        def run():
            steps = self.generate(contexts, max_tokens=traffic.steps, ignore_eos=True)
            self.loop.run_until_complete(steps)
            return []

        return run

    def roll_out(self, workload, prompt):
        prompts = [prompt] * workload.size
        return lambda: self.loop.run_until_complete(self.generate(prompts, **json_params()))

    def decode(self, workload, prompt):
        prompts, params = [prompt] * workload.size, {"max_tokens": workload.steps}
        return lambda: self.loop.run_until_complete(
            self.generate(prompts, ignore_eos=True, **params)
        )


class Transformers:
    def __init__(self, path, backend, dtype, engine_opts):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, device_map="auto")

    def lockstep(self, workload, *traffic):
        if isinstance(workload, Cold):
            return lambda: [whole(traffic[0][-1][0], lockstep.cold(self.model, traffic[0])[0])]
        prompt, moves = traffic
        last = [prompt] * workload.size
        steps = []
        for tokens, survivors in moves:
            order = survivors or range(workload.size)
            steps.append((survivors, [tokens[i] for i in order]))
            last = [[*last[i], tokens[i]] for i in order]
        if workload.size == 1:
            tail = last[0][len(prompt) :]
            return lambda: [whole(last[0], lockstep.single(self.model, prompt, tail).flatten())]
        return lambda: [whole(last[0], lockstep.smc(self.model, prompt, steps, workload.size)[0])]


HOSTS = {
    "ours": Library,
    "blocks": lambda *args: Library(*args, token_exact_kv=False),
    "serial": lambda *args: Library(*args[:-1], args[-1] | {"async_scheduling": False}),
    "incumbent": Incumbent,
    "async": StockAsync,
    "stock": Stock,
    "guidance": functools.partial(StockStructured, "guidance"),
    "xgrammar": functools.partial(StockStructured, "xgrammar"),
    "transformers": Transformers,
}


def serve():
    """Time each (method, workload) that arrives on stdin, and answer on stdout."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # engines print
    name, *args = pickle.load(requests)
    host = HOSTS[name](*args)
    gc.freeze()  # or a full collection adds a fraction of a second to some runs
    pickle.dump(importlib.metadata.version("genlm-backend"), replies)
    while request := pickle.load(requests):
        method, workload = request
        run = getattr(host, method)(workload, *workload.prepare())
        start = STOPWATCH.read()
        answers = run()
        answers = [(c, ids, torch.as_tensor(values).cpu()) for c, ids, values in answers]
        seconds = STOPWATCH.read() - start
        replies.write(pickle.dumps((seconds, [(c, i, v.tolist()) for c, i, v in answers])))
