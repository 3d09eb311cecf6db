"""How stop ids and stop strings end a generation under a grammar."""

import math
import random
import re

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from genlm.backend import Grammar
from genlm.backend.llm import CustomLM

from ..support.internals import audit

PIECES = ["<|end|>", "a", "b", ";", "ab", "a;", ";;", ";b", "b;a", "Ġ", "<|call|>"]
END, A, B, SEMI = range(4)
CALL = len(PIECES) - 1


class Bigram(CustomLM):
    """Its rows depend on the last token. It never gives `b` after `<|call|>`."""

    def __init__(self):
        inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = decoders.ByteLevel()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")
        tokenizer.add_tokens(["<|call|>"], special_tokens=True)
        logits = torch.rand(len(PIECES), len(PIECES), generator=torch.Generator().manual_seed(0))
        logits[CALL, B] = -math.inf
        self.table = logits.log_softmax(1)
        super().__init__(tokenizer, 99)

    def compute_logits(self, contexts):
        return self.table[[context[-1] for context in contexts]]


@pytest.fixture(scope="module")
def bigram():
    with Bigram() as lm:
        yield lm
        audit(lm)


def finished_paths(texts, stop_ids, stops, ids=()):
    """Each way to finish one of the texts, as `generate` has it: its tokens, and that text."""
    before = "".join(PIECES[i] for i in ids)
    for token, piece in enumerate(PIECES):
        now = before + piece
        edges = [len(before), len(now)] if token in stop_ids else []
        for stop in stops:
            for start in range(max(len(before) - len(stop) + 1, 0), len(now)):
                edges += [start, start + len(stop)] * now.startswith(stop, start)
        is_text = any(text.startswith(now) for text in texts)
        fits = (
            is_text
            or (token in stop_ids and before in texts)
            or any(
                (stop.startswith(now[start:]) or now.startswith(stop, start))
                and now[:start] in texts
                for stop in stops
                for start in range(len(before) + 1)
            )
        )
        if not fits:
            continue
        if ends := [now[:edge] for edge in sorted(edges) if now[:edge] in texts]:
            yield (*ids, token), ends[0]
        elif not stop_ids and not stops and not any(t.startswith(now) and t != now for t in texts):
            yield (*ids, token), now
        else:
            yield from finished_paths(texts, stop_ids, stops, (*ids, token))


def random_case(rng):
    def word(most):
        return "".join(rng.choices("ab;", k=rng.randint(1, most)))

    texts = sorted({word(4) for _ in range(rng.randint(1, 3))})
    return (
        texts,
        rng.choice([[], [END], [SEMI], [END, A]]),
        [word(3) for _ in range(rng.randrange(3))],
    )


@pytest.mark.parametrize("seed", range(30))
async def test_every_way_to_finish_is_drawn_with_its_exact_weight(bigram, seed):
    texts, stop_ids, stops = random_case(random.Random(seed))
    choices = " | ".join(f'"{text}"' for text in texts)
    grammar = Grammar.lark(f'%llguidance {{"no_forcing": true}}\nstart: {choices}')
    settings = {"grammar": grammar, "stop_ids": stop_ids, "stop": stops}
    paths = dict(finished_paths(texts, stop_ids, stops))
    batch = await bigram.batch_generate([[A]] * 100, 20, seed=seed, **settings)
    for made in batch:
        ids = tuple(made.token_ids)
        assert (made.finish_reason, made.text) == ("stop", paths[ids])
        due = 0
        for n, last in enumerate([A, *ids[:-1]]):
            allowed = list({path[n] for path in paths if path[:n] == ids[:n]})
            due += bigram.table[last, allowed].logsumexp(0).item()
        assert made.log_weight == pytest.approx(due, abs=1e-4)
    ended = await bigram.batch_generate([[A]] * len(paths), 0, so_far=[*paths], **settings)
    assert [(m.finish_reason, m.text) for m in ended] == [("stop", t) for t in paths.values()]


@pytest.mark.parametrize(
    "pattern", ["[ab;]*", "a(;b)?", "(a;b;)+", "a;;b|b", "[ab]+;", "ab;a;b;;a", "[ab]{2}"]
)
async def test_pieces_and_streams_end_as_the_whole_does(bigram, pattern):
    grammar, prompts = Grammar.regex(pattern), [[A]] * 8
    for stop_ids, stop in ([], ()), ([SEMI], ()), ([], ";"), ([], ";;"), (None, [";a;", "b;"]):
        settings = {"grammar": grammar, "stop_ids": stop_ids, "stop": stop, "seed": 1}
        whole = await bigram.batch_generate(prompts, 12, **settings)
        assert all(m.finish_reason == "length" or re.fullmatch(pattern, m.text) for m in whole)
        assert all(m.finish_reason == "stop" or len(m.token_ids) == 12 for m in whole)
        so_far, weights = [[]] * 8, torch.zeros(8)
        for size in 1, 0, 1, 1, 2, 1, 6, 0:
            pieces = await bigram.batch_generate(prompts, size, so_far=so_far, **settings)
            so_far = [ids + piece.token_ids for ids, piece in zip(so_far, pieces, strict=True)]
            weights += torch.tensor([piece.log_weight for piece in pieces])
            if size == 2:
                bigram.clear_cache()
        for made, ids, last, weight in zip(whole, so_far, pieces, weights.tolist(), strict=True):
            assert (ids, last.text) == (made.token_ids, made.text)
            assert last.finish_reason == made.finish_reason
            assert weight == pytest.approx(made.log_weight, abs=1e-4)
        made, steps = whole[0], [step async for step in bigram.stream([A], 12, **settings)]
        assert [step.token_id for step in steps] == made.token_ids
        assert "".join(step.text for step in steps) == made.text
        assert [s.finish_reason for s in steps] == [None] * (len(steps) - 1) + [made.finish_reason]
        assert sum(step.log_weight for step in steps) == pytest.approx(made.log_weight, abs=1e-4)


