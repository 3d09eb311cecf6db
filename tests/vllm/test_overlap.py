"""A real engine that overlaps its steps and runs ahead of its callers, as it does on a GPU."""

import asyncio
import contextlib
import copy
import logging
import re

import numpy as np
import pytest
import torch

from genlm.backend import Grammar, load_model_by_name
from genlm.backend.llm import NonFiniteError

from ..support import WIDTH, Oracle, assert_close, assert_rows, counted, nan, save_adapter, tokens
from ..support.ahead import draw_step, run_smc
from ..support.call_counts import CallCounter
from ..support.engines import start
from ..support.internals import audit, engine_of, on_workers
from ..support.serving import serving

OPTIONS = {
    "async_scheduling": True,
    "enable_lora": True,
    "max_loras": 2,
    "max_lora_rank": 8,
    "worker_extension_cls": "tests.plugins.device.Watcher",
}
ENDLESS = {"stop_ids": [], "allowed": range(1, WIDTH)}  # which leaves out `nan.BAD`


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    path = nan.save_model(tmp_path_factory.mktemp("overlap"))
    with start(path, OPTIONS, cache_size=0) as lm:
        assert engine_of(lm).report.overlaps and not lm.stats.guesses
        yield lm, nan.oracle(path), path


@pytest.fixture
def lm(engines):
    """It knows nothing of earlier tests' traffic."""
    lm = engines[0]
    engine_of(lm).allow_overlap(True)
    yield lm
    audit(lm)


@pytest.fixture
def oracle(engines):
    return engines[1]


@contextlib.contextmanager
def watched(lm, is_fast=False):
    """Gives a list that ends up with the passes which were waited for before the next's launch."""
    stalls = []
    on_workers(lm, "start_watching", is_fast)
    try:
        yield stalls
    finally:
        (waits,) = on_workers(lm, "stop_watching")
    assert all(launched - number <= 1 for number, launched in waits)  # or buffers get overwritten
    stalls += sorted({number for number, launched in waits if number == launched > 0})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.01},
        {"logit_bias": {7: 1.0}, "seed": 3},
        {"stop": ["never to be seen"]},
        {"grammar": Grammar.regex("[0-9]+")},
    ],
    ids=lambda settings: "-".join(settings),
)
async def test_a_step_is_launched_before_the_last_ones_answer_is_read(lm, rng, settings):
    prompts = [tokens(rng, 28 + n) for n in range(3)]
    with watched(lm) as stalls, counted(lm) as used:
        batch = await lm.batch_generate(prompts, 8, **ENDLESS, **settings)
    assert [len(made.token_ids) for made in batch] == [8] * 3
    assert (stalls, used.forward_steps, used.guesses) == ([], 8 + 1, 3 * 8)


@pytest.mark.parametrize("settings", [{}, {"grammar": Grammar.regex("[0-9]+")}], ids=len)
async def test_streams_and_pieces_of_a_generation_overlap_too(lm, rng, settings):
    prompt, settings = tokens(rng, 28), ENDLESS | settings | {"seed": 1}
    with watched(lm) as stalls:
        streamed = [step.token_id async for step in lm.stream(prompt, 9, **settings)]
    assert not stalls
    so_far = []
    with watched(lm) as stalls, counted(lm) as used:
        for _ in range(3):
            so_far += (await lm.generate([*prompt, 1], 3, so_far=so_far, **settings)).token_ids
    assert (stalls, used.forward_steps, len(streamed), len(so_far)) == ([], 9 + 1, 9, 9)


async def test_resampling_loses_no_step(lm, oracle, rng):
    with watched(lm) as stalls, counted(lm) as used:
        await run_smc(lm, oracle, rng, 8, 10)
    assert (stalls, used.forward_steps) == ([], 10 + 1)
    assert used.tokens_computed == 29 + used.guesses


async def test_a_slow_caller_gets_its_answers_before_the_guesses_are_launched(lm, oracle, rng):
    contexts = [tokens(rng, 29)] * 3
    with watched(lm, is_fast=True) as stalls, counted(lm) as used:
        for step in range(1, 7):
            contexts = rng.choices(await draw_step(lm, oracle, rng, contexts), k=3)
            while lm.stats.forward_steps <= used.before.forward_steps + step:
                await asyncio.sleep(0.001)
    assert stalls == [3, 4, 5, 6]
    assert used.tokens_computed == 29 + used.guesses


