"""What travels between the caller and a real engine, and how rows get to the caller's device."""

import asyncio

import numpy as np
import pytest
import torch

from genlm.backend import Grammar
from genlm.backend.llm._calls.options import Options
from genlm.backend.llm._schedule.engine import SPARE_PLACES, max_rows
from genlm.backend.llm.vllm import _model
from genlm.backend.llm.vllm._caller import engine as caller

from ..support import WIDTH, assert_rows, tokens
from ..support.backends import on_vllm
from ..support.engines import start
from ..support.internals import audit, engine_of
from ..support.probes import wrapped


@on_vllm
async def test_the_bytes_of_a_step_do_not_grow_with_length(lm, oracle, rng):
    async def bytes_of_a_step(length):
        contexts, sizes = np.array([tokens(rng, length) for _ in range(6)]), []
        await lm.batch_next_token_logprobs(contexts[:, :-1])
        with wrapped(caller, "encode", lambda message: sizes.append(len(message)) or message):
            assert_rows(await lm.batch_next_token_logprobs(contexts), contexts.tolist(), oracle)
        return sum(sizes)

    # Ids and positions take a few more bytes as they rise. The second prefix would take 512.
    assert await bytes_of_a_step(260) - await bytes_of_a_step(132) < 6 * 20


@on_vllm
async def test_a_generation_under_a_grammar_is_one_message_each_way(lm, rng):
    grammar = Grammar.regex("([0-9] and ){6}" + "(never){0}" * 200)
    settings = {"grammar": grammar, "logit_bias": dict.fromkeys(range(1, 400), 0.5)}
    await lm.generate(tokens(rng, 5), 2, **settings)
    sent, replies = [], []
    with (
        wrapped(caller, "encode", lambda message: sent.append(len(message)) or message),
        wrapped(caller, "decode_reply", lambda reply: replies.append(reply) or reply),
    ):
        made = await lm.generate(tokens(rng, 5), 99, **settings)
    assert made.finish_reason == "stop"
    assert len(sent) == len(replies) == 1
    assert sent[0] < 300  # the engine has kept the vocabulary, the grammar and the bias


@pytest.mark.slow
async def test_rows_go_to_a_device_straight_from_their_buffers(
    tiny_model, tiny_oracle, rng, device, monkeypatch
):
    """On a CPU this takes the way that only other devices otherwise take."""
    monkeypatch.setattr(_model, "parse_options", lambda **_: Options(0, torch.device(device)))
    sources, from_numpy = [], torch.from_numpy
    with start(tiny_model) as lm:
        buffers, in_flight = engine_of(lm).shared.rows, max_rows(WIDTH) + SPARE_PLACES

        def note(array):
            sources.append(np.shares_memory(array, buffers))
            return from_numpy(array)

        monkeypatch.setattr(torch, "from_numpy", note)
        contexts = [tokens(rng, 3) for _ in range(20)]
        batch = await lm.batch_next_token_logprobs(contexts)
        singles = await asyncio.gather(*map(lm.next_token_logprobs, contexts))
        assert sources == [True] * 40

        many = [[n % 50, n // 50] for n in range(2 * len(buffers))]  # more than may be held there
        rows = await lm.batch_next_token_logprobs(many)
        assert sum(sources[40:]) == in_flight
        assert_rows(rows[::97].cpu(), many[::97], tiny_oracle)
        assert_rows(batch.cpu(), contexts, tiny_oracle)
        assert_rows(torch.stack(singles).cpu(), contexts, tiny_oracle)
        assert (await lm.batch_next_token_logprobs([])).shape == (0, WIDTH)
        audit(lm)
        assert not engine_of(lm).shared.lent
