"""Generation under a grammar, in pieces and with a bias, on every backend."""

import asyncio
import json
import math
import re
from collections import defaultdict

import llguidance
import pytest
import torch

from genlm.backend import Grammar, RemoteLM

from ..support import WIDTH, assert_close, assert_frequencies, counted, tokens
from ..support.backends import with_kv
from ..support.grammars import (
    END,
    assert_a_pass_for_each_choice,
    masked_paths,
    path_logprobs,
    spellings,
)
from ..support.internals import audit
from ..support.serving import serving

INTEGERS = {"type": "integer", "minimum": 1, "maximum": 12}
OBJECT = {"enum": [{"toe": 1}, {"toe": 10}, {"toe": None}]}
COMPACT = {"x-guidance": {"whitespace_flexible": False}}
# A grammar, the same for llguidance alone, and all its texts. One text starts another.
CASES = {
    "regex": (
        lambda: Grammar.regex("(ta|é)(ne)?"),
        "start: /(ta|é)(ne)?/",
        ["ta", "tane", "é", "éne"],
    ),
    "choice": (lambda: Grammar.choice(["to", "too", ""]), "start: /(too?)?/", ["to", "too", ""]),
    "schema": (
        lambda: Grammar.json(INTEGERS),
        llguidance.LLMatcher.grammar_from_json_schema(INTEGERS),
        list(map(str, range(1, 13))),
    ),
    "object": (
        lambda: Grammar.json(OBJECT, separators=(",", ":")),
        llguidance.LLMatcher.grammar_from_json_schema(OBJECT | COMPACT),
        [json.dumps(each, separators=(",", ":")) for each in OBJECT["enum"]],
    ),
}
LONG = r"(é|日|the |[0-9] and so on, )+🙂"
PARTICLES = 1000


def ids_of(lm, characters):
    return [lm.str_vocab.index(each) for each in characters]


def text_of(lm, ids):
    return b"".join(lm.byte_vocab[i] for i in ids if i != END).decode()


@pytest.mark.parametrize("case", CASES)
async def test_weighted_samples_against_exact_enumeration(lm, oracle, rng, case):
    make, source, texts = CASES[case]
    paths, prompt = masked_paths(lm.tokenizer, source), tokens(rng, 6)
    assert {text_of(lm, ids) for ids in paths} == set(texts)
    bias = dict(zip([END, *ids_of(lm, "t1o")], [1, -1, 0.5, 1.5], strict=True))
    for settings in {}, {"temperature": 0.7}, {"temperature": 0.7, "logit_bias": bias}:
        exact = {ids: path_logprobs(oracle, prompt, ids, paths[ids], **settings) for ids in paths}
        batch = await lm.batch_generate(
            [prompt] * PARTICLES, 30, grammar=make(), seed=rng.getrandbits(32), **settings
        )
        estimates = defaultdict(float)
        for made in batch:
            model, proposal = exact[tuple(made.token_ids)]
            assert (made.finish_reason, made.text) == ("stop", text_of(lm, made.token_ids))
            assert made.log_weight == pytest.approx((model - proposal).sum().item(), abs=3e-3)
            estimates[made.text] += math.exp(made.log_weight) / PARTICLES
        assert_close(made.logprobs.double(), model)
        assert_close(made.proposal_logprobs.double(), proposal)

        p, q = (torch.stack([each[i].sum().exp() for each in exact.values()]) for i in (0, 1))
        assert_frequencies([list(paths).index(tuple(made.token_ids)) for made in batch], q)
        for chosen in [texts, *([text] for text in texts)]:  # the total, and then each text's part
            among = torch.tensor([text_of(lm, ids) in chosen for ids in paths])
            due = p[among].sum()
            deviation = (((p * p / q)[among].sum() - due * due) / PARTICLES).sqrt()
            assert abs(sum(estimates[text] for text in chosen) - due) < 5 * deviation + due / 100


async def test_forced_text_has_one_spelling_unless_the_grammar_says_otherwise(lm, rng):
    prompts, text = [tokens(rng, 3)] * 200, " tea"
    forced = await lm.batch_generate(prompts[:9], 9, grammar=Grammar.choice([text]))
    assert {tuple(made.token_ids) for made in forced} == {(*lm.tokenizer.encode(text), END)}
    free = Grammar.lark(f'%llguidance {{"no_forcing": true}}\nstart: "{text}"')
    batch = await lm.batch_generate(prompts, 9, grammar=free, temperature=50, seed=0)
    every = spellings(text.encode(), lm.byte_vocab)
    assert {tuple(made.token_ids[:-1]) for made in batch} == set(every) and len(every) > 2


