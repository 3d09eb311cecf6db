"""`generate`, `stream`, truncated draws and bitmasks, on every backend."""

import asyncio
import inspect
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from genlm.backend.llm import AsyncLM, CustomLM, SampledToken
from genlm.backend.llm._batch import Step
from genlm.backend.llm._reduce.draw import draw
from genlm.backend.llm._reduce.ops import Draw

from ..support import (
    WIDTH,
    assert_close,
    assert_frequencies,
    counted,
    make_tokenizer,
    tokens,
)
from ..support.backends import on_vllm, with_kv
from ..support.internals import audit, engine_of

TRUNCATIONS = [
    {"top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.5},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"top_p": 1e-9},
]


def truncated(row, temperature=1.0, allowed=None, top_k=None, top_p=1.0, min_p=0.0):
    """The distribution that transformers would draw from."""
    scores = row[None] / temperature
    if allowed is not None:
        scores = scores.masked_fill(
            ~torch.isin(torch.arange(WIDTH), torch.tensor(allowed)), -math.inf
        )
    for warper in (
        TopKLogitsWarper(top_k or WIDTH),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores[0].log_softmax(0)


def pack_bits(ids, words=16):
    bits = np.isin(np.arange(32 * words), ids)
    return np.packbits(bits, bitorder="little").view(np.int32)


@pytest.mark.equivalence
async def test_logprobs_are_the_models_and_the_proposals(lm, oracle, rng):
    prompt, settings = (
        tokens(rng, 28),
        {"temperature": 0.7, "top_k": 30, "allowed": [*range(99, 400)]},
    )
    generation = await lm.generate(prompt, 8, seed=1, **settings)
    ids = generation.token_ids
    assert (len(ids), generation.finish_reason) == (8, "length")
    assert generation.text == b"".join(lm.byte_vocab[i] for i in ids).decode(errors="replace")
    assert_close(generation.logprobs, await lm.score(prompt, ids))
    rows = oracle.rows(prompt + ids[:-1])[27:]
    expected = [truncated(row, **settings)[i] for row, i in zip(rows, ids, strict=True)]
    assert_close(generation.proposal_logprobs, torch.stack(expected))


@with_kv
@pytest.mark.equivalence
async def test_greedy_output_is_that_of_transformers_and_its_kv_is_kept(lm, oracle, rng):
    prompts = [tokens(rng, 25) for _ in range(3)]
    with counted(lm) as used:
        generations = await lm.batch_generate(prompts, 12, temperature=0, stop_ids=[])
    assert (used.forward_steps, used.rows_served) == (12, 36)
    assert used.tokens_computed <= 3 * (25 + 11)
    expected = oracle.model.generate(
        torch.tensor(prompts),
        max_new_tokens=12,
        eos_token_id=None,
        suppress_tokens=list(range(WIDTH, 512)),
    )
    assert [g.token_ids for g in generations] == expected[:, 25:].tolist()
    with counted(lm) as used:
        await lm.next_token_logprobs(prompts[0] + generations[0].token_ids)
    assert used.tokens_computed == 1


@pytest.mark.equivalence
@pytest.mark.parametrize("settings", TRUNCATIONS)
async def test_truncated_draws_follow_transformers(lm, oracle, rng, settings):
    context, allowed = tokens(rng, 6), list(range(0, WIDTH, 3))
    row = oracle.row(context)
    expected = truncated(row, 0.8, allowed, **settings)
    draws = await lm.batch_sample_next([context] * 2000, allowed, 0.8, seed=0, **settings)
    ids = [drawn.token_id for drawn in draws]
    assert_frequencies(ids, expected.exp())
    # Equal logprobs mean an equal total, and so that no token is missing from the set.
    assert_close(torch.tensor([drawn.logprob for drawn in draws]), expected[ids])
    assert_close(torch.tensor([drawn.model_logprob for drawn in draws]), row[ids])
    assert_close(draws[0].log_mass, (row / 0.8).log_softmax(0)[allowed].logsumexp(0))


async def test_cuts_hold_at_a_temperature_that_makes_tokens_equally_likely(lm, oracle, rng):
    context = tokens(rng, 6)
    best = oracle.row(context).topk(5).indices.tolist()
    for settings in ({"top_k": 5}, {"top_p": 4.5 / WIDTH}):
        draws = await lm.batch_sample_next([context] * 100, None, 1e10, seed=0, **settings)
        assert {drawn.token_id for drawn in draws} == set(best)
        assert_close(draws[0].logprob, -math.log(5))


def exact_draw(row, allowed, temperature, top_k, top_p, min_p):
    """Each token's logprob of being drawn, in float64, with the cuts made by rank."""
    order = [i for i in row.argsort(descending=True).tolist() if allowed[i]][: top_k or None]
    scores = (row[order].double() - row[order[0]]) / temperature
    shares = scores.softmax(0)
    kept = shares.cumsum(0) - shares < top_p
    kept &= scores >= (math.log(min_p) if min_p else -math.inf)
    logprobs = torch.full((len(row),), -math.inf, dtype=torch.float64)
    logprobs[torch.tensor(order)[kept]] = scores[kept].log_softmax(0)
    return logprobs


@pytest.mark.parametrize("spread", [1, 1000])
def test_draws_are_exact_at_any_temperature_and_under_any_mask(device, spread):
    """All settings share one batch. With the wide spread, most probabilities underflow."""
    row = (spread * torch.randn(203, generator=torch.Generator().manual_seed(0))).log_softmax(0)
    cuts = [(0, 1, 0), (5, 1, 0), (0, 0.31, 0), (0, 1, 0.2), (0, 1, 1), (20, 0.52, 0.01)]
    masks = [np.ones(203, bool), (row < row.median()).numpy()]
    cases = list(itertools.product(masks, [1e-300, 1e-6, 0.5, 1, 1e3, 1e8, 1e30, 1e300], cuts))
    queries = [
        (
            n,
            Draw(temperature, *cut, None),
            np.packbits(mask, bitorder="little").tobytes(),
            n,
            0,
            1,
            0,
        )
        for n, (mask, temperature, cut) in enumerate(cases)
    ]
    step = Step(*zip(*queries, strict=True))
    together = draw(row[None].to(device), step).cpu()
    for n, (figures, (mask, temperature, cut)) in enumerate(zip(together, cases, strict=True)):
        assert_close(draw(row[None].to(device), step.take([n]))[0, :2].cpu(), figures[:2])
        token, logprob, log_mass, model_logprob = figures.tolist()
        expected = exact_draw(row, mask, temperature, *cut)[int(token)].item()
        assert (logprob, model_logprob) == (pytest.approx(expected, abs=1e-4), row[int(token)])
        if temperature > 1e-30:  # below that, a float32 can't hold it
            mass = (row.double() / temperature).log_softmax(0)[mask].logsumexp(0).item()
            assert log_mass == pytest.approx(mass, rel=1e-5, abs=1e-4)


@pytest.mark.equivalence
async def test_a_seed_gives_the_same_tokens_alone_in_a_crowd_and_streamed(lm, rng):
    prompt, settings = tokens(rng, 5), {"seed": 3, "top_p": 0.9, "stop_ids": []}
    alone = await lm.generate(prompt, 6, **settings)
    crowd, *_ = await asyncio.gather(
        lm.batch_generate([prompt] * 4, 6, **settings),
        lm.generate(prompt, 3, top_k=2),
        lm.score(prompt, prompt),
    )
    steps = [step async for step in lm.stream(prompt, 6, **settings)]
    assert alone.token_ids == crowd[0].token_ids == [step.token_id for step in steps]
    assert len({tuple(generation.token_ids) for generation in crowd}) == 4
    assert [step.finish_reason for step in steps] == [None] * 5 + ["length"]
    assert_close(torch.tensor([step.logprob for step in steps]), alone.logprobs)
    assert_close(torch.tensor([step.proposal_logprob for step in steps]), alone.proposal_logprobs)


def test_seeded_samples_do_not_change_unnoticed(shared):
    """If they must change, the changelog has to say so."""
    made = shared("hf").sample_sync([1, 2, 3], 8, [], 0.9, seed=7)
    assert made == [74, 181, 14, 285, 413, 230, 47, 202]


async def test_stops(lm, rng):
    prompt, letters = (
        tokens(rng, 5),
        [i for i, token in enumerate(lm.byte_vocab) if token.isalpha()],
    )
    settings = {"seed": 2, "allowed": letters}
    free = await lm.generate(prompt, 9, **settings)
    ids = free.token_ids
    by_id = await lm.generate(prompt, 10**12, stop_ids=ids[4], **settings)
    assert (by_id.token_ids, by_id.finish_reason) == (ids[: ids.index(ids[4]) + 1], "stop")
    assert by_id.text == lm.tokenizer.decode(by_id.token_ids[:-1])
    edge = len(lm.tokenizer.decode(ids[:5]))
    stop = free.text[edge - 3 : edge + 1]
    by_string = await lm.generate(prompt, 9, stop=[stop, "?"], **settings)
    assert (by_string.token_ids, by_string.text) == (ids[:6], free.text[: edge - 3])

    end = await lm.generate(prompt, 5, allowed=[0])
    assert (end.token_ids, end.text, end.finish_reason) == ([0], "", "stop")
    assert (await lm.generate(prompt, 2, allowed=[0], stop_ids=[])).token_ids == [0, 0]
    for empty, reason in (
        (await lm.generate(prompt, 5, allowed=[]), "dead"),
        (await lm.generate(prompt, 0), "length"),
    ):
        assert (empty.token_ids, empty.finish_reason, empty.logprobs.shape) == ([], reason, (0,))
    (step,) = lm.stream_sync(prompt, 5, allowed=[])
    assert (step.token_id, step.text, step.finish_reason) == (None, "", "dead")


class Scripted(CustomLM):
    """After a prompt of one token, says `self.script`."""

    def compute_logits(self, contexts):
        chosen = torch.tensor([self.script[len(context) - 1] for context in contexts])
        return torch.nn.functional.one_hot(chosen, len(self.byte_vocab)).float().log()


@pytest.fixture(scope="module")
def scripted():
    with Scripted(make_tokenizer()) as lm:
        yield lm


TEXT = st.text("et é🙂", min_size=1, max_size=12)


@given(text=TEXT, stops=st.lists(st.text("et é🙂", min_size=1, max_size=3), max_size=3))
def test_stop_strings_and_streamed_text(scripted, text, stops):
    """Here a token is a few letters, or one byte of a character."""
    ids = scripted.script = scripted.tokenizer.encode(text)
    ends = np.cumsum([len(scripted.byte_vocab[i]) for i in ids])
    expected = text, len(ids), "length"
    for count, end in enumerate(ends, 1):
        said = text.encode()[:end]
        if starts := [said.find(stop.encode()) for stop in stops if stop.encode() in said]:
            expected = said[: min(starts)].decode(), count, "stop"
            break
    whole = scripted.generate_sync([1], len(ids), stop=stops)
    assert (whole.text, len(whole.token_ids), whole.finish_reason) == expected
    steps = list(scripted.stream_sync([1], len(ids), stop=stops))
    assert ("".join(step.text for step in steps), len(steps), steps[-1].finish_reason) == expected
    if not stops:  # nothing is held back but half a character
        said = text.encode()[: ends[len(ids) // 2]].decode(errors="ignore")
        assert "".join(step.text for step in steps[: len(ids) // 2 + 1]) == said


async def test_a_short_generation_returns_first_and_a_cancelled_one_stops(lm, rng):
    long = asyncio.create_task(lm.generate(tokens(rng, 3), 10**9, stop_ids=[]))
    assert len((await lm.generate(tokens(rng, 3), 2, stop_ids=[])).token_ids) == 2
    assert not long.done()
    long.cancel()
    await asyncio.wait([long])
    audit(lm)


async def test_a_stream_computes_only_what_is_read(lm, rng):
    with counted(lm) as used:
        async for _ in lm.stream(tokens(rng, 3), 100):
            await lm.next_token_logprobs(tokens(rng, 3))
            break
        audit(lm)
    assert used.forward_steps == 2


@on_vllm
async def test_on_vllm_a_generation_is_one_message_each_way(lm, rng, monkeypatch):
    traffic = []
    audit(lm)
    for name in ("_send", "_take_reply"):
        method = getattr(engine_of(lm), name)
        monkeypatch.setattr(
            engine_of(lm), name, lambda *a, n=name, m=method: traffic.append(n) or m(*a)
        )
    with counted(lm) as used:
        await lm.generate(tokens(rng, 5), 50, stop_ids=[], stop="never said")
    assert (traffic, used.forward_steps) == (["_send", "_take_reply"], 50)


@pytest.mark.equivalence
async def test_bitmasks(lm, oracle, rng):
    contexts = [tokens(rng, 4) for _ in range(3)]
    sets = [[31, 499], [0, 63, 64, 255], []]
    masks = np.stack([pack_bits(ids) for ids in sets])
    padded = torch.from_numpy(np.stack([pack_bits([*ids, 500, 600], 20) for ids in sets]))
    expected = await lm.batch_sample_next(contexts, sets, seed=1)
    assert [drawn.token_id is None for drawn in expected] == [False, False, True]
    assert_close(expected[1].log_mass, oracle.row(contexts[1])[sets[1]].logsumexp(0))
    for bitmask in (masks, padded, np.asfortranarray(masks)):
        draws = await lm.batch_sample_next(contexts, seed=1, bitmask=bitmask)
        assert_close(torch.tensor([d[1:] for d in draws]), torch.tensor([d[1:] for d in expected]))
        assert [d.token_id for d in draws] == [d.token_id for d in expected]
    for bitmask in (masks[0], masks[:1]):
        assert (await lm.sample_next(contexts[0], [1, 499], bitmask=bitmask)).token_id == 499
        draws = await lm.batch_sample_next(contexts, bitmask=bitmask)
        assert {drawn.token_id for drawn in draws} <= set(sets[0])


@pytest.mark.parametrize("library", ["llguidance", "xgrammar"])
def test_a_grammar_librarys_mask_goes_in_unchanged(shared, library):
    lm, schema = shared("hf"), '{"type": "object"}'
    if library == "llguidance":
        import llguidance.hf
        import llguidance.numpy

        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema)
        matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(lm.tokenizer), grammar)
        bitmask = llguidance.numpy.allocate_token_bitmask(1, WIDTH)
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmask)
    else:
        import xgrammar

        info = xgrammar.TokenizerInfo.from_huggingface(lm.tokenizer, vocab_size=512)
        matcher = xgrammar.GrammarMatcher(
            xgrammar.GrammarCompiler(info).compile_json_schema(schema)
        )
        bitmask = xgrammar.allocate_token_bitmask(1, 512)
        matcher.fill_next_token_bitmask(bitmask)
    assert lm.str_vocab[lm.sample_next_sync([1], bitmask=bitmask).token_id] == "{"
    with pytest.raises(ValueError, match="bitmask="):
        lm.sample_next_sync([1], bitmask)


async def test_batch_top_logprobs(lm, oracle, rng):
    contexts = [tokens(rng, n) for n in (3, 9)]
    ids, logprobs = await lm.batch_top_logprobs(contexts, 4)
    expected = torch.stack([oracle.row(context) for context in contexts])
    assert_close(logprobs, expected.topk(4).values)
    assert_close(logprobs, expected.gather(1, ids))
    assert lm.batch_top_logprobs_sync([], 4).token_ids.shape == (0, 4)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 2.0}, TypeError, "top_k"),
        ({"top_p": 0}, ValueError, "top_p must be above 0"),
        ({"top_p": math.nan}, ValueError, "top_p"),
        ({"min_p": 1.5}, ValueError, "min_p"),
        ({"min_p": "low"}, TypeError, "min_p"),
        ({"stop": ["a", ""]}, ValueError, "empty string"),
        ({"stop": [5]}, TypeError, "stop_ids"),
        ({"stop": "\ud800"}, ValueError, "Unicode"),
        ({"stop": ["a"] * 1025}, ValueError, "at most 1024"),
        ({"stop_ids": [WIDTH]}, ValueError, "stop_ids is out of range"),
        ({"allowed": [[1], [2], [3]]}, ValueError, "3 rows for 2 contexts"),
        ({"bitmask": np.zeros(15, np.int32)}, ValueError, "needs 16 to"),
        ({"bitmask": np.zeros(WIDTH, np.int32)}, ValueError, "needs 16 to"),
        ({"bitmask": np.zeros((3, 16), np.int32)}, ValueError, "3 rows for 2 contexts"),
        ({"bitmask": torch.zeros(WIDTH, dtype=torch.bool)}, TypeError, "int32.*allowed"),
    ],
)
def test_bad_settings_never_reach_the_engine(shared, settings, error, message):
    lm = shared("mock")
    with counted(lm) as used, pytest.raises(error, match=message):
        if "bitmask" in settings:
            lm.batch_sample_next_sync([[1], [2]], **settings)
        else:
            lm.batch_generate_sync([[1], [2]], 3, **settings)
    assert used.forward_steps == 0


async def test_progress_bars(shared, capsys):
    await shared("mock").batch_generate([[1], [2], [3]], 2, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_every_async_call_has_a_blocking_twin():
    for name, method in vars(AsyncLM).items():
        if inspect.iscoroutinefunction(method) and not name.startswith("_"):
            twin = getattr(AsyncLM, f"{name}_sync")
            assert inspect.signature(twin) == inspect.signature(method)
            assert not inspect.iscoroutinefunction(twin)


def test_a_sampled_token_is_still_a_triple():
    drawn = pickle.loads(pickle.dumps(SampledToken(1, -2.0, -3.0, model_logprob=-4.0)))
    assert drawn == (1, -2.0, -3.0) == SampledToken(1, -2.0, -3.0) == SampledToken._make(drawn)
    assert drawn._asdict() == {"token_id": 1, "logprob": -2.0, "log_mass": -3.0}
    assert drawn._replace(token_id=5).model_logprob == -4.0