async def test_an_adapter_may_go_before_a_slow_callers_guesses(lm, engines, rng, tmp_path):
    adapted = save_adapter(engines[2], tmp_path, 0)
    adapted.width = WIDTH + 1
    for steps in 3, 4, 5:
        lm.add_new_lora(tmp_path, "brief")
        with watched(lm, is_fast=True):
            await run_smc(lm, adapted, rng, 2, steps, lora_name="brief")
            lm.remove_lora("brief")


@pytest.mark.equivalence
async def test_whatever_is_asked_next_comes_from_the_guessed_rows(lm, oracle, rng):
    contexts = await draw_step(lm, oracle, rng, [tokens(rng, 31), tokens(rng, 32)])
    first, second = contexts
    with counted(lm) as used:
        assert_rows(await lm.batch_next_token_logprobs(contexts[::-1]), contexts[::-1], oracle)
        assert_close((await lm.top_logprobs(first, 3)).logprobs, oracle.row(first).topk(3).values)
        assert_close(await lm.token_logprobs(second, [4, 5]), oracle.row(second)[[4, 5]])
        state = await lm.hidden_state(second)
    assert used.forward_steps == 0
    assert_close(state, oracle.model.model(torch.tensor([second]))[0][0, -1].detach())
    with counted(lm) as used:
        assert_close(await lm.score(first, [1, 2, 3]), oracle.score(first, [1, 2, 3]))
    assert (used.forward_steps, used.tokens_computed) == (1, 2)


@pytest.mark.equivalence
async def test_seeded_results_are_the_same_without_overlap(lm, rng):
    prompts = [tokens(rng, 30)] * 2 + [tokens(rng, 5)]
    kinds = [
        {"stop_ids": range(1, 100), "stop": "e"},
        {"grammar": Grammar.regex("[a-z] is [0-9]+")},
    ]

    async def results():
        lm.clear_cache()
        calls = [lm.batch_generate(prompts, 6, **ENDLESS | kind, seed=5) for kind in kinds]
        return [made for batch in await asyncio.gather(*calls) for made in batch]

    overlapped = await results()
    engine_of(lm).allow_overlap(False)
    for made, plain in zip(overlapped, await results(), strict=True):
        assert (made.token_ids, made.finish_reason) == (plain.token_ids, plain.finish_reason)
        assert_close(made.logprobs, plain.logprobs)
        assert_close(made.proposal_logprobs, plain.proposal_logprobs)


@pytest.mark.parametrize("caller", ["rejects", "draws again", "moves on", "rejects one"])
async def test_wasted_guesses_stop_and_are_counted(lm, oracle, rng, caller):
    contexts = [tokens(rng, 9) for _ in range(4)]
    with counted(lm) as used:
        for _ in range(10):
            taken = await draw_step(lm, oracle, rng, contexts)
            others = [[*ids[:-1], (ids[-1] + 1) % WIDTH] for ids in taken]
            contexts = {
                "rejects": others,
                "draws again": contexts,
                "moves on": [tokens(rng, 9) for _ in range(4)],
                "rejects one": others[:1] + taken[1:],
            }[caller]
        lm.clear_cache()
        audit(lm)
    assert (used.forward_steps, used.guesses) == (10 + 1, 4)
    assert used.guesses_wasted == (1 if caller == "rejects one" else 4)

    with counted(lm) as used:  # a caller who takes them up gets them again
        await run_smc(lm, oracle, rng, 1, 8)
    assert used.guesses == 8 - 3


async def test_one_callers_waste_does_not_stop_anothers_guesses(lm, oracle, rng):
    contexts = await run_smc(lm, oracle, rng, 1, 4)
    with counted(lm) as used:
        for _ in range(6):
            await draw_step(lm, oracle, rng, [tokens(rng, 3)])
            contexts = await draw_step(lm, oracle, rng, contexts)
    assert 6 <= used.guesses <= 6 + 1
    assert used.tokens_computed == 6 * 3 + used.guesses


async def test_whole_rows_and_equal_greedy_draws_waste_nothing(lm, rng):
    ids = tokens(rng, 12)
    with counted(lm) as used:
        for length in range(8, 12):
            await lm.next_token_logprobs(ids[:length])
    assert (used.forward_steps, used.guesses) == (4, 0)
    with counted(lm) as used:
        await lm.batch_generate([ids] * 20, 5, temperature=0, **ENDLESS)
    assert used.guesses == 5


