"""Masked, tempered draws from rows.

A draw is an exponential race (Gumbel-max) in two rounds: among about sqrt(V) groups of tokens, then
inside the winning group. That is exact and needs 2 sqrt(V) random numbers rather than V. Inverting
the CDF would need one, but the rounding noise between batch shapes would then often move a seeded
draw to the neighbouring token; a race changes only on a near tie.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .jobs import Draw

_TINY = 1e-30  # keeps divisions finite in float32
_DRAWS_PER_CHUNK = 64
_unseeded = np.random.default_rng()


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    # MPS would read the source after it is freed; the others stage it before returning.
    return torch.from_numpy(array).to(device, non_blocking=device.type != "mps")


@functools.lru_cache(maxsize=32)
def _mask_bias(mask: bytes, width: int, device: torch.device) -> torch.Tensor:
    allowed = np.unpackbits(np.frombuffer(mask, dtype=np.uint8), count=width)
    return upload(np.array([-np.inf, 0], dtype=np.float32).take(allowed), device)


def draw(logprobs: torch.Tensor, draws: Sequence[tuple[int, Draw]]) -> list[torch.Tensor]:
    """For each (row, op): [token id or -1, its logprob, the allowed tokens' log mass]."""
    results: dict[int, torch.Tensor] = {}
    for greedy in (False, True):
        chosen = [i for i, (_, op) in enumerate(draws) if (op.temperature == 0) == greedy]
        for start in range(0, len(chosen), _DRAWS_PER_CHUNK):
            chunk = chosen[start : start + _DRAWS_PER_CHUNK]
            drawn = _draw_chunk(logprobs, [draws[i] for i in chunk], greedy)
            results.update(zip(chunk, drawn, strict=True))
    return [results[i] for i in range(len(draws))]


def _draw_chunk(
    logprobs: torch.Tensor, draws: Sequence[tuple[int, Draw]], greedy: bool
) -> torch.Tensor:
    device, width = logprobs.device, logprobs.shape[1]
    side = math.isqrt(width - 1) + 1
    ops = [op for _, op in draws]
    masked = logprobs.new_empty(len(ops), side * side)
    masked[:, width:] = -torch.inf
    for i, (row, op) in enumerate(draws):
        if op.mask is None:
            masked[i, :width] = logprobs[row]
        else:
            torch.add(logprobs[row], _mask_bias(op.mask, width, device), out=masked[i, :width])
    rows = upload(np.array([row for row, _ in draws]), device)
    best = masked.amax(1)

    if greedy:  # each figure is its limit as the temperature falls to 0
        token = masked.argmax(1)
        logprob = torch.zeros_like(best)
        log_mass = logprob.masked_fill(best < logprobs[rows].amax(1), -torch.inf)
    else:
        temperatures = np.array([op.temperature for op in ops])
        tempered = bool((temperatures != 1).any())
        temperature = upload(temperatures.clip(_TINY, 1 / _TINY).astype(np.float32), device)
        weights = masked.sub_(best[:, None])
        if tempered:
            weights.div_(temperature[:, None])
        token, log_total = _race(weights.exp_().view(-1, side, side), ops)
        token.clamp_(max=width - 1)  # a dead row is all NaN, and may point into the padding
        logprob = (logprobs[rows, token] - best) / temperature - log_total
        if all(op.mask is None for op in ops):
            log_mass = torch.zeros_like(best)
        elif tempered:
            log_mass = log_total - _log_total(logprobs[rows], best, temperature)
        else:
            log_mass = log_total + best

    dead = best == -torch.inf
    return torch.stack(
        [
            token.float().masked_fill(dead, -1),
            logprob.masked_fill(dead, -torch.inf),
            log_mass.masked_fill(dead, -torch.inf).clamp(max=0),
        ],
        dim=1,
    )


def _log_total(rows: torch.Tensor, origin: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    """log of the sum of exp((row - origin) / temperature). Overwrites `rows`."""
    top = rows.amax(1)
    total = rows.sub_(top[:, None]).div_(temperature[:, None]).exp_().sum(1)
    return (top - origin) / temperature + total.log()


def _race(weights: torch.Tensor, ops: Sequence[Draw]) -> tuple[torch.Tensor, torch.Tensor]:
    """[n, side, side] weights -> each row's winning flat index, and the log of its total."""
    count, side, _ = weights.shape
    noise = np.empty((count, 2, side), dtype=np.float32)
    for i, op in enumerate(ops):
        generator = _unseeded if op.seed is None else _seeded(*op.seed)
        noise[i] = generator.standard_exponential((2, side))
    times = upload(noise.clip(min=_TINY), weights.device)
    masses = weights.sum(2)
    group = (masses / times[:, 0]).argmax(1)
    members = weights[torch.arange(count, device=weights.device), group]
    return group * side + (members / times[:, 1]).argmax(1), masses.sum(1).log()


def _seeded(seed: int, step: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(step,)))
