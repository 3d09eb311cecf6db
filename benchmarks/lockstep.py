"""The baseline for the transformers backend: hand-written loops on transformers alone.

Each returns the float32 logprob rows of its last step.
"""

import torch


def _step(model, ids, cache=None, use_cache=True):
    ids = torch.tensor(ids, device=model.device)
    out = model(input_ids=ids, past_key_values=cache, use_cache=use_cache, logits_to_keep=1)
    return out.logits[:, -1].float().log_softmax(-1).cpu(), out.past_key_values


@torch.no_grad()
def smc(model, prompt: list[int], steps: list[tuple[list[int] | None, list[int]]], size: int):
    """Prefill the prompt once. Each step then resamples by `parents`, and appends `tokens`."""
    rows, cache = _step(model, [prompt])
    rows = rows.expand(size, -1)
    cache.batch_repeat_interleave(size)
    for parents, tokens in steps:
        if parents is not None:
            cache.reorder_cache(torch.tensor(parents, device=model.device))
        rows, cache = _step(model, [[token] for token in tokens], cache)
    return rows


@torch.no_grad()
def single(model, prompt: list[int], tokens: list[int]):
    """Prefill the prompt, then append one token at a time."""
    rows, cache = _step(model, [prompt])
    for token in tokens:
        rows, cache = _step(model, [[token]], cache)
    return rows


@torch.no_grad()
def cold(model, batches: list[list[list[int]]]):
    """One pass for each batch of equally long prompts, keeping no KV."""
    for batch in batches:
        rows, _ = _step(model, batch, use_cache=False)
    return rows