async def test_many_draws_from_few_rows_are_not_guessed(lm, rng):
    contexts = [tokens(rng, 9), tokens(rng, 9)] * 20
    with counted(lm) as used:
        await lm.batch_generate(contexts, 4, allowed=[7], stop_ids=[])
        for length in 4, 5, 6:
            await lm.batch_sample_next([ids + [7] * length for ids in contexts], allowed=[7])
    assert (used.forward_steps, used.tokens_computed, used.guesses) == (7, 2 * (9 + 6), 0)


async def test_draws_that_are_passed_over_are_evicted_before_other_contexts(lm, rng):
    lm.clear_cache()
    other, context = tokens(rng, 9), tokens(rng, 9)
    lm.cache_kv(other)
    for _ in range(12):
        drawn = await lm.batch_sample_next([context] * 30, allowed=range(WIDTH), temperature=99)
        context = [*context, drawn[0].token_id]
    with counted(lm) as used:
        await lm.next_token_logprobs([*other, 1])
    assert used.tokens_computed == 1


async def test_a_template_with_forced_text_after_each_choice_takes_no_further_steps(lm, rng):
    grammar, steps = Grammar.regex("([0-9] and then ){6}"), []
    for _ in range(2):  # the first shows what the grammar is like
        with counted(lm) as used:
            await lm.batch_generate([tokens(rng, 5)] * 4, 99, grammar=grammar, stop_ids=0)
        steps.append(used.forward_steps)
    assert steps[0] <= 7 + 2 and steps[1] == 7


async def test_a_round_of_smc_takes_one_step_though_some_particle_has_forced_text(lm, rng):
    grammar, prompt = Grammar.regex("([0-9]{2,7} and then ){3}"), tokens(rng, 5)
    for seed in range(2):  # the first shows what the grammar is like
        with counted(lm) as used:
            posterior = await lm.smc(prompt, 99, 16, grammar=grammar, stop_ids=0, seed=seed)
    assert len(posterior.ess) <= used.forward_steps <= len(posterior.ess) + 1


async def test_cache_kv_computes_a_guessed_context_again(lm, oracle, rng):
    (context,) = await draw_step(lm, oracle, rng, [tokens(rng, 5)])
    with counted(lm) as used:
        lm.cache_kv(context)
    assert used.tokens_computed == 1


async def test_the_log_counts_what_guessed_rows_reuse(lm, rng, caplog):
    with caplog.at_level(logging.DEBUG, "genlm.backend"), counted(lm) as used:
        await lm.generate(tokens(rng, 7), 4, **ENDLESS)
    assert sum(map(int, re.findall(r"(\d+) reused", caplog.text))) == used.tokens_reused > 0


async def test_unasked_rows_are_dropped_after_some_steps(lm, oracle, rng):
    (context,) = await draw_step(lm, oracle, rng, [tokens(rng, 5)])
    with counted(lm) as used:
        for _ in range(9):
            await lm.next_token_logprobs(tokens(rng, 2))
    assert used.guesses_wasted == 1
    assert on_workers(lm, "kept_steps") == [0]
    assert_rows([await lm.next_token_logprobs(context)], [context], oracle)


@pytest.mark.equivalence
async def test_an_adapters_guesses_answer_no_other(lm, oracle, engines, rng, tmp_path):
    adapted = save_adapter(engines[2], tmp_path, 0)
    adapted.width = WIDTH + 1
    lm.add_new_lora(tmp_path, "a")
    contexts = await run_smc(lm, adapted, rng, 2, 2, lora_name="a")
    assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)
    with counted(lm) as used:
        assert_rows(await lm.batch_next_token_logprobs(contexts, "a"), contexts, adapted)
    assert used.forward_steps == 0
    lm.remove_lora("a")


@pytest.mark.equivalence
async def test_new_weights_drop_the_guesses(lm, oracle, rng):
    new, name = Oracle(copy.deepcopy(oracle.model), oracle.width), "model.norm.weight"
    new.model.get_parameter(name).data.neg_()
    contexts = await run_smc(lm, oracle, rng, 2, 1)
    lm.update_weights([(name, new.model.get_parameter(name))])
    try:
        assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, new)
    finally:
        lm.update_weights([(name, oracle.model.get_parameter(name))])


