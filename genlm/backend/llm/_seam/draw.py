"""Masked, tempered draws from rows.

A draw is an exponential race (Gumbel-max) in two rounds: among about sqrt(V) groups of tokens, then
inside the winning group. That is exact and needs 2 sqrt(V) random numbers rather than V. Inverting
the CDF would need one, but the rounding noise between batch shapes would then often move a seeded
draw to the neighbouring token; a race changes only on a near tie.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from .transfer import select_rows, upload

_TINY = 1e-30  # keeps divisions finite in float32
_WEIGHTS_AT_ONCE = 1 << 25
# For each byte of a packed mask, what its 8 tokens' logprobs gain: 0 or -inf.
_BIAS_OF_BYTE = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1), 0, -np.inf
).astype(np.float32)


class Settings(Protocol):
    """What a draw needs of its op."""

    mask: bytes | None
    temperature: float
    seed: tuple[int, int] | None


def draw(logprobs: torch.Tensor, rows: Sequence[int], ops: Sequence[Settings]) -> torch.Tensor:
    """[draws, 3]: each one's token id or -1, its logprob, and the allowed tokens' log mass."""
    size = max(1, _WEIGHTS_AT_ONCE // logprobs.shape[1])
    order: list[int] = []
    results = []
    for greedy in (False, True):
        chosen = [i for i, op in enumerate(ops) if (op.temperature == 0) == greedy]
        order += chosen
        for start in range(0, len(chosen), size):
            chunk = chosen[start : start + size]
            selected = select_rows(logprobs, [rows[i] for i in chunk])
            results.append(_draw_chunk(selected, [ops[i] for i in chunk], greedy))
    return select_rows(torch.cat(results), np.argsort(order).tolist())


def _mask_bias(masks: list[bytes | None], width: int, device: torch.device) -> torch.Tensor:
    """[masks, width], or [1, width] if all are equal. They are unpacked on the device."""
    if masks.count(masks[0]) == len(masks):
        masks = masks[:1]
    everything = b"\xff" * -(-width // 8)
    packed = np.frombuffer(bytearray().join(mask or everything for mask in masks), np.uint8)
    bias = upload(_BIAS_OF_BYTE, device).index_select(0, upload(packed, device).int())
    return bias.view(len(masks), -1)[:, :width]


def _draw_chunk(logprobs: torch.Tensor, ops: Sequence[Settings], greedy: bool) -> torch.Tensor:
    device, width = logprobs.device, logprobs.shape[1]
    side = math.isqrt(width - 1) + 1
    masked = logprobs.new_empty(len(ops), side * side)
    masked[:, width:] = -torch.inf
    torch.add(logprobs, _mask_bias([op.mask for op in ops], width, device), out=masked[:, :width])
    best = masked.amax(1)

    if greedy:  # each figure is its limit as the temperature falls to 0
        token = masked.argmax(1)
        logprob = torch.zeros_like(best)
        log_mass = logprob.masked_fill(best < logprobs.amax(1), -torch.inf)
    else:
        temperatures = np.array([op.temperature for op in ops])
        tempered = bool((temperatures != 1).any())
        temperature = upload(temperatures.clip(_TINY, 1 / _TINY).astype(np.float32), device)
        weights = masked.sub_(best[:, None])
        if tempered:
            weights.div_(temperature[:, None])
        token, log_total = _race(weights.exp_().view(-1, side, side), ops)
        token.clamp_(max=width - 1)  # a dead row is all NaN, and may point into the padding
        logprob = (logprobs.gather(1, token[:, None])[:, 0] - best) / temperature - log_total
        if all(op.mask is None for op in ops):
            log_mass = torch.zeros_like(best)
        elif tempered:
            log_mass = log_total - _log_total(logprobs, best, temperature)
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
    """log of the sum of exp((row - origin) / temperature)."""
    top = rows.amax(1)
    total = (rows - top[:, None]).div_(temperature[:, None]).exp_().sum(1)
    return (top - origin) / temperature + total.log()


def _race(weights: torch.Tensor, ops: Sequence[Settings]) -> tuple[torch.Tensor, torch.Tensor]:
    """[n, side, side] weights -> each row's winning flat index, and the log of its total."""
    count, side, _ = weights.shape
    noise = np.empty((count, 2, side), dtype=np.float32)
    unseeded = np.random.default_rng()  # new each time, so that forked processes share none
    for i, op in enumerate(ops):
        generator = unseeded if op.seed is None else _seeded(*op.seed)
        noise[i] = generator.standard_exponential((2, side))
    times = upload(noise.clip(min=_TINY), weights.device)
    masses = weights.sum(2)
    group = (masses / times[:, 0]).argmax(1)
    members = weights[torch.arange(count, device=weights.device), group]
    return group * side + (members / times[:, 1]).argmax(1), masses.sum(1).log()


def _seeded(seed: int, step: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(step,)))
