"""Biased, tempered, masked and truncated draws from rows.

A draw is an exponential race (Gumbel-max) in two rounds: among about sqrt(V) groups of tokens, then
inside the winning group. That is exact and needs 2 sqrt(V) random numbers rather than V. Inverting
the CDF would need one, but the rounding noise between batch shapes would then often move a seeded
draw to the neighbouring token; a race changes only on a near tie.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from .transfer import select_rows, upload

if TYPE_CHECKING:
    from .ops import Drawing

    Chooser = Callable[[torch.Tensor, Sequence[Drawing[object]]], torch.Tensor]

_TINY = 1e-30  # keeps divisions finite in float32
_LOG_NEGLIGIBLE = -80  # of a weight, where the likeliest token has 1
# A draw needs up to five temporaries of this size. An accelerator gains more from fewer kernels.
_WEIGHTS_AT_ONCE, _CPU_WEIGHTS_AT_ONCE = 1 << 25, 1 << 22
# For each byte of a packed mask, what its 8 tokens' logprobs gain: 0 or -inf.
_BIAS_OF_BYTE = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), 0, -np.inf
).astype(np.float32)


def draw(
    logprobs: torch.Tensor, rows: Sequence[int], ops: Sequence[Drawing[object]]
) -> torch.Tensor:
    """Draw a token for each op, from the row that `rows` gives it.

    Returns four values per draw: the token id (-1 if none is allowed), its logprob under the
    distribution drawn from, the log of the allowed tokens' mass, and its logprob under the model.
    """
    at_once = _CPU_WEIGHTS_AT_ONCE if logprobs.is_cpu else _WEIGHTS_AT_ONCE
    size = max(1, at_once // logprobs.shape[1])
    order: list[int] = []
    results = []
    kinds = [(op.temperature == 0, op.bias is not None) for op in ops]
    for kind in sorted(set(kinds)):
        choose: Chooser = _choose_best if kind[0] else _choose_at_random
        if kind[1]:
            choose = functools.partial(_choose_with_bias, choose)
        chosen = [i for i, each in enumerate(kinds) if each == kind]
        order += chosen
        for start in range(0, len(chosen), size):
            chunk = chosen[start : start + size]
            selected = select_rows(logprobs, [rows[i] for i in chunk])
            results.append(choose(selected, [ops[i] for i in chunk]))
    if len(results) == 1:
        return results[0]
    return select_rows(torch.cat(results), np.argsort(order).tolist())


def _choose_with_bias(
    choose: Chooser, logprobs: torch.Tensor, ops: Sequence[Drawing[object]]
) -> torch.Tensor:
    """Draw from biased rows. The last figure stays the model's own logprob."""
    device, width = logprobs.device, logprobs.shape[1]
    places = {bias: i for i, bias in enumerate({op.bias or b"" for op in ops})}
    pairs = [np.frombuffer(bias, np.int32).reshape(2, -1) for bias in places]
    cells = np.concatenate([ids.astype(np.int64) + i * width for i, (ids, _) in enumerate(pairs)])
    values = np.concatenate([values for _, values in pairs]).view(np.float32)
    biases = logprobs.new_zeros(len(places), width)
    biases.view(-1).scatter_(0, upload(cells, device), upload(values, device))
    if len(places) > 1:
        rows = np.array([places[op.bias or b""] for op in ops])
        biases = biases.index_select(0, upload(rows, device))
    biased = logprobs + biases  # not normalised: a huge bias would round the other tokens away
    table = choose(biased, ops)
    token = table[:, :1].long().clamp_(min=0)
    best = biased.gather(1, token).masked_fill_(table[:, :1] < 0, -torch.inf)
    return _table(best[:, 0], token[:, 0], *table[:, 1:3].T, logprobs.gather(1, token)[:, 0])