@pytest.mark.parametrize("pattern", [LONG, None])
@pytest.mark.parametrize("stop", [(), ["on, 日", "e é"]])
async def test_a_rollout_in_pieces_equals_the_whole_one(lm, rng, pattern, stop):
    prompts = [tokens(rng, 4) for _ in range(6)]
    grammar = pattern and Grammar.regex(pattern)
    settings = {"grammar": grammar, "seed": 5, "stop": stop, "temperature": 2}
    if not pattern:
        settings["allowed"] = [END, *lm.tokenizer.encode("e é" * 2), *ids_of(lm, "e ")]
    whole = await lm.batch_generate(prompts, 30, **settings)
    so_far, weights = [[] for _ in prompts], [0] * len(prompts)
    for size in 1, 2, 1, 7, 3, 16:
        pieces = await lm.batch_generate(prompts, size, so_far=so_far, **settings)
        for i, piece in enumerate(pieces):
            assert len(piece.token_ids) == len(piece.logprobs) <= size
            so_far[i] += piece.token_ids
            weights[i] += piece.log_weight
        if size == 7:
            lm.clear_cache()  # the grammar must be compiled again, and each text replayed
    assert so_far == [made.token_ids for made in whole]
    assert [(p.text, p.finish_reason) for p in pieces] == [(w.text, w.finish_reason) for w in whole]
    assert weights == pytest.approx([made.log_weight for made in whole], abs=1e-2)

    first = whole[0]
    for cut in 0, len(first.token_ids) // 2:
        stream = lm.stream(prompts[0], 30 - cut, so_far=first.token_ids[:cut], **settings)
        steps = [step async for step in stream]
        assert [step.token_id for step in steps] == first.token_ids[cut:]
        assert "".join(step.text for step in steps) == first.text
        assert steps[-1].finish_reason == first.finish_reason
        due = (first.logprobs - first.proposal_logprobs)[cut:]
        assert_close([step.log_weight for step in steps], due, 3e-3)
    audit(lm)


@pytest.mark.equivalence
@pytest.mark.usefixtures("no_guesses")
async def test_forced_tokens_take_no_passes_of_their_own(lm, rng):
    await assert_a_pass_for_each_choice(lm, rng)
    grammar = Grammar.regex("it is [0-9], they said")
    with counted(lm) as used:
        steps = [step async for step in lm.stream(tokens(rng, 3), 99, grammar=grammar)]
    assert used.forward_steps <= 1 + 2 < len(steps) == used.rows_served


@with_kv
async def test_a_forced_text_may_be_longer_than_a_step_and_meet_the_end_of_the_context(
    lm, oracle, rng
):
    prompt = tokens(rng, 9)
    made = await lm.generate(prompt, 999, grammar=Grammar.regex("(1-){400}"))
    assert (made.finish_reason, len(made.token_ids)) == ("length", lm.max_context_length - 8)
    assert_close(made.logprobs, oracle.score(prompt, made.token_ids))
    assert not (await lm.generate(prompt, 1, so_far=made.token_ids)).token_ids
    with pytest.raises(ValueError, match="max_context_length"):
        await lm.generate(prompt, 1, so_far=[*made.token_ids, 1])


@with_kv
async def test_constrained_and_other_calls_share_steps_and_kv(lm, rng):
    grammar, prompt = Grammar.regex("[0-9]{8}"), tokens(rng, 100)
    await lm.generate([1], 1, grammar=grammar)
    with counted(lm) as used:
        made, *_ = await asyncio.gather(
            lm.generate(prompt, 4, grammar=grammar),
            lm.generate(prompt, 4, stop_ids=[]),
            lm.next_token_logprobs(prompt),
        )
    assert used.forward_steps <= 4 + 1  # on llama.cpp a fork waits for the prompt that it shares
    assert used.tokens_computed <= 100 + 1 + 2 * 3
    with counted(lm) as used:
        await lm.generate(prompt, 3, grammar=grammar, so_far=made.token_ids)
    assert (used.forward_steps, used.tokens_computed) == (3, 3)


async def test_each_prompt_may_have_its_own_grammar(lm, rng):
    patterns = [f"{n}-[a-e]" for n in range(40)]
    grammars = [None, *map(Grammar.regex, patterns)]
    free, *rest = await lm.batch_generate([tokens(rng, 3)] * 41, 6, grammar=grammars, seed=0)
    assert all(re.fullmatch(p, made.text) for p, made in zip(patterns, rest, strict=True))
    assert free.log_weight == pytest.approx(0, abs=1e-3)


