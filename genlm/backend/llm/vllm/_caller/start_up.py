"""Checks a new engine's shortcuts against recomputation, before anyone relies on them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._front.batcher import Batcher
from ..._front.row_cache import RowCache
from ..._seam.engine import Engine, Work
from ..._seam.jobs import ROW, Answer, Query, pack
from ...errors import BackendError, EngineDeadError, EngineStartError
from .launch import Launch

_TAIL = 5


def start_checked_engine(
    model_name: str,
    opts: Mapping[str, Any],
    width: int,
    by_token: bool,
    shared_memory: bool,
    spare: int,
) -> tuple[Engine, str | None]:
    """A checked engine, and the reason if it does not reuse KV by token."""
    with contextlib.ExitStack() as on_failure:
        launch = Launch(model_name, opts)
        on_failure.callback(launch.close)
        from .engine import VllmEngine

        config = launch.llm.vllm_config
        precise = (
            config.model_config.dtype == torch.float32 and not config.model_config.quantization
        )
        trying_tokens = False
        try:
            engine = VllmEngine(launch, width, shared_memory, spare)
            on_failure.callback(engine.close)
            report = engine.reports()[0]
            reason = report.no_token_reuse if by_token else "it was turned off"
            trying_tokens = reason is None
            if trying_tokens and not forks_agree(engine, width, report.block_size, precise):
                reason = "a forked row disagreed with a recomputed one at start-up"
            if reason is not None:
                trying_tokens = False
                engine.use_blocks()
                if not forks_agree(engine, width, report.block_size, full_precision=False):
                    raise EngineStartError("vLLM's prefix cache changes this model's rows")
        except EngineStartError:
            raise
        except BackendError as error:
            if not (trying_tokens and isinstance(error, EngineDeadError)):
                raise EngineStartError(f"rows cannot be captured: {error}") from error
            reason = f"reuse by token failed at start-up: {launch.cause()}"
        else:
            engine.work = Work()
            on_failure.pop_all()
            return engine, reason
    return start_checked_engine(model_name, opts, width, False, shared_memory, spare)[0], reason


def forks_agree(engine: Engine, width: int, block_size: int, full_precision: bool) -> bool:
    """Whether extensions and forks give the rows that recomputation does.

    Raises if rows cannot be captured at all, or those inside a sequence are wrong.
    """
    batcher = Batcher(engine, RowCache(0, width))

    def rows(*contexts: list[int]) -> list[Answer]:
        answers = batcher.ask_sync([Query(pack(ids), None, ROW) for ids in contexts])
        return [np.nan_to_num(row, neginf=0) for row in answers]

    # The last block is only partly filled, and where there is room a whole block precedes it.
    length = block_size + _TAIL if engine.max_context_length > block_size + 2 * _TAIL else _TAIL
    length = max(1, min(length, engine.max_context_length - 2))
    ids = np.random.default_rng(0).choice(min(width, engine.num_embeddings), 2 * length + 3)
    parent, stranger, (a, b, c) = ids[:length].tolist(), ids[length:-3].tolist(), ids[-3:].tolist()
    stranger[:-_TAIL] = parent[:-_TAIL]
    children = [[*parent, a], [*parent, b]]

    rows(parent)
    forked = rows(*children)
    engine.clear_kv()
    inner, _ = rows(children[0], [*children[0], c])
    recomputed = []
    for context in [*children, [*stranger, a]]:
        engine.clear_kv()
        recomputed += rows(context)
    engine.clear_kv()

    # Rounding noise varies with the model, so it is judged by what a wrong tail would do.
    contrast = _distance(recomputed[0], recomputed[2])
    tolerance = 1e-4 + contrast * (0.02 if full_precision else 0.5)
    if _distance(inner, recomputed[0]) > 1e-4 + contrast * 0.75:
        raise EngineStartError("this vLLM gives wrong rows for the positions inside a sequence")
    return all(_distance(*pair) <= tolerance for pair in zip(forked, recomputed, strict=False))


def _distance(a: Answer, b: Answer) -> float:
    return float(np.abs(a - b).mean())
