"""How `smc` treats its caller: rounds, potentials, drafts, seeds, errors and cancellation."""

import asyncio
import math
import pickle
import signal
import threading

import numpy as np
import pytest
import torch

from genlm.backend import Grammar
from genlm.backend.llm import MockAsyncLM, Particle, Posterior

from ..support import counted, make_tokenizer
from ..support.bigram import TABLE, Bigram, flattened
from ..support.internals import audit


@pytest.fixture(scope="module")
def bigram():
    with Bigram() as lm:
        lm.prompt = lm.encode("?")
        yield lm


@pytest.fixture(scope="module")
def mock():
    with MockAsyncLM(make_tokenizer(257)) as lm:
        yield lm


def zeros(particles):
    return [0] * len(particles)


def recording(calls):
    def potential(particles):
        calls.append([(particle.text, particle.finish_reason) for particle in particles])
        return zeros(particles)

    return potential


def test_a_round_is_a_choice_and_its_forced_run(mock):
    grammar = Grammar.regex(r"first [0-4], then [5-9]\. That is all")
    with counted(mock) as used:
        posterior = mock.smc_sync([1], 99, 8, grammar=grammar, seed=0)
    assert len(posterior.ess) == used.forward_steps == 3
    assert all(map(grammar.accepts, posterior.probabilities))


@pytest.mark.parametrize(
    "grammar",
    [
        None,
        Grammar.regex(r"(the toes are [a-z]{1,3}, ){2}[0-9]+"),
        Grammar.text(until=" ta", max_tokens=3) + Grammar.json({"enum": [{"toe": 1}, "é e"]}),
    ],
)
def test_the_length_of_a_round_changes_no_draw_and_no_weight(shared, grammar):
    lm = shared("mock")
    options = {"grammar": grammar, "stop": ["e ", "\n"], "power": 2, "resample_below": 0, "seed": 0}
    whole = lm.smc_sync([1], 24, 6, **options)
    assert len(whole.ess) == 1 and whole.probabilities
    for every in 1, 5, "e", " t":
        pieces = lm.smc_sync([1], 24, 6, potential=zeros, every=every, **options)
        for ours, theirs in zip(pieces.particles, whole.particles, strict=True):
            assert vars(ours) == vars(theirs) | {"log_weight": pytest.approx(theirs.log_weight)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["ab\ncd\ne"]),
        ({"every": 3}, ["ab\n", "ab\ncd\n", "ab\ncd\ne"]),
        ({"every": "\n"}, ["ab\n", "ab\ncd\n", "ab\ncd\ne"]),
        ({"every": "b\nc"}, ["ab\nc", "ab\ncd\ne"]),
        ({"every": "\n", "stop": "d\ne"}, ["ab\n", "ab\ncd\n", "ab\nc"]),
    ],
)
def test_a_potential_gets_each_distinct_particle_at_each_pause(options, expected):
    class Reciter(Bigram):
        def compute_logits(self, contexts):
            ids = [*self.tokenizer.encode("ab\ncd\ne"), 0]
            return torch.eye(257)[[ids[len(context) - 1] for context in contexts]].log()

    calls = [[(text, None)] for text in expected[:-1]] + [[(expected[-1], "stop")]]
    with Reciter() as lm:
        grammars = [None] if "stop" in options else [None, Grammar.choice(["ab\ncd\ne"])]
        for grammar in grammars:
            for draft in None, lm:
                potential = recording(seen := [])
                lm.smc_sync(
                    [1], 20, 3, potential=potential, grammar=grammar, draft=draft, **options
                )
                assert seen == calls


@pytest.mark.parametrize("resample_below", [0, 0.9])
@pytest.mark.parametrize("guide", [-1e20, 1e300])
def test_a_huge_guiding_value_cancels(bigram, guide, resample_below):
    def potential(particles):
        return [0 if particle.finish_reason else guide for particle in particles]

    grammar = Grammar.regex("[12][013]")
    options = {"grammar": grammar, "every": 1, "resample_below": resample_below, "seed": 0}
    expected = bigram.smc_sync(bigram.prompt, 3, potential=zeros, **options)
    assert bigram.smc_sync(bigram.prompt, 3, potential=potential, **options) == expected


