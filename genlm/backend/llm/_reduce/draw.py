"""Biased, tempered, masked and truncated draws from rows.

A draw is an exponential race (Gumbel-max) in two rounds: among about sqrt(V) groups of tokens, then
inside the winning group. That is exact and needs 2 sqrt(V) random numbers rather than V. Inverting
the CDF would need one, but the rounding noise between batch shapes would then often move a seeded
draw to the neighbouring token; a race changes only on a near tie.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from .._batch import Step
from .transfer import is_on_host, select_rows, upload


class Settings(Protocol):
    """How a row is reshaped before a draw, apart from its mask. `ops.Drawing` has these."""

    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...
    @property
    def bias(self) -> bytes | None: ...


Draws = Step[Settings]
Chooser = Callable[[torch.Tensor, Draws], torch.Tensor]  # from a row for each draw

_TINY = 1e-30  # keeps divisions finite in float32
WIDEST_GAP = 80  # in nats, once tempered: a token this far below another is never drawn
# A draw needs up to five temporaries of this size. An accelerator gains more from fewer kernels.
_WEIGHTS_AT_ONCE, _CPU_WEIGHTS_AT_ONCE = 1 << 25, 1 << 22
# For each byte of a packed mask, what its 8 tokens' logprobs gain: 0 or -inf.
_BIAS_OF_BYTE = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), 0, -np.inf
).astype(np.float32)


def draw(logprobs: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Draw a token for each query, from its row.

    Returns four values per draw: the token id (-1 if none is allowed), its logprob under the
    distribution drawn from, the log of the allowed tokens' mass, and its logprob under the model.
    """
    at_once = _CPU_WEIGHTS_AT_ONCE if logprobs.is_cpu else _WEIGHTS_AT_ONCE
    size = max(1, at_once // logprobs.shape[1])
    order: list[int] = []
    results = []
    kinds = [(op.temperature == 0, bool(op.bias)) for op in draws.ops]
    for kind in sorted(set(kinds)):
        choose: Chooser = _choose_best if kind[0] else _choose_at_random
        if kind[1]:
            choose = functools.partial(_choose_with_bias, choose)
        chosen = [i for i, each in enumerate(kinds) if each == kind]
        order += chosen
        for start in range(0, len(chosen), size):
            some = draws.take(chosen[start : start + size])
            results.append(choose(select_rows(logprobs, some.rows), some))
    if len(results) == 1:
        return results[0]
    return select_rows(torch.cat(results), np.argsort(order).tolist())


def _choose_with_bias(choose: Chooser, logprobs: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Draw from rows with `logit_bias` added. The last value stays the model's own logprob."""
    device, width = logprobs.device, logprobs.shape[1]
    places = {bias: i for i, bias in enumerate({op.bias or b"" for op in draws.ops})}
    pairs = [np.frombuffer(bias, np.int32).reshape(2, -1) for bias in places]
    cells = np.concatenate([ids.astype(np.int64) + i * width for i, (ids, _) in enumerate(pairs)])
    values = np.concatenate([values for _, values in pairs]).view(np.float32)
    biases = logprobs.new_zeros(len(places), width)
    biases.view(-1).scatter_(0, upload(cells, device), upload(values, device))
    if len(places) > 1:
        rows = np.array([places[op.bias or b""] for op in draws.ops])
        biases = biases.index_select(0, upload(rows, device))
    biased = logprobs + biases  # not normalised: a huge bias would round the other tokens away
    table = choose(biased, draws)
    token = table[:, :1].long().clamp_(min=0)
    best = biased.gather(1, token).masked_fill_(table[:, :1] < 0, -torch.inf)
    return _table(best, token, table[:, 1:3], logprobs.gather(1, token))


def mask_bias(masks: Sequence[bytes | None], width: int, device: torch.device) -> torch.Tensor:
    """Unpack masks into 0 for allowed tokens and -inf for others. Equal masks give one row."""
    if masks.count(masks[0]) == len(masks):
        masks = masks[:1]
    everything = b"\xff" * -(-width // 8)
    packed = np.frombuffer(bytearray().join([mask or everything for mask in masks]), np.uint8)
    bias = upload(_BIAS_OF_BYTE, device).index_select(0, upload(packed, device).int())
    return bias.view(len(masks), -1)[:, :width]


def _choose_best(logprobs: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Draw greedily. Each of `draw`'s values is its limit as the temperature falls to 0."""
    if not any(draws.masks):
        token = _argmax(logprobs)
        zeros = logprobs.new_zeros(len(logprobs), 2)
        return torch.cat([token.float(), zeros, logprobs.gather(1, token)], dim=1)
    allowed = logprobs + mask_bias(draws.masks, logprobs.shape[1], logprobs.device)
    token = _argmax(allowed)
    best = allowed.gather(1, token)
    zeros = torch.zeros_like(best)
    log_mass = zeros.masked_fill(best < logprobs.amax(1, keepdim=True), -torch.inf)
    return _table(best, token, zeros, log_mass, best)


def _choose_at_random(logprobs: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Draw at a temperature above 0. Values for each draw are kept as [draws, 1] columns."""
    device, (count, width) = logprobs.device, logprobs.shape
    side = math.isqrt(width - 1) + 1
    is_masked = any(draws.masks)
    padded = logprobs.new_empty(count, side * side)
    inner, allowed = padded[:, :width], logprobs
    if is_masked:
        allowed = torch.add(logprobs, mask_bias(draws.masks, width, device), out=inner)

    best = allowed.amax(1, keepdim=True)
    temperature = None  # which stands for 1
    if (temperatures := [op.temperature for op in draws.ops]).count(1) < count:
        column = np.array(temperatures).clip(_TINY, 1 / _TINY).astype(np.float32)[:, None]
        temperature = upload(column, device)
    least = _least_kept(allowed, best, temperature, draws.ops)  # before `allowed` is overwritten
    weights = _weigh(torch.sub(allowed, best, out=inner), temperature)
    padded[:, width:] = 0
    log_allowed = None
    if least is not None:
        log_allowed = weights.sum(1, keepdim=True).log_() if is_masked else None
        # On a CPU, a product with floats is several times as fast as `masked_fill_`.
        weights.mul_(torch.ge(logprobs, least, out=torch.empty_like(logprobs)))
    groups = padded.view(count, side, side)
    masses = groups.sum(2)
    log_kept = masses.sum(1, keepdim=True).log_()
    log_allowed = log_kept if log_allowed is None else log_allowed
    token = _race(groups, masses, draws.seeds)
    token.clamp_(max=width - 1)  # a dead row may point into the padding
    own = logprobs.gather(1, token)
    if not is_masked:
        log_mass = torch.zeros_like(best)
    elif temperature is not None or draws.ops[0].bias:
        log_mass = (log_allowed - _log_total(logprobs, best, temperature)).clamp_(max=0)
    else:
        log_mass = (log_allowed + best).clamp_(max=0)
    return _table(best, token, _tempered(own - best, temperature).sub_(log_kept), log_mass, own)


def _table(best: torch.Tensor, token: torch.Tensor, *logs: torch.Tensor) -> torch.Tensor:
    """Join the columns of `draw`. If the `best` allowed logprob is -inf, no token is drawn."""
    table = torch.cat([token.float(), *logs], dim=1).masked_fill_(best == -torch.inf, -torch.inf)
    table[:, 0].clamp_(min=-1)
    return table


def _tempered(gaps: torch.Tensor, temperature: torch.Tensor | None) -> torch.Tensor:
    """Divide by the temperature, in place. None stands for 1."""
    return gaps if temperature is None else gaps.div_(temperature)


def _weigh(gaps: torch.Tensor, temperature: torch.Tensor | None) -> torch.Tensor:
    """Turn each token's gap to the best logprob into its weight at a temperature, in place.

    Weights too small to be normal floats, which slow a CPU many times, become 0.
    """
    weights = _tempered(gaps, temperature).clamp_(min=-WIDEST_GAP - 1).exp_()
    return torch.threshold_(weights, math.exp(-WIDEST_GAP), 0)


def _argmax(rows: torch.Tensor) -> torch.Tensor:
    if is_on_host(rows):  # NumPy's is vectorised, and torch's is not
        return torch.from_numpy(rows.numpy().argmax(1, keepdims=True))
    return rows.argmax(1, keepdim=True)


def _sorted(rows: torch.Tensor) -> torch.Tensor:
    if is_on_host(rows):
        return torch.from_numpy(np.sort(rows.numpy(), axis=1))
    return rows.sort(1).values


def _least_kept(
    allowed: torch.Tensor,
    best: torch.Tensor,
    temperature: torch.Tensor | None,
    ops: Sequence[Settings],
) -> torch.Tensor | None:
    """[rows, 1]: the lowest logprob that `top_k`, `top_p` and `min_p` keep, or None without them.

    The edge is a logprob because at a high temperature different tokens' weights round to one.
    """
    device, width = allowed.device, allowed.shape[1]
    cuts = {(op.top_k > 0, op.top_p < 1, op.min_p > 0) for op in ops}
    has_top_k, has_top_p, has_min_p = map(any, zip(*cuts, strict=True))
    edges = []
    if has_min_p:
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


def _log_total(
    rows: torch.Tensor, origin: torch.Tensor, temperature: torch.Tensor | None
) -> torch.Tensor:
    """log of the sum of exp((row - origin) / temperature)."""
    top = rows.amax(1, keepdim=True)
    total = _tempered(rows - top, temperature).exp_().sum(1, keepdim=True)
    return _tempered(top - origin, temperature) + total.log_()


def _race(weights: torch.Tensor, masses: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
    """Each row's winning flat index, from [n, side, side] weights and their [n, side] sums."""
    side = weights.shape[1]
    # log(1 - u) is minus an exponential time. Short times, by which rare tokens win, stay precise.
    # It is never above -u, but a device with a rough `log1p` might round it to 0.
    minus_u = upload(-_uniform(seeds, 2 * side), weights.device)
    first, second = torch.minimum(minus_u.log1p(), minus_u).chunk(2, dim=1)
    group = (masses / first).argmin(1, keepdim=True)
    members = weights.gather(1, group[:, :, None].expand(-1, 1, side))[:, 0]
    return (members / second).argmin(1, keepdim=True).add_(group, alpha=side)


def _uniform(seeds: Sequence[int], count: int) -> NDArray[np.float32]:
    """[seeds, count] random numbers strictly between 0 and 1: SplitMix64, from each seed's hash."""
    counters = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = _hashed(_hashed(np.array(seeds, np.uint64))[:, None] + counters)
    bits >>= np.uint64(1)
    bits |= np.uint64(1)
    return bits.view(np.int64).astype(np.float32) * np.float32(2**-63 - 2**-86)


def _hashed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash in place."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values
