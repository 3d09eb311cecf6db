"""Whole continuations, as lockstep draws."""

from collections.abc import Sequence
from typing import Any

from .._seam.jobs import Query
from .._seam.ops import Draw
from .._seam.tokens import TOKEN_BYTES, pack
from .batcher import Batcher


async def sample_continuations(
    batcher: Batcher,
    prompts: Sequence[Query[Any]],
    *,
    max_tokens: int,
    max_context_length: int,
    stop_ids: frozenset[int],
    temperature: float,
    seed: int | None,
) -> list[list[int]]:
    outputs: list[list[int]] = [[] for _ in prompts]
    contexts = {i: prompt.tokens for i, prompt in enumerate(prompts)}  # of the unfinished
    for step in range(max_tokens):
        if not contexts:
            break
        op = Draw(None, temperature, None if seed is None else (seed, step))
        queries = [Query(tokens, prompts[i].adapter, op) for i, tokens in contexts.items()]
        for i, drawn in zip(list(contexts), await batcher.ask(queries), strict=True):
            token = drawn.token_id
            assert token is not None  # there is no mask
            if token not in stop_ids:
                outputs[i].append(token)
                contexts[i] += pack([token])
            if token in stop_ids or len(contexts[i]) > max_context_length * TOKEN_BYTES:
                del contexts[i]
    return outputs
