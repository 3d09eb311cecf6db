"""Checks a new engine's shortcuts against recomputation, before anyone relies on them."""

import numpy as np

from ..._front.batcher import Batcher
from ..._front.row_cache import RowCache
from ..._seam.engine import Engine
from ..._seam.jobs import ROW, Answer, Query, pack
from ...errors import EngineStartError

_TAIL = 5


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