def test_a_potential_may_reuse_its_array_for_the_next_prompt(bigram):
    values = np.zeros(32)

    def potential(particles):
        values[: len(particles)] = [0 if each.text == "1" else -math.inf for each in particles]
        return values[: len(particles)]

    async def later(particles):
        return potential(particles)

    for each in potential, later:
        posteriors = bigram.batch_smc_sync([bigram.prompt] * 4, 2, potential=each, seed=0)
        assert [posterior.probabilities for posterior in posteriors] == [{"1": 1}] * 4


def test_a_seed_repeats_a_run_and_prompts_draw_independently(bigram):
    options = {"max_tokens": 6, "particles": 100, "power": 2, "resample_below": 1}
    alone = bigram.smc_sync(bigram.prompt, seed=-1, **options)
    batch = bigram.batch_smc_sync([bigram.prompt] * 3, seed=-1, **options)  # two fit at a time
    assert batch[0] == alone == pickle.loads(pickle.dumps(alone))
    others = [bigram.smc_sync(bigram.prompt, seed=seed, **options) for seed in (0, None, None)]
    assert len({each.log_evidence for each in batch + others}) == 6


async def test_prompts_share_steps_and_have_their_own_grammars_and_potentials(mock, capsys):
    both = asyncio.Barrier(2)

    def giving(value):
        async def potential(particles):
            await asyncio.wait_for(both.wait(), 30)
            return torch.full([len(particles)], value, requires_grad=True)

        return potential

    grammars = [Grammar.regex("[0-9]{3}"), Grammar.regex("[a-z]{3}"), None]
    options = {"grammar": grammars, "seed": 0, "stop_ids": [], "every": 1}
    plain = await mock.batch_smc([[1], [2], [3]], 3, 4, **options)
    potentials = [giving(1.0), giving(2.0), None]
    with counted(mock) as used:
        batch = await mock.batch_smc(
            [[1], [2], [3]], 3, 4, potential=potentials, progress=True, **options
        )
    assert used.forward_steps == 3 and "9/9" in capsys.readouterr().err
    assert batch[0].sample().text.isdigit() and batch[1].sample().text.isalpha()
    gains = [a.log_evidence - b.log_evidence for a, b in zip(batch, plain, strict=True)]
    assert gains == pytest.approx([1, 2, 0])
    assert await mock.batch_smc([], 3) == []


@pytest.mark.parametrize("is_in_loop", [False, True])
def test_a_blocking_call_runs_an_async_potential_on_one_loop(bigram, is_in_loop):
    loops, threads = set(), set()

    async def potential(particles):
        loops.add(asyncio.get_running_loop())
        threads.add(threading.current_thread())
        scores = await asyncio.gather(*[bigram.score([0], each.token_ids) for each in particles])
        return [score.sum() for score in scores]

    def plain(particles):
        assert threading.current_thread() is threading.main_thread()
        return [bigram.score_sync([0], each.token_ids).sum() for each in particles]

    def compare():
        options = {"every": 1, "seed": 0}
        ours = bigram.smc_sync(bigram.prompt, 3, potential=potential, **options)
        assert ours == bigram.smc_sync(bigram.prompt, 3, potential=plain, **options)
        assert len(ours.ess) == 3

    async def in_loop():
        compare()

    asyncio.run(in_loop()) if is_in_loop else compare()
    assert len(loops) == 1 and loops.pop().is_closed()
    assert (threads == {threading.main_thread()}) != is_in_loop


@pytest.mark.parametrize("while_its_thread_starts", [False, True])
async def test_ctrl_c_ends_an_async_potential_in_a_notebook(
    bigram, while_its_thread_starts, monkeypatch
):
    ended, start = [], threading.Thread.start

    def start_slowly(thread):
        start(thread)
        if thread.name.startswith("genlm-potential"):
            monkeypatch.undo()
            threading.Event().wait(60)

    if while_its_thread_starts:
        monkeypatch.setattr(threading.Thread, "start", start_slowly)

    async def potential(particles):
        try:
            await bigram.score([0], [0])
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            ended.append(True)
            raise

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            bigram.smc_sync(bigram.prompt, 3, potential=potential)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert ended