def test_a_stop_string_may_begin_within_a_token_or_interrupt_a_forced_text(bigram):
    free = {"grammar": Grammar.regex("[ab;]*"), "stop": ";", "allowed": [PIECES.index("b;a")]}
    made = bigram.generate_sync([A], 9, **free)
    assert (made.text, made.finish_reason, len(made.token_ids)) == ("b", "stop", 1)
    forced = {"grammar": Grammar.regex("a(;bbbb)?"), "stop": ";a", "stop_ids": []}
    batch = bigram.batch_generate_sync([[A]] * 40, 9, so_far=[[A, SEMI]] * 40, seed=0, **forced)
    assert {(m.text, m.finish_reason) for m in batch} == {("a", "stop"), ("a;bbbb", "stop")}


def test_a_stop_string_that_allowed_cannot_finish_is_not_begun(bigram):
    settings = {"grammar": Grammar.regex("a"), "stop": ";;b"}
    for allowed, paths in [
        ([A, SEMI], {(A,)}),
        ([A, SEMI, END], {(A, END)}),
        ([A, SEMI, *map(PIECES.index, [";;", ";b"])], {(A, SEMI, PIECES.index(";b"))}),
    ]:
        batch = bigram.batch_generate_sync([[A]] * 30, 9, allowed=allowed, **settings)
        assert {(made.text, made.finish_reason) for made in batch} == {("a", "stop")}
        assert {tuple(made.token_ids) for made in batch} == paths


@pytest.mark.parametrize(
    ("rule", "ids", "text"),
    [
        ('"a" <|call|>', [A, CALL], "a<|call|>"),
        ('"a" <|call|> "a"', [A, CALL, A, CALL], "a<|call|>a"),
        ('("a" <|call|>)+', [A, CALL], "a<|call|>"),
    ],
)
def test_a_stop_id_that_a_grammar_names(bigram, rule, ids, text):
    settings = {"grammar": Grammar.lark(f"start: {rule}"), "stop_ids": CALL}
    for cut in range(len(ids) + 1):
        made = bigram.generate_sync([A], 9, so_far=ids[:cut], **settings)
        assert (made.token_ids, made.text, made.finish_reason) == (ids[cut:], text, "stop")


def test_a_stream_may_finish_in_a_step_without_a_token(bigram):
    for pattern, before in ("a;?", [A]), ("", []):
        settings = {"grammar": Grammar.regex(pattern), "allowed": [A]}
        *steps, last = bigram.stream_sync([A], 9, **settings)
        assert [step.token_id for step in steps] == before
        assert (last.token_id, last.finish_reason, last.log_weight) == (None, "stop", 0)
    assert bigram.generate_sync([A], 9, grammar=Grammar.regex(""), stop_ids=[]).why_dead is None
    assert not list(bigram.stream_sync([A], 9, grammar=Grammar.regex("a"), so_far=[A, END]))


def test_a_so_far_that_goes_on_past_its_stop_is_refused(bigram):
    settings = {"grammar": Grammar.regex("a+"), "stop": ";;"}
    for so_far, message in [
        ([A, END, A], "after one of stop_ids"),
        ([END], "not complete"),
        ([A, SEMI, SEMI, A], "rejects so_far: token 1"),
        ([A, SEMI, A], "rejects so_far: token 1"),
        ([SEMI], "rejects so_far: token 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            bigram.generate_sync([A], 9, so_far=so_far, **settings)


def test_a_dead_end_says_why(bigram):
    for settings, why in [
        ({"grammar": Grammar.regex("a[xy]")}, "no token for what the grammar needs after 'a'"),
        ({"grammar": Grammar.regex("x")}, "no token for what the grammar needs at the start"),
        (
            {"grammar": Grammar.lark('start: <|call|> "b"')},
            "forces token 2 (b'b') after '<|call|>', and the model gives it no probability",
        ),
        ({"grammar": Grammar.regex("[ab]"), "allowed": [B]}, "has any probability"),
        ({"allowed": [B]}, "no token that is allowed at the start has any probability"),
    ]:
        made = bigram.generate_sync([CALL], 9, **settings)
        assert made.finish_reason == "dead" and why in made.why_dead and "why_dead=" in repr(made)
        *steps, last = bigram.stream_sync([CALL], 9, **settings)
        assert last.why_dead == made.why_dead and not any(step.why_dead for step in steps)
