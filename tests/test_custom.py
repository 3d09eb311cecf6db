"""Models of the user's own. The contract suite also runs on one, as the backend "custom"."""

import asyncio
import math
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from genlm.control import AWRS, BoolFSA, PromptedLLM
from transformers import PreTrainedTokenizerFast

from genlm.backend import load_model_by_name
from genlm.backend.llm import BackendError, CustomLM, MockAsyncLM, ModelClosedError, NonFiniteError

from .support import WIDTH, Oracle, assert_close, counted, make_tokenizer, save_tiny_model
from .support.gguf_writer import write_gguf
from .support.internals import audit
from .support.models import build, serve, tokenizer
from .support.serving import serving


class Product(CustomLM):
    def __init__(self, *experts):
        super().__init__(experts[0].tokenizer)
        self.experts = experts

    async def compute_logits(self, contexts):
        return sum(
            await asyncio.gather(*[e.batch_next_token_logprobs(contexts) for e in self.experts])
        )


class Made(CustomLM):
    def __init__(self, function, own_tokenizer=None, **options):
        super().__init__(own_tokenizer or tokenizer(), **options)
        self.compute_logits = function

    def compute_logits(self, contexts):
        raise NotImplementedError


def test_new_weights_of_an_expert_end_an_smc_that_they_would_split():
    def update(particles):
        expert.update_weights(build(initializer_range=0.2).named_parameters())
        return [0] * len(particles)

    with serve(build()) as expert, Product(expert) as lm:
        for _ in range(2):  # before it has first asked the expert, and after
            with pytest.raises(BackendError, match="updated during smc"):
                lm.smc_sync([1], 2, 2, potential=update, every=1, stop_ids=[])
        update([])
        assert len(lm.smc_sync([1], 2, 4, power=2, stop_ids=[]).ess) == 2


async def test_rows_follow_a_served_expert_that_someone_else_updates():
    with (
        serve(model := build()) as expert,
        serving(expert) as server,
        load_model_by_name(server.address) as client,
        Product(client) as inner,
        Product(inner) as lm,
    ):
        for scale in 0.1, 0.2:
            expert.update_weights(build(initializer_range=scale).named_parameters())
            assert_close(await lm.next_token_logprobs([1, 2]), Oracle(model).row([1, 2]))
            assert_close(lm.next_token_logprobs_sync([1, 3]), Oracle(model).row([1, 3]))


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
        audit(lm)


async def test_an_exit_in_a_task_of_the_method_reaches_no_later_call():
    async def row(context):
        for _ in range(context[-1]):
            await asyncio.sleep(0)
        if context[0] == 13:
            raise SystemExit
        return torch.zeros(WIDTH)

    async def compute(contexts):
        return await asyncio.gather(*map(row, contexts))

    with Made(compute) as lm:
        calls = map(lm.next_token_logprobs, [[1, 9], [13, 1], [13, 8], [14, 9]])
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, outcomes)) == [torch.Tensor, BackendError, BackendError, torch.Tensor]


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


def test_a_long_score_is_not_given_all_its_contexts_at_once():
    with Made(lambda contexts: torch.zeros(len(contexts), WIDTH)) as lm:
        tracemalloc.start()
        try:
            scores = lm.score_sync([WIDTH - 1] * 30_000, [WIDTH - 1] * 800)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert_close(scores, torch.full([800], 1 / WIDTH).log())
    assert peak < 120 << 20  # all the lists would take 190 MB, and 950 with an int for each token


def test_the_method_may_change_its_contexts_and_reuse_what_it_returned():
    buffer = np.zeros((2, WIDTH), np.float32)

    def compute(contexts):
        buffer[:] = 0
        buffer[range(len(contexts)), [context.pop() for context in contexts]] = 30
        contexts.clear()
        return buffer

    with Made(compute) as lm:
        first = lm.batch_next_token_logprobs_sync([[1], [2]])
        assert lm.batch_sample_sync([[3], [4]], 2, [], temperature=0) == [[3, 3], [4, 4]]
        assert torch.equal(lm.batch_next_token_logprobs_sync([[1], [2]]), first)
    assert first.argmax(1).tolist() == [1, 2]


def count_to_three(context):
    """Token n is followed by n + 1, and 3 by nothing. 8 gives NaN, and 9 gives +inf."""
    row = torch.full([WIDTH], -torch.inf)
    row[context[-1] + 1] = {3: -torch.inf, 8: torch.nan, 9: torch.inf}.get(context[-1], 0)
    return row


class CountingMock(MockAsyncLM):
    _get_logprobs = staticmethod(count_to_three)


@pytest.fixture(params=["compute_logits", "_get_logprobs"])
def counting(request):
    is_mock = request.param == "_get_logprobs"
    with CountingMock(tokenizer()) if is_mock else Made(lambda c: [*map(count_to_three, c)]) as lm:
        yield lm, request.param


