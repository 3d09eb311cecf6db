"""Models of the user's own. The contract suite also runs on one, as the backend "custom"."""

import asyncio
import threading
import warnings

import pytest
import torch
from genlm.control import AWRS, BoolFSA, PromptedLLM

from genlm.backend.llm import BackendError, CustomLM, MockAsyncLM, ModelClosedError

from .hf.models import build, serve, tokenizer
from .support import WIDTH, Oracle, assert_close, counted


class Product(CustomLM):
    def __init__(self, *experts):
        super().__init__(experts[0].tokenizer)
        self.experts = experts

    async def compute_logits(self, contexts):
        return sum(
            await asyncio.gather(*[e.batch_next_token_logprobs(contexts) for e in self.experts])
        )


class Made(CustomLM):
    def __init__(self, function, **options):
        super().__init__(tokenizer(), **options)
        self.compute_logits = function

    def compute_logits(self, contexts):
        raise NotImplementedError


async def test_a_product_of_experts_takes_one_step_of_each_per_token_under_genlm_control():
    models = build(), build(initializer_range=0.2)
    with serve(models[0]) as a, serve(models[1]) as b, Product(a, b) as lm:
        expected = sum(Oracle(model).row([1, 2]) for model in models).log_softmax(0)
        assert_close(await lm.next_token_logprobs([1, 2]), expected)
        llm = PromptedLLM(lm, prompt_ids=[3])
        sampler = AWRS(llm, BoolFSA.from_regex(r"[a-z]{100}").coerce(llm, f=b"".join), seed=0)
        with counted(a) as first, counted(b) as second:
            sequences = await sampler.smc(n_particles=8, ess_threshold=0.5, max_tokens=10)
    assert max(map(len, sequences.contexts)) >= 10
    assert 9 <= first.forward_steps == second.forward_steps <= 10


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda n: 1 / 0, ZeroDivisionError, "division"),
        (lambda n: torch.zeros(n, WIDTH - 1), ValueError, rf"shape \(1, {WIDTH}\), not \(1, 499\)"),
        (lambda n: torch.zeros(n + 1, WIDTH), ValueError, "shape"),
        (lambda n: None, ValueError, r"not \(\)"),
    ],
)
async def test_a_fault_reaches_only_the_callers_concerned(result, error, message):
    def compute(contexts):
        faulty = any(13 in context for context in contexts)
        return result(len(contexts)) if faulty else torch.zeros(len(contexts), WIDTH).numpy()

    with Made(compute) as lm:
        contexts = [[1], [1, 13], [2], [1, 13, 2], [3]]  # the first is a prefix of a faulty one
        tasks = [asyncio.create_task(lm.next_token_logprobs(context)) for context in contexts]
        for context, task in zip(contexts, tasks, strict=True):
            if 13 in context:
                with pytest.raises(error, match=message):
                    await task
            else:
                assert (await task).shape == (WIDTH,)
        lm._batcher.audit()


def test_each_distinct_context_is_asked_once_in_batches_of_bounded_size():
    sizes = []
    with Made(
        lambda c: sizes.append(len(c)) or torch.zeros(len(c), WIDTH), max_context_length=3000
    ) as lm:
        lm.batch_score_sync([([1], [n, 2]) for n in range(5)])
        lm.score_sync([1], [2] * 2500)
        with pytest.raises(ValueError, match=r"max_context_length \(3000\)"):
            lm.next_token_logprobs_sync([1] * 3001)
    assert sizes == [6, 1056, 1056, 388]


async def test_cleanup_ends_a_method_that_never_returns_and_calling_itself_is_an_error():
    entered = threading.Event()

    async def compute(contexts):
        if contexts == [[1]]:
            return await lm.batch_next_token_logprobs([[2]])
        entered.set()
        await asyncio.Event().wait()

    with Made(compute) as lm:
        with pytest.raises(BackendError, match="inside its own forward pass"):
            await lm.next_token_logprobs([1])
        stuck = asyncio.create_task(lm.next_token_logprobs([3]))
        await asyncio.to_thread(entered.wait)
    with pytest.raises(ModelClosedError):
        await stuck


def test_a_mock_that_overrides_one_row_call_is_told_so():
    class Half(MockAsyncLM):
        async def next_token_logprobs(self, token_ids, lora_name=None):
            return torch.zeros(WIDTH)

    class Whole(Half):
        def _get_logprobs(self, token_ids):
            return torch.zeros(WIDTH)

    with pytest.warns(UserWarning, match="overrides next_token_logprobs.*random rows.*CustomLM"):
        Half(tokenizer()).cleanup()
    with warnings.catch_warnings(action="error"):
        Whole(tokenizer()).cleanup()