def mask_bias(masks: list[bytes | None], width: int, device: torch.device) -> torch.Tensor:
    """Unpack masks into 0 for allowed tokens and -inf for others. Equal masks give one row."""
    if masks.count(masks[0]) == len(masks):
        masks = masks[:1]
    everything = b"\xff" * -(-width // 8)
    packed = np.frombuffer(bytearray().join(mask or everything for mask in masks), np.uint8)
    bias = upload(_BIAS_OF_BYTE, device).index_select(0, upload(packed, device).int())
    return bias.view(len(masks), -1)[:, :width]


def _choose_best(logprobs: torch.Tensor, ops: Sequence[Drawing[object]]) -> torch.Tensor:
    """Greedy draws. Each figure is its limit as the temperature falls to 0."""
    if all(op.mask is None for op in ops):
        token = _argmax(logprobs)[:, None]
        zeros = logprobs.new_zeros(len(ops), 2)
        return torch.cat([token.float(), zeros, logprobs.gather(1, token)], dim=1)
    allowed = logprobs + mask_bias([op.mask for op in ops], logprobs.shape[1], logprobs.device)
    token = _argmax(allowed)
    best = allowed.gather(1, token[:, None])[:, 0]
    zeros = torch.zeros_like(best)
    log_mass = zeros.masked_fill(best < logprobs.amax(1), -torch.inf)
    return _table(best, token, zeros, log_mass, best)


def _choose_at_random(logprobs: torch.Tensor, ops: Sequence[Drawing[object]]) -> torch.Tensor:
    device, width = logprobs.device, logprobs.shape[1]
    side = math.isqrt(width - 1) + 1
    is_masked = any(op.mask is not None for op in ops)
    padded = logprobs.new_empty(len(ops), side * side)
    allowed = logprobs
    if is_masked:
        bias = mask_bias([op.mask for op in ops], width, device)
        allowed = torch.add(logprobs, bias, out=padded[:, :width])

    best = allowed.amax(1)
    temperatures = np.array([op.temperature for op in ops]).clip(_TINY, 1 / _TINY)
    tempered = bool((temperatures != 1).any())
    temperature = upload(temperatures.astype(np.float32), device)
    divisor = temperature[:, None] if tempered else None
    origin = best[:, None]
    least = _least_kept(allowed, origin, divisor, ops)  # before `allowed` is overwritten
    weights = _weigh(torch.sub(allowed, origin, out=padded[:, :width]), divisor)
    padded[:, width:] = 0
    log_allowed = None
    if least is not None:
        log_allowed = weights.sum(1).log() if is_masked else None
        # On a CPU, a product with floats is several times as fast as `masked_fill_`.
        weights.mul_(torch.ge(logprobs, least, out=torch.empty_like(logprobs)))
    masses = padded.view(-1, side, side).sum(2)
    log_kept = masses.sum(1).log()
    log_allowed = log_kept if log_allowed is None else log_allowed
    token = _race(padded.view(-1, side, side), masses, ops)
    token.clamp_(max=width - 1)  # a dead row may point into the padding
    own = logprobs.gather(1, token[:, None])[:, 0]
    if not is_masked:
        log_mass = torch.zeros_like(best)
    elif tempered or ops[0].bias is not None:
        log_mass = log_allowed - _log_total(logprobs, best, temperature)
    else:
        log_mass = log_allowed + best
    return _table(best, token, (own - best) / temperature - log_kept, log_mass.clamp(max=0), own)


def _table(best: torch.Tensor, token: torch.Tensor, *logs: torch.Tensor) -> torch.Tensor:
    """Stack the results of `draw`. If the `best` allowed logprob is -inf, none is drawn."""
    dead = (best == -torch.inf)[:, None]
    figures = torch.stack(logs, dim=1).masked_fill(dead, -torch.inf)
    return torch.cat([token[:, None].float().masked_fill(dead, -1), figures], dim=1)


def _weigh(gaps: torch.Tensor, temperature: torch.Tensor | None) -> torch.Tensor:
    """Turn each token's gap to the best logprob into its weight at a temperature, in place.

    Weights too small to be normal floats, which slow a CPU many times, become 0.
    """
    if temperature is not None:
        gaps.div_(temperature)
    weights = gaps.clamp_(min=_LOG_NEGLIGIBLE - 1).exp_()
    return torch.threshold_(weights, math.exp(_LOG_NEGLIGIBLE), 0)


def _suits_numpy(rows: torch.Tensor) -> bool:
    """Whether the values are plain memory of the host. Reading any others waits for a device."""
    return rows.is_cpu and type(rows) is torch.Tensor


def _argmax(rows: torch.Tensor) -> torch.Tensor:
    if _suits_numpy(rows):  # NumPy's is vectorised, and torch's is not
        return torch.from_numpy(rows.numpy().argmax(1))
    return rows.argmax(1)


def _sorted(rows: torch.Tensor) -> torch.Tensor:
    if _suits_numpy(rows):
        return torch.from_numpy(np.sort(rows.numpy(), axis=1))
    return rows.sort(1).values


def _least_kept(
    allowed: torch.Tensor,
    best: torch.Tensor,
    temperature: torch.Tensor | None,
    ops: Sequence[Drawing[object]],
) -> torch.Tensor | None:
    """[rows, 1]: the lowest logprob that `top_k`, `top_p` and `min_p` keep, or None without them.

    The edge is a logprob because at a high temperature different tokens' weights round to one.
    """
    device, width = allowed.device, allowed.shape[1]
    has_top_k, has_top_p = any(op.top_k for op in ops), any(op.top_p < 1 for op in ops)
    edges = []
    if any(op.min_p for op in ops):
        logs = [[math.log(op.min_p) if op.min_p else -math.inf] for op in ops]
        gap = upload(np.array(logs, dtype=np.float32), device)
        edges.append(best + (gap if temperature is None else gap * temperature))
    if has_top_k or has_top_p:
        rising = _sorted(allowed)
    if has_top_k:
        kth = rising.gather(1, upload(np.array([[-op.top_k % width] for op in ops]), device))
        edges.append(kth)
    if has_top_p:
        weights = _weigh(rising - best, temperature)
        below = (weights.masked_fill_(rising < kth, 0) if has_top_k else weights).cumsum_(1)
        rest = upload(np.array([[1 - op.top_p] for op in ops], dtype=np.float32), device)
        edge = torch.searchsorted(below, below[:, -1:] * rest, right=True).clamp_(max=width - 1)
        edges.append(rising.gather(1, edge))
    return functools.reduce(torch.maximum, edges) if edges else None


def _log_total(rows: torch.Tensor, origin: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    """log of the sum of exp((row - origin) / temperature)."""
    top = rows.amax(1)
    total = (rows - top[:, None]).div_(temperature[:, None]).exp_().sum(1)
    return (top - origin) / temperature + total.log()


def _race(
    weights: torch.Tensor, masses: torch.Tensor, ops: Sequence[Drawing[object]]
) -> torch.Tensor:
    """Each row's winning flat index, from [n, side, side] weights and their [n, side] sums."""
    count, side, _ = weights.shape
    noise = np.empty((count, 2, side), dtype=np.float32)
    if unseeded := [i for i, op in enumerate(ops) if op.seed is None]:
        # A new generator each time, so that forked processes share none.
        noise[unseeded] = np.random.default_rng().standard_exponential((len(unseeded), 2, side))
    for i, op in enumerate(ops):
        if op.seed is not None:
            noise[i] = _seeded(*op.seed).standard_exponential((2, side))
    times = upload(noise.clip(min=_TINY), weights.device)
    group = (masses / times[:, 0]).argmax(1)
    members = weights[torch.arange(count, device=weights.device), group]
    return group * side + (members / times[:, 1]).argmax(1)


def _seeded(seed: int, step: int, item: int) -> np.random.Generator:
    key = (step, item) if item else (step,)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