async def test_clearing_and_cancelling_with_steps_in_flight(lm, oracle, rng):
    prompts = [tokens(rng, 20) for _ in range(4)]
    kept = asyncio.ensure_future(lm.batch_generate(prompts, 60, **ENDLESS))
    while not kept.done():
        digits = Grammar.regex("[0-9]+")
        doomed = asyncio.ensure_future(lm.generate(prompts[0], 99, grammar=digits, **ENDLESS))
        await asyncio.sleep(rng.random() / 50)
        rng.choice([lm.clear_cache, lm.clear_kv_cache, int])()
        doomed.cancel()
        await asyncio.wait([doomed])
    for prompt, made in zip(prompts, kept.result(), strict=True):
        assert_close(made.logprobs, oracle.score(prompt, made.token_ids))


@pytest.mark.equivalence
async def test_a_guess_that_gives_nan_spoils_nothing_else(lm, oracle, rng):
    prompt = tokens(rng, 9)
    await lm.sample_next(prompt, [nan.BAD])  # nobody asks about this one
    assert_rows([await lm.next_token_logprobs([*prompt, 1])], [[*prompt, 1]], oracle)
    bad = lm.generate([*prompt, 1], 4, allowed=[nan.BAD], stop_ids=[])
    bad, good = await asyncio.gather(bad, lm.generate(prompt, 5, **ENDLESS), return_exceptions=True)
    assert isinstance(bad, NonFiniteError)
    assert_close(good.logprobs, oracle.score(prompt, good.token_ids))


async def test_a_guessed_row_of_nan_fails_only_its_own_query(lm, oracle, rng):
    first, second = tokens(rng, 9), tokens(rng, 9)
    await lm.batch_sample_next([first, second], allowed=[[nan.BAD], [7]])
    calls = lm.sample_next([*first, nan.BAD]), lm.sample_next([*second, 7], [5])
    bad, good = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(bad, NonFiniteError)
    assert_close(good.model_logprob, oracle.row([*second, 7])[5])


async def test_one_call_reads_guessed_rows_of_several_steps_and_computed_ones(lm, oracle, rng):
    older = await draw_step(lm, oracle, rng, [tokens(rng, 30), tokens(rng, 31)])
    newer = await draw_step(lm, oracle, rng, [older[0]])
    newer += await draw_step(lm, oracle, rng, [older[0]], seed=1)
    contexts = [newer[0], [*newer[1], 3], older[1], older[0], newer[1], newer[0], tokens(rng, 5)]
    for _ in range(3):
        contexts = await draw_step(lm, oracle, rng, contexts)
    first, second = await draw_step(lm, oracle, rng, contexts[:2])
    calls = lm.score(first, [1, 2]), lm.next_token_logprobs(second)
    score, row = await asyncio.gather(*calls)
    assert_close(score, oracle.score(first, [1, 2]))
    assert_rows([row], [second], oracle)


async def test_a_sampler_reads_guessed_rows_in_the_steps_of_a_generation(lm, oracle, rng):
    prompt = tokens(rng, 20)
    generating = lm.generate(prompt, 40, **ENDLESS)
    made, _ = await asyncio.gather(generating, run_smc(lm, oracle, rng, 4, 8))
    assert_close(made.logprobs, oracle.score(prompt, made.token_ids))


async def test_a_guessed_row_that_two_calls_read_counts_once(lm, oracle, rng):
    (context,) = await draw_step(lm, oracle, rng, [tokens(rng, 30)])
    with counted(lm) as used:
        await asyncio.gather(lm.sample_next(context), lm.generate(context, 1))
    assert used.tokens_reused == 30


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_query_for_a_guessed_row_is_cancelled_or_cleared_before_its_step(
    lm, oracle, rng, tmp_path, is_cancelled
):
    (context,) = await draw_step(lm, oracle, rng, [tokens(rng, 30)])
    started, go, engine = tmp_path / "started", tmp_path / "go", engine_of(lm)
    held = asyncio.to_thread(on_workers, lm, "hold_until", str(started), str(go))
    held = asyncio.ensure_future(held)
    while not started.exists():
        await asyncio.sleep(0.001)
    with counted(lm) as used:
        call = asyncio.ensure_future(lm.sample_next(context, [5]))
        while not engine.call(lambda: bool(engine._sent)):
            await asyncio.sleep(0.001)
        call.cancel() if is_cancelled else lm.clear_kv_cache()
        await asyncio.sleep(0.2)  # for both messages to arrive
        go.touch()
        await asyncio.wait([call, held])
        audit(lm)
    assert used.tokens_computed - used.guesses == (0 if is_cancelled else len(context))
    if is_cancelled:
        assert not used.guesses
    else:
        assert_close(call.result().model_logprob, oracle.row(context)[5])


