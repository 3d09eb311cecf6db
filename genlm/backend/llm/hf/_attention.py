"""Attention over a pool of KV, plugged in through transformers' attention and mask interfaces."""

import contextvars
from collections.abc import Callable, Hashable

import torch
from torch._C._nn import scaled_dot_product_attention  # its public name may be patched
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedConfig
from transformers.masking_utils import causal_mask_function

from .._local.network import Packed, Pool, UnsupportedModelError
from ._groups import Masked, Prompts, Window, as_index, make_groups

IMPLEMENTATION = "genlm_packed"
_SCORES_AT_ONCE = 1 << 24
# Arguments that mean nothing here. The mask, not `sliding_window`, says what a layer sees.
_HARMLESS = frozenset(
    {"use_cache", "position_ids", "cache_position", "sliding_window", "logits_to_keep"}
)

# The cache layers that `RecurrentCache` takes.
# Others, such as those of compressed attention, act on lengths that a short probe never reaches.
_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_RECURRENT_LAYERS = {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"}


class PooledAttention:
    """The attention of one step. Layers are told apart by the order in which they attend."""

    def __init__(self, packed: Packed, pool: Pool[torch.Tensor]) -> None:
        self.calls = 0
        self._packed = packed
        self._pool = pool
        self._plans: dict[Hashable, tuple[slice | torch.Tensor, list[Prompts | Masked]]] = {}

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: Window,
        scale: float | None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store a layer's new KV and attend. Inputs and result are [tokens, heads, size]."""
        if not query.shape[0] == key.shape[0] == len(self._packed.tokens):
            raise UnsupportedModelError("attention is not over the tokens alone")
        fused = softcap is None and sinks is None
        repeats = query.shape[1] // key.shape[1]
        kind = (window, repeats, fused, query.device, query.dtype)
        if (plan := self._plans.get(kind)) is None:
            plan = self._plans[kind] = (
                as_index(self._packed.slots, query.device),
                make_groups(self._packed.branches, window, repeats, query, fused),
            )
        slots, groups = plan
        keys, values = self._layer(key, value)
        keys[slots], values[slots] = key, value
        parts = []
        for group in groups:
            rows = slice(group.start, group.stop)
            q = query if len(groups) == 1 else query[rows]
            if isinstance(group, Prompts):
                parts.append(_causal(q, key[rows], value[rows], group.count, scale))
                continue
            k, v = _read(keys, group.keys), _read(values, group.keys)
            if fused:
                parts.append(_masked(q, k, v, group, scale))
            else:
                parts.append(_unfused(q, k, v, group, scale, softcap, sinks))
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    def _layer(self, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        pool, index, size = self._pool, self.calls, self._packed.pool_size
        self.calls += 1
        if index == len(pool):
            pool[index] = [key[:0], value[:0]]
        if pool[index][0].shape[0] < size:
            pool[index] = [_grown(old, size) for old in pool[index]]
        return pool[index]


current_attention: contextvars.ContextVar[PooledAttention] = contextvars.ContextVar(
    "current_attention"
)


def _grown(old: torch.Tensor, size: int) -> torch.Tensor:
    new = old.new_empty(size, *old.shape[1:])
    new[: len(old)] = old
    return new


def _read(pool: torch.Tensor, slots: slice | torch.Tensor) -> torch.Tensor:
    """Gather slots of the pool as [key heads, keys, size]."""
    return (pool[slots] if isinstance(slots, slice) else pool.index_select(0, slots)).transpose(
        0, 1
    )


def _causal(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, count: int, scale: float | None
) -> torch.Tensor:
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1:  # not every device has a fused kernel for `enable_gqa`
        k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
    q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    return out.transpose(1, 2).flatten(0, 1)


def _masked(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, group: Masked, scale: float | None
) -> torch.Tensor:
    tokens, heads, size = q.shape
    key_heads = k.shape[0]
    if tokens == 1 and group.fold * key_heads == heads:  # as below, with nothing to rearrange
        q = q.reshape(1, key_heads, -1, size)
        out = scaled_dot_product_attention(q, k[None], v[None], group.mask, scale=scale)
        return out.reshape(1, heads, -1)
    q = q.reshape(tokens, key_heads, -1, size)
    if group.fold * key_heads == heads:  # each key is read once for all its query heads
        q = q.transpose(0, 1).reshape(1, key_heads, -1, size)
        out = scaled_dot_product_attention(q, k[None], v[None], group.mask, scale=scale)
        return out.reshape(key_heads, tokens, -1).transpose(0, 1).reshape(tokens, heads, -1)
    q = q.permute(2, 1, 0, 3)  # the query heads of a key head become the batch
    k, v = k.expand(len(q), -1, -1, -1), v.expand(len(q), -1, -1, -1)
    out = scaled_dot_product_attention(q, k, v, group.mask, scale=scale)
    return out.permute(2, 1, 0, 3).reshape(tokens, heads, -1)


def _unfused(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    group: Masked,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attention with capped scores or sinks, which the fused kernels lack."""
    _, heads, size = q.shape
    key_heads, keys, _ = k.shape
    step = max(1, _SCORES_AT_ONCE // (heads * keys))
    parts = []
    for start in range(0, len(q), step):
        some = q[start : start + step].unflatten(1, (key_heads, -1))
        scores = torch.einsum("thrd,hkd->thrk", some, k) * (size**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        if group.mask is not None:
            scores += group.mask[:: group.fold][start : start + step, None, None]
        if sinks is not None:
            column = sinks.reshape(key_heads, -1, 1).expand(len(some), -1, -1, -1)
            scores = torch.cat([scores, column], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., :keys].to(v.dtype)
        parts.append(torch.einsum("thrk,hkd->thrd", weights, v).flatten(1, 2))
    return torch.cat(parts)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, _OpaqueMask):
        raise UnsupportedModelError("it makes its own attention mask")
    for name, given in others.items():
        if given is not None and name not in _HARMLESS and not _is_off(name, given):
            raise UnsupportedModelError(f"its attention takes {name!r}")
    batch = len(query)  # they are [batch, heads, tokens, size]
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    attention = current_attention.get()
    out = attention.attend(query, key, value, attention_mask.window, scaling, softcap, s_aux)
    return out.unflatten(0, (batch, -1)), None


def _is_off(name: str, value: object) -> bool:
    if name in ("is_causal", "return_dict"):
        return value is True
    return isinstance(value, int | float) and not value


class RecurrentCache(DynamicCache):
    """A transformers cache that keeps recurrent layers' state, and leaves KV to the pool."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config=config)
        kinds = {type(layer).__name__ for layer in self.layers}
        if not kinds & _RECURRENT_LAYERS or kinds - _RECURRENT_LAYERS - _ATTENTION_LAYERS:
            raise UnsupportedModelError("its cache is not one of recurrent and attention layers")

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values


class _OpaqueMask:
    """Stands in for a mask, so that a model which would compute with one fails the self-check."""

    def __init__(self, window: Window) -> None:
        self.window = window


def _mask(
    mask_function: Callable[..., torch.Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: object,
) -> _OpaqueMask:
    if mask_function is causal_mask_function:
        return _OpaqueMask(Window())
    if local_size is None or use_vmap:
        raise UnsupportedModelError("its mask is neither causal nor a window")
    return _OpaqueMask(Window(local_size, mask_function))


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
