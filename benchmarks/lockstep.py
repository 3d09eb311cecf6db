"""The baseline for the transformers backend: hand-written loops on transformers alone.

Each returns the float32 logprob rows of its last step.
"""

import torch
from transformers.cache_utils import Cache, DynamicLayer


class _PreallocatedLayer(DynamicLayer):
    """Appends in place. The stock layer copies all of its KV on every step."""

    def __init__(self, size, length, spare):
        super().__init__()
        self.spare = spare  # by shape, shared by the layers: what to reorder into
        self.size, self.length, self.used = size, length, 0

    def update(self, keys, values, *args, **kwargs):
        if not self.used:
            self.lazy_initialization(keys, values)
            self.room = [
                x.new_empty(self.size, x.shape[1], self.length, x.shape[3]) for x in (keys, values)
            ]
        start, self.used = self.used, self.used + keys.shape[2]
        for room, new in zip(self.room, (keys, values), strict=True):
            room[:, :, start : self.used] = new  # a prompt is broadcast to every context
        self.keys, self.values = (room[: len(keys), :, : self.used] for room in self.room)
        return self.keys, self.values

    def reorder_cache(self, parents):
        for i, room in enumerate(self.room):
            key = (room.shape, room.device)
            out = self.spare[key] if key in self.spare else torch.empty_like(room)
            self.room[i] = torch.index_select(room, 0, parents.to(room.device), out=out)
            self.spare[key] = room


def _cache(model, size, length):
    layers = range(model.config.get_text_config().num_hidden_layers)
    spare = {}
    return Cache(layers=[_PreallocatedLayer(size, length, spare) for _ in layers])


def _step(model, ids, cache=None, use_cache=True):
    ids = torch.tensor(ids, device=model.device)
    out = model(input_ids=ids, past_key_values=cache, use_cache=use_cache, logits_to_keep=1)
    return out.logits[:, -1].float().log_softmax(-1).cpu(), out.past_key_values


@torch.no_grad()
def smc(model, prompt: list[int], steps: list[tuple[list[int] | None, list[int]]], size: int):
    """Prefill the prompt once. Each step then resamples by `parents`, and appends `tokens`."""
    rows, cache = _step(model, [prompt], _cache(model, size, len(prompt) + len(steps)))
    rows = rows.expand(size, -1)
    for parents, tokens in steps:
        if parents is not None:
            cache.reorder_cache(torch.tensor(parents, device=model.device))
        rows, cache = _step(model, [[token] for token in tokens], cache)
    return rows


@torch.no_grad()
def single(model, prompt: list[int], tokens: list[int]):
    """Prefill the prompt, then append one token at a time."""
    rows, cache = _step(model, [prompt], _cache(model, 1, len(prompt) + len(tokens)))
    for token in tokens:
        rows, cache = _step(model, [[token]], cache)
    return rows


@torch.no_grad()
def cold(model, batches: list[list[list[int]]]):
    """One pass for each batch of equally long prompts, keeping no KV."""
    for batch in batches:
        rows, _ = _step(model, batch, use_cache=False)
    return rows