def test_a_row_of_minus_infinity_is_a_dead_end(counting):
    lm, never = counting[0], -torch.inf
    rows = lm.batch_next_token_logprobs_sync([[2], [3]])
    assert torch.equal(rows, torch.stack([count_to_three([2]), count_to_three([3])]))
    assert lm.score_sync([1], [2, 3, 4, 5]).tolist() == [0, 0, never, 0]
    assert lm.token_logprobs_sync([3], [0, 4]).tolist() == [never] * 2
    assert lm.top_logprobs_sync([3], 2).logprobs.tolist() == [never] * 2
    analysis = lm.analyze_sync([2], [3, 4], top_k=1)
    assert analysis.logprobs.tolist() == analysis.top_logprobs[:, 0].tolist() == [0, never]
    assert analysis.entropy.tolist() == analysis.rank.tolist() == [0, 0]
    shapings = [{}, {"temperature": 0}, {"temperature": 2, "top_k": 2, "top_p": 0.5, "min_p": 0.1}]
    for options in [*shapings, *({"allowed": [2, 3, 4]} | each for each in shapings)]:
        alive, dead = lm.batch_sample_next_sync([[2], [3]], **options)
        assert (alive, dead, dead.model_logprob) == ((3, 0, 0), (None, never, never), never)
        generation = lm.generate_sync([1], 9, **options)
        assert (generation.token_ids, generation.finish_reason) == ([2, 3], "dead")
        steps = [(step.token_id, step.finish_reason) for step in lm.stream_sync([2], 9, **options)]
        assert steps == [(3, None), (None, "dead")]
    audit(lm)


async def test_nan_and_infinity_are_blamed_on_the_method(counting):
    lm, method = counting
    calls = map(lm.next_token_logprobs, [[3], [8], [9]])
    dead, *errors = await asyncio.gather(*calls, return_exceptions=True)
    assert dead.isneginf().all()
    for error in errors:
        assert isinstance(error, NonFiniteError)
        assert str(error).startswith(f"{method} gave NaN or +inf")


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


async def test_a_mock_that_overrides_one_row_call_refuses_the_others():
    class Half(MockAsyncLM):
        async def next_token_logprobs(self, token_ids, lora_name=None):
            return (2 * await super().next_token_logprobs(token_ids)).log_softmax(0)

    class Whole(Half):
        def _get_logprobs(self, token_ids):
            return torch.zeros(WIDTH)

    with Half(tokenizer()) as half, Whole(tokenizer()) as whole:
        assert len(await half.next_token_logprobs([1])) == WIDTH
        for call in half.next_token_logprobs_sync, half.sample_next, half.stream_sync:
            with pytest.raises(TypeError, match=r"overrides next_token_logprobs.*random.*CustomLM"):
                call([1])
        assert_close(await whole.score([1], [2]), [-math.log(WIDTH)])


def always(token):
    return lambda contexts: torch.eye(WIDTH)[[token] * len(contexts)] * 50


def test_end_tokens_come_from_the_tokenizers_folder_unless_they_are_given(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 9}}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 600]}', "utf-8-sig")
    saved = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    cases = (None, [0, 7, 9], 1), (7, [7], 1), ({3, 0}, [0, 3], 4), ([], [], 4)
    for given, ends, length in cases:
        with Made(always(7), saved, end_ids=given) as lm:
            assert lm.end_ids == ends
            assert lm.generate_sync([1], 4).token_ids == [7] * length
    with pytest.raises(ValueError, match="end_ids"):
        Made(always(7), end_ids=[WIDTH])


def test_a_models_own_tokenizer_brings_its_end_tokens(tmp_path):
    chat = make_tokenizer(WIDTH - 1)
    chat.add_tokens(["<|im_end|>"], special_tokens=True)
    chat.save_pretrained(folder := save_tiny_model(tmp_path / "chat"))
    (tmp_path / "chat/generation_config.json").write_text(f'{{"eos_token_id": {WIDTH - 1}}}')
    with (
        load_model_by_name(tmp_path, "hf", {"hf_opts": {"subfolder": "chat"}}) as nested,
        load_model_by_name(write_gguf(folder), "llama_cpp") as lm,
        serving(lm) as server,
        load_model_by_name(server.address) as client,
    ):
        for each in nested, lm, client, pickle.loads(pickle.dumps(client)):
            with Made(always(7), each.tokenizer) as made:
                assert made.end_ids == [0, WIDTH - 1]


@pytest.mark.parametrize("revision", ["main", "step9"])
def test_end_tokens_come_from_a_hub_repository_too(tmp_path, monkeypatch, revision):
    repository = tmp_path / "models--some--chat"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / revision).write_text(commit := "0" * 40)
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "generation_config.json").write_text('{"eos_token_id": 7}')
    tokenizer().save_pretrained(snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    named = PreTrainedTokenizerFast.from_pretrained(
        "some/chat", revision=revision, local_files_only=True
    )
    with Made(always(7), named) as lm:
        assert lm.end_ids == [0, 7]