async def test_a_message_in_the_middle_of_a_step(lm, oracle, rng):
    prompt = tokens(rng, 30)
    with watched(lm):
        on_workers(lm, "clear_cache_in_passes", [2, 5])
        made = await lm.generate(prompt, 8, **ENDLESS)
    assert_close(made.logprobs, oracle.score(prompt, made.token_ids))


async def test_a_dead_end_among_draws(lm, oracle, rng):
    contexts = [tokens(rng, 4), tokens(rng, 4)]
    dead, drawn = await lm.batch_sample_next(contexts, allowed=[[], [7]])
    assert (dead.token_id, drawn.token_id) == (None, 7)
    contexts = [[*contexts[0], 0], [*contexts[1], 7]]
    assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)


async def test_it_runs_ahead_of_a_servers_client(lm, oracle, rng):
    with (
        serving(lm) as server,
        load_model_by_name(server.address) as client,
        watched(lm) as stalls,
        counted(client) as used,
    ):
        await run_smc(client, oracle, rng, 4, 6)
    assert (stalls, used.forward_steps) == ([], 6 + 1)
    assert used.tokens_computed == 29 + used.guesses


@pytest.mark.slow
@pytest.mark.runner_v2
async def test_a_fork_stages_only_its_new_tokens(lm, oracle, rng):
    prompt = tokens(rng, 70)
    lm.cache_kv(prompt)
    on_workers(lm, "staged_tokens")
    forks = [[*prompt, n, n] for n in range(3)]
    assert_rows(await lm.batch_next_token_logprobs(forks), forks, oracle)
    assert on_workers(lm, "staged_tokens") == [2 * len(forks)]


@contextlib.contextmanager
def python_calls(lm):
    """Gives a function for the calls since it was last asked: here, and in the engine core."""
    engine, on_ours, on_engines = engine_of(lm), CallCounter(), CallCounter()
    on_workers(lm, "count_calls", True)
    engine.call(on_engines.start)
    on_ours.start()
    try:
        yield lambda: (on_ours.take() + on_engines.take(), *on_workers(lm, "take_calls"))
    finally:
        on_ours.stop()
        engine.call(on_engines.stop)
        on_workers(lm, "count_calls", False)


@pytest.mark.parametrize("overlaps", [True, False])
@pytest.mark.parametrize("call", ["rows", "draws", "seeded draws with a mask each", "generation"])
async def test_the_python_calls_of_a_steady_step_do_not_grow_with_its_contexts(
    lm, rng, call, overlaps
):
    """The contexts have no prefix in common, and stay within their blocks."""

    async def step(contexts):
        if call == "rows":
            await lm.batch_next_token_logprobs(contexts)
            return [[*ids, 5] for ids in contexts]
        options = {"allowed": range(1, WIDTH)}
        if "seeded" in call:
            masks = [rng.sample(range(1, WIDTH), 9) for _ in contexts]
            bits = [np.packbits(np.isin(np.arange(512), ids), bitorder="little") for ids in masks]
            options = {"bitmask": np.array(bits).view(np.int32), "seed": rng.getrandbits(32)}
        drawn = await lm.batch_sample_next(contexts, **options)
        return [[*ids, each.token_id] for ids, each in zip(contexts, drawn, strict=True)]

    async def calls_in_a_step(size):
        contexts, counts = [[rng.randrange(1, WIDTH) for _ in range(130)] for _ in range(size)], []
        with python_calls(lm) as take:
            if call == "generation":
                for length in 3, 19:
                    lm.clear_cache()
                    engine_of(lm).allow_overlap(overlaps)  # so each last token is guessed alike
                    take()
                    await lm.batch_generate(contexts, length, stop="never", **ENDLESS)
                    counts.append(take())
                return np.diff(counts, axis=0)[0] / 16
            lm.clear_cache()
            for _ in range(11):
                contexts = await step(contexts)
                counts.append(take())
        return np.median(counts, axis=0)

    engine_of(lm).allow_overlap(overlaps)
    few, many = await calls_in_a_step(2), await calls_in_a_step(18)
    assert few[1] > 50
    assert max(many - few) < 12  # a call for each context would add 16; timing adds a few