async def test_cancelling_or_a_potentials_error_ends_that_call_alone(mock):
    options = {"power": 2, "stop_ids": [], "seed": 0, "every": 1}
    expected, began, ended = await mock.smc([1], 20, 4, **options), asyncio.Event(), []

    async def hang(particles):
        try:
            began.set()
            await asyncio.sleep(60)
        finally:
            ended.append(True)

    async def fail(particles):
        raise LookupError("mine")

    calls = [
        mock.smc([1], 10**6, 4, **options),
        mock.smc([1], 20, 4, potential=hang, **options),
        mock.batch_smc([[1], [1]], 20, 4, potential=[hang, fail], **options),
        mock.smc([1], 20, 4, **options),
    ]
    endless, hanging, failing, other = map(asyncio.ensure_future, calls)
    await began.wait()
    endless.cancel()
    hanging.cancel()
    with pytest.raises(LookupError, match="mine"):
        await failing
    assert await other == expected
    assert endless.cancelled() and hanging.cancelled() and len(ended) == 2
    audit(mock)


@pytest.mark.parametrize(
    ("potential", "error", "message"),
    [
        (lambda ps: [math.nan] * len(ps), ValueError, "returned nan for the text"),
        (lambda ps: np.full(len(ps), np.inf), ValueError, "returned inf"),
        (lambda ps: [0] * 32, ValueError, r"at least \d+ values for \d+ particles"),
        (lambda ps: [], ValueError, "returned 0 values"),
        (lambda ps: 0.0, TypeError, "a log value for each, not float"),
        (lambda ps: None, TypeError, "not NoneType"),
        (lambda ps: dict.fromkeys(range(len(ps)), 0), TypeError, "not dict"),
        (lambda ps: ["1" in p.text for p in ps], TypeError, "not booleans"),
        (lambda ps: torch.ones(len(ps)) > 0, TypeError, "not booleans"),
        (lambda ps: torch.zeros(len(ps), 1), TypeError, "must be a number, not list"),
        (lambda ps: ps.reverse() or zeros(ps), ValueError, "reordered its list"),
        ([zeros], TypeError, "potential must be a function"),
    ],
)
def test_a_bad_potential_is_refused(bigram, potential, error, message):
    with pytest.raises(error, match=message):
        bigram.smc_sync(bigram.prompt, 1, potential=potential)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"particles": 0}, ValueError, "particles must be at least 1"),
        ({"power": 0}, ValueError, "power must be"),
        ({"power": 1e308}, ValueError, "power must be"),
        ({"temperature": 0}, ValueError, "raise power"),
        ({"temperature": 1e-6, "power": 2}, ValueError, "at least 0.05"),
        ({"resample_below": 16}, ValueError, "from 0 to 1"),
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"every": ""}, ValueError, "every=1"),
        ({"every": ["\n"]}, TypeError, "number of tokens or one string"),
        ({"logit_bias": {1: -math.inf}}, ValueError, "give allowed"),
        ({"logit_bias": {1: -25}, "power": 4}, ValueError, "give allowed"),
        ({"logit_bias": {1: 100}}, ValueError, "never be drawn"),
        ({"draft": "gpt2"}, TypeError, "load_model_by_name"),
        ({"top_k": 5}, TypeError, "top_k"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(bigram, options, error, message):
    with counted(bigram) as used, pytest.raises(error, match=message):
        bigram.smc_sync(bigram.prompt, 3, **options)
    assert not used.forward_steps


def test_a_draft_takes_one_step_of_the_model_for_each_round(mock):
    with MockAsyncLM(make_tokenizer(257)) as draft:
        for options, rounds in ({"every": 4}, 5), ({}, 3), ({"resample_below": 0}, 1):
            with counted(mock) as used:
                posterior = mock.smc_sync(
                    [1], 20, 2, draft=draft, stop_ids=[], **{"resample_below": 1} | options
                )
            assert used.forward_steps == len(posterior.ess) == rounds


def test_a_draft_must_have_the_vocabulary_and_the_room():
    table = flattened(TABLE)
    with (
        Bigram(TABLE | {"10": {}}) as lm,
        Bigram(TABLE | {"01": {}}) as other,
        Bigram() as smaller,
        Bigram(table | {"10": {}}, max_context_length=3, end_ids=[]) as short,
    ):
        prompt = lm.encode("?")
        with pytest.raises(ValueError, match="vocabulary: its token 257 is b'01', and the model's"):
            lm.smc_sync(prompt, 3, draft=other)
        with pytest.raises(ValueError, match="vocabulary: it has 257 tokens, and the model 258"):
            lm.smc_sync(prompt, 3, draft=smaller)
        with pytest.raises(ValueError, match=r"draft's max_context_length .* max_tokens to 3"):
            lm.smc_sync(prompt, 4, draft=short)
        ends = {
            each.finish_reason for each in lm.smc_sync(prompt, 3, draft=short, seed=0).particles
        }
        assert {"stop", "length"} <= ends  # at the model's end token, which the draft lacks


@pytest.mark.parametrize(
    "row", [{"0": 1}, {"0": 1, ".": 1e-37}, {}], ids=["a gap", "a low logit", "a dead end"]
)
def test_a_draft_that_rules_out_what_the_model_does_not_is_refused(bigram, row):
    with Bigram(TABLE | {"3": row}) as draft:
        with pytest.raises(ValueError, match=r"no probability to token \d+ \(b'\.'\) .* 0\.55"):
            bigram.smc_sync(bigram.prompt, 3, draft=draft, seed=0)
        allowed = bigram.encode("0123$" if row else "123$")
        assert bigram.smc_sync(bigram.prompt, 3, draft=draft, allowed=allowed, seed=0).probabilities


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"grammar": Grammar.regex("2301")}, "32 of 32: too few tokens"),
        ({"grammar": Grammar.regex("33")}, "the model gives it no probability"),
        ({"grammar": Grammar.regex("[12](?<![12])")}, "does not match the pattern"),
        ({"allowed": [200]}, "no token that is allowed at the start"),
        ({"potential": lambda ps: [-math.inf] * len(ps), "every": 1}, "the potential gave -inf"),
    ],
)
def test_an_empty_posterior_says_why(bigram, options, why):
    posterior = bigram.smc_sync(bigram.prompt, 3, **options)
    assert (posterior.probabilities, posterior.log_evidence) == ({}, -math.inf)
    assert posterior.ess[-1] == 0 and why in str(posterior)
    with pytest.raises(ValueError, match=why):
        posterior.sample()