async def test_a_stop_id_is_allowed_as_text_and_where_the_text_is_complete(lm, oracle, rng):
    prompt, (one, comma, dot) = tokens(rng, 3), ids_of(lm, "1,.")
    batch = await lm.batch_generate(
        [prompt] * 60, 9, grammar=Grammar.regex("[,1]1"), stop_ids=[comma, dot], temperature=9
    )
    due = {(first, one, last) for first in (one, comma) for last in (comma, dot)}
    assert {tuple(made.token_ids) for made in batch} == due
    rows = oracle.rows([*prompt, one, one])[-3:]
    made = await lm.generate(prompt, 9, grammar=Grammar.regex("11"), stop_ids=[comma, dot])
    due = rows[0, one] + rows[1, one] + rows[2, [comma, dot]].logsumexp(0)
    assert made.log_weight == pytest.approx(due.item(), abs=3e-3)


async def test_thinking_within_a_budget_and_then_json(lm, oracle, rng):
    pair = {"items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "not": {"const": [1, 1]}}
    answer = Grammar.json(pair | {"type": "array"}, separators=(",", ":"))
    nested = Grammar.gbnf('root ::= "(" root ")" | [0-9]') + Grammar.lark('start: "."')
    grammar = Grammar.text(until="=>", max_tokens=3) + (answer | nested)
    prompt, bias = tokens(rng, 5), dict(zip(ids_of(lm, "[1"), [150, 30], strict=True))
    settings = {"grammar": grammar, "logit_bias": bias, "temperature": 50, "seed": 0}
    batch = await lm.batch_generate([prompt] * 24, 30, **settings)
    for made in batch:
        assert "=>" in text_of(lm, made.token_ids[:5])
        is_rejected = made.text.endswith("[1,1]")
        assert made.finish_reason == ("dead" if is_rejected else "stop")
        assert grammar.accepts(made.text) != is_rejected == bool(made.why_dead)
    assert_close(made.logprobs, oracle.score(prompt, made.token_ids))
    assert {made.finish_reason for made in batch} == {"stop", "dead"}
    audit(lm)


async def test_dead_ends(lm, rng):
    prompt, (one, two) = tokens(rng, 3), ids_of(lm, "12")
    forced = f"the grammar forces token {two} (b'2') after '1', and allowed or logit_bias bans it"
    every = "allowed or logit_bias bans every token that the grammar takes after '1'"
    for pattern, settings, why in [
        ("12", {"allowed": [one, END]}, forced),
        ("12", {"logit_bias": {two: -math.inf}}, forced),
        ("1[34]", {"allowed": [one, END]}, every),
    ]:
        settings["grammar"] = Grammar.regex(pattern)
        made = await lm.generate(prompt, 9, **settings)
        assert (made.token_ids, made.finish_reason, made.log_weight) == ([one], "dead", -math.inf)
        last = [step async for step in lm.stream(prompt, 9, so_far=[one], **settings)]
        assert [(s.token_id, s.text, s.log_weight) for s in last] == [(None, "1", -math.inf)]
        assert made.why_dead == last[0].why_dead == why


async def test_a_text_finishes_whatever_the_stops(lm, oracle, rng):
    prompt, (one, two) = tokens(rng, 3), ids_of(lm, "12")
    for pattern, settings, ids, text in [
        ("1", {"stop_ids": []}, [one], "1"),
        ("1", {"logit_bias": {END: -math.inf}}, [one], "1"),
        ("12?", {"allowed": [one]}, [one], "1"),
        ("12", {"stop_ids": two}, [one, two], "12"),
        ("121", {"stop": "2", "allowed": [one, two, END], "stop_ids": []}, [one, two] * 2, "121"),
        ("1", {"stop": "22", "allowed": [one, two]}, [one, two, two], "1"),
    ]:
        settings["grammar"] = Grammar.regex(pattern)
        made = await lm.generate(prompt, 9, **settings)
        assert (made.token_ids, made.text, made.finish_reason) == (ids, text, "stop")
        assert made.log_weight == pytest.approx(oracle.score(prompt, ids).sum().item(), abs=3e-3)
        steps = [step async for step in lm.stream(prompt, 9, **settings)]
        assert ("".join(step.text for step in steps), steps[-1].finish_reason) == (text, "stop")
        again = await lm.generate(prompt, 9, so_far=ids, **settings)
        assert (again.token_ids, again.text, again.finish_reason) == ([], text, "stop")
    audit(lm)


async def test_a_failing_grammar_fails_its_own_call(lm, rng):
    prompt, digits = tokens(rng, 3), Grammar.regex("[0-9]{3}")
    one, comma = ids_of(lm, "1,")
    bad = {
        "token 1 .*b','.* cannot follow '1'": {"grammar": digits, "so_far": [one, comma]},
        "token 3 .* cannot follow '111'": {"grammar": digits, "so_far": [one] * 4},
        "not complete": {"grammar": digits, "so_far": [one, END]},
        "unknown special token": {"grammar": Grammar.lark("start: <|nothing|>")},
    }
    calls = [lm.generate(prompt, 9, **settings) for settings in bad.values()]
    good, *errors = await asyncio.gather(
        lm.generate(prompt, 9, grammar=digits), *calls, return_exceptions=True
    )
    assert re.fullmatch(r"\d{3}", good.text)
    for message, error in zip(bad, errors, strict=True):
        assert isinstance(error, ValueError) and re.search(message, str(error))
    with pytest.raises(ValueError, match="rejects so_far"):
        await lm.generate(prompt, 0, grammar=digits, so_far=[comma])
    audit(lm)


@pytest.mark.parametrize("temperature", [0, 0.7, 1])
async def test_a_bias_shapes_the_draw_and_not_the_model(lm, oracle, rng, temperature):
    context, allowed = tokens(rng, 5), list(range(8))
    bias = {0: 3, 1: -math.inf, 2: -1.5, 499: 2.0}
    row = oracle.row(context)
    shaped = row + torch.tensor([bias.get(i, 0) for i in range(WIDTH)])
    tempered = (shaped.double() / (temperature or 1e-9)).log_softmax(0)
    proposal = tempered[allowed].log_softmax(0)
    draws, other = await asyncio.gather(
        lm.batch_sample_next([context] * 500, allowed, temperature, 0, logit_bias=bias),
        lm.sample_next(context, None, temperature, logit_bias={77: 1e9}),
    )
    assert (other.token_id, other.logprob) == (77, 0)
    assert other.log_weight == pytest.approx(row[77].item(), abs=1e-3)
    ids = [drawn.token_id for drawn in draws]
    assert_frequencies(ids, proposal.exp())
    assert_close([drawn.model_logprob for drawn in draws], row[ids])
    assert_close([drawn.log_weight for drawn in draws], row[ids] - proposal[ids].float(), 3e-3)
    if temperature:
        assert draws[0].log_mass == pytest.approx(tempered[allowed].logsumexp(0).item(), abs=3e-3)
    nothing = dict.fromkeys(range(WIDTH), -math.inf)
    drawn = await lm.sample_next(context, None, temperature, logit_bias=nothing)
    assert (drawn.token_id, drawn.log_weight) == (None, -math.inf)


async def assert_generations_end_at_the_limit(lm, rng):
    prompt, digits = tokens(rng, lm.max_context_length - 1), ids_of(lm, "0123456789")
    for grammar in None, Grammar.regex("[0-9]{2,}"):
        settings = {"grammar": grammar, "allowed": digits}
        full = await lm.generate(prompt, 9, **settings)
        assert (len(full.token_ids), full.finish_reason) == (2, "length")
        past = [*full.token_ids, *digits]
        so_far = [full.token_ids, [], [*past, END]]
        again, fresh, ended = await lm.batch_generate([prompt] * 3, 9, so_far=so_far, **settings)
        assert (again.token_ids, again.text, again.log_weight) == ([], full.text, 0)
        assert (again.finish_reason, len(fresh.token_ids)) == ("length", 2)
        assert (ended.token_ids, ended.finish_reason) == ([], "stop")
        assert not list(lm.stream_sync(prompt, 9, so_far=full.token_ids, **settings))
        with pytest.raises(ValueError, match="more than max_context_length"):
            await lm.generate(prompt, 9, so_far=past[:3], **settings)
    with pytest.raises(ValueError, match="rejects so_far"):
        await lm.generate(prompt, 9, so_far=ids_of(lm, "1a"), **settings)
    audit(lm)


@with_kv
async def test_a_generation_that_has_filled_the_context_gains_nothing(lm, rng):
    await assert_generations_end_at_the_limit(lm, rng)


@pytest.mark.parametrize("backend", ["mock"])
async def test_a_clients_lower_limit_ends_generations_and_smc(lm, rng):
    with serving(lm) as server, RemoteLM(server.address, max_context_length=12) as client:
        await assert_generations_end_at_the_limit(client, rng)
        for every in None, 3, 4:  # nine tokens fit, so the last ends a round or falls inside one
            grammar = Grammar.regex("1|2[0-9]{50}")
            found = await client.smc([1] * 4, 99, 40, grammar=grammar, every=every)
            assert found.probabilities == {"1": 1}
        assert not (await client.smc([1], 99, grammar=Grammar.regex("[0-9]{50}"))).probabilities
