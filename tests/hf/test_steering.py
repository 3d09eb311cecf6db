"""With any hook, a row is that of a plain pass over its context. Position-wise ones keep KV."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama as llama

from genlm.backend.llm.hf._traits import custom_hooks, has_custom_code

from ..support import Oracle, assert_rows, counted, tokens
from ..support.models import build, serve, strategy_of

pytestmark = pytest.mark.filterwarnings("ignore:this model takes the slower")
PROMPT = 120  # tokens, which is more than the self-check reads
VECTOR = torch.linspace(-1, 1, 64)
DIRECTION = VECTOR / VECTOR.norm()
ENCODER = torch.linspace(-1, 1, 64 * 96).sin().view(64, 96) / 8
SEEN = []


def add_at(*index):
    def steer(h):
        h[index] += VECTOR
        return h

    return steer


def after_the_prompt(h):
    return torch.cat([h[:, :PROMPT], h[:, PROMPT:] + VECTOR], 1)


def one_at_a_time(h):
    for position in range(PROMPT, h.shape[1]):
        h[:, position] += VECTOR
    return h


def flattened(h):
    batch, length, size = h.shape
    assert h.dim() == 3
    flat = h.reshape(batch * length, size)
    return (flat + torch.relu(flat @ ENCODER) @ ENCODER.T).view(h.shape)


def recorded(h):
    SEEN[:] = [h[:, -1].detach().cpu(), h[0].mean().item(), h.shape]
    return h + VECTOR


def by_content(h):
    h[h[..., 0] > 0] += VECTOR
    return h


ALL = slice(None)
POSITIONAL = {
    "decoding": lambda h: h + VECTOR if h.shape[1] == 1 else h,
    "long": lambda h: h + VECTOR if h.size(1) > PROMPT else h,
    "after the prompt": after_the_prompt,
    "the prompt": add_at(ALL, slice(PROMPT)),
    "a span": add_at(..., slice(PROMPT - 5, PROMPT), ALL),
    "last": add_at(ALL, -1),
    "counted": lambda h: h + (torch.arange(h.shape[1]) >= PROMPT)[:, None] * VECTOR,
    "later contexts": add_at(slice(4, None)),
    "wide batches": lambda h: h + VECTOR if len(h) > 4 else h,
    "a loop": one_at_a_time,
}
POSITION_WISE = {
    "added": lambda h: h + VECTOR,
    "in place": add_at(ALL, ALL),
    "ablated": lambda h: h - (h @ DIRECTION)[..., None] * DIRECTION,
    "by norm": lambda h: h + DIRECTION * h.norm(dim=-1, keepdim=True),
    "einsum": lambda h: h - torch.einsum("bld,d,e->ble", h, DIRECTION, DIRECTION),
    "one unit": lambda h: h.index_fill(2, torch.tensor([3]), 5.0),
    "flattened": flattened,
    "recorded": recorded,
    "by content": by_content,
}


def hooked(model, steer):
    return model.model.layers[0].register_forward_hook(lambda _, args, out: steer(out))


def grow(lm, model, rng):
    """Check particles after a cached prompt, alone and together. Returns the last step's counts."""
    prompt = tokens(rng, PROMPT)
    lm.cache_kv(prompt)
    for contexts in [[*prompt, 7]], [[*prompt, 7, token] for token in range(6)]:
        with counted(lm) as used:
            rows = lm.batch_next_token_logprobs_sync(contexts)
        assert_rows(rows, contexts, Oracle(model))
    return used


@pytest.fixture(scope="module")
def served():
    model = build().cpu()
    with serve(model) as lm:
        yield lm, model


@pytest.mark.parametrize("name", POSITIONAL)
def test_a_hook_that_tells_positions_apart(served, name, rng):
    with hooked(served[1], POSITIONAL[name]):
        grow(*served, rng)


def test_a_hook_under_one_of_torchs_decorators_is_still_the_users(rng):
    model = build().cpu()
    steer = torch.no_grad()(lambda _, args, out: after_the_prompt(out))
    with model.model.layers[0].register_forward_hook(steer), serve(model) as lm:
        grow(lm, model, rng)


def test_a_users_class_is_not_known_by_its_attribute_func():
    class Steered(torch.nn.Module):
        func = staticmethod(torch.nn.functional.relu)

    assert has_custom_code(Steered())


def test_a_users_hook_is_seen_in_a_partial_of_torchs_code():
    def steer(module, args, out):
        return out

    hook = functools.partial(checkpoint, steer, use_reentrant=False)
    layer = torch.nn.Identity()
    layer.register_forward_hook(functools.update_wrapper(hook, steer))
    assert custom_hooks(layer) == [hook]


@pytest.mark.parametrize("name", POSITION_WISE)
def test_a_position_wise_hook_keeps_kv(served, name, rng):
    with hooked(served[1], POSITION_WISE[name]):
        assert grow(*served, rng).tokens_computed == 6


def test_steering_by_position_ids_keeps_kv(served, rng):
    def steer(module, args, kwargs, out):
        return out + (kwargs["position_ids"] >= PROMPT)[..., None] * VECTOR

    with served[1].model.layers[0].register_forward_hook(steer, with_kwargs=True):
        assert grow(*served, rng).tokens_computed == 6


@pytest.mark.parametrize(
    ("family", "config", "path"),
    [
        ("mistral", {"sliding_window": 8}, "packed"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "hybrid"),
        ("mixtral", {"num_local_experts": 4}, "packed"),
    ],
)
def test_other_families(family, config, path, rng):
    model = build(family, **config).cpu()
    with hooked(model, flattened), serve(model) as lm:
        assert grow(lm, model, rng).tokens_computed == 6
        assert strategy_of(lm).name == path
        with hooked(model, after_the_prompt):
            grow(lm, model, rng)


@pytest.mark.parametrize(
    "steer", [lambda h: h + 0 * h.cumsum(1), lambda h: h + 1e-4 * h.mean(1, keepdim=True)]
)
def test_an_effect_that_rounding_hides_is_found(steer):
    model = build().cpu().bfloat16()
    with hooked(model, steer), pytest.warns(UserWarning, match="a token's place"):
        serve(model).cleanup()


def test_a_patch_that_takes_the_cache_is_checked_as_contexts_grow(served, rng, monkeypatch):
    def forward(self, h, past_key_values=None, plain=llama.LlamaDecoderLayer.forward, **others):
        return after_the_prompt(plain(self, h, past_key_values=past_key_values, **others))

    lm, model = served
    monkeypatch.setattr(llama.LlamaDecoderLayer, "forward", forward)
    lm.next_token_logprobs_sync(tokens(rng, 9))
    assert strategy_of(lm).name != "recompute"
    grow(lm, model, rng)