def test_with_no_tokens_the_empty_text_counts_as_it_is(bigram):
    for draft in None, bigram:
        posterior = bigram.smc_sync(bigram.prompt, 0, potential=lambda _: [-1], draft=draft)
        assert (posterior.probabilities, posterior.log_evidence) == ({"": 1}, -1)


def test_a_posterior_sums_spellings_and_samples_by_weight():
    weights = [("b", 1), ("a", 3), ("b", 5), ("dead", 0)]
    posterior = Posterior(
        [
            Particle([i], t, math.log(w) - 2000 if w else -math.inf, "stop")
            for i, (t, w) in enumerate(weights)
        ],
        [4, 2.31],
    )
    assert posterior.log_evidence == pytest.approx(math.log(9 / 4) - 2000, abs=1e-9)
    assert repr(posterior).splitlines() == [
        "probability  text",
        "      0.667  'b'",
        "      0.333  'a'",
        "particles: 4, lowest effective sample size: 2.3, log evidence: -1999.19",
    ]
    drawn = [posterior.sample(seed).token_ids[0] for seed in np.arange(900)]
    assert np.bincount(drawn).tolist() == pytest.approx([100, 300, 500], abs=45)
    assert drawn[:20] == [posterior.sample(seed).token_ids[0] for seed in range(20)]


def test_a_table_is_small_and_escapes_its_texts():
    texts = ["<script>&\n\x1b[0m", "long " * 999, *map(str, range(20))]
    posterior = Posterior([Particle([], text, 0, "stop") for text in texts], [22])
    plain, page = repr(posterior), posterior._repr_html_()
    assert len(plain.splitlines()) == 12 and len(plain) < 500 and "0.591  (13 more texts)" in plain
    assert r"'<script>&\n\x1b[0m'" in plain and r"&lt;script&gt;&amp;\n\x1b[0m" in page
    dead = Posterior([Particle([], "", -math.inf, "dead", "after '<script>'")], [0])
    assert "<script>" not in page + dead._repr_html_()
