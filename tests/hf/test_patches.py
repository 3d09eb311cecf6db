"""A patched function or class, or a global hook, counts for as long as it is there."""

import contextlib
import inspect
import textwrap
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as torch_module
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from genlm.backend.llm._local import runner

from ..support import Oracle, assert_close, tokens
from ..support.models import build, prepacked_layers, serve, strategy_of
from ..support.probes import wrapped

pytestmark = pytest.mark.filterwarnings("ignore:this model takes the slower")
LONG = 100  # tokens, which is more than the self-check reads


def spare_first(x):
    return torch.cat([x[:, :1], 2 * x[:, 1:]], 1)


def late(attention):
    """Attention that differs only with more keys than the self-check has."""

    def attend(module, query, key, value, *args, **kwargs):
        value = torch.cat([value[:, :, : LONG - 10], -value[:, :, LONG - 10 :]], 2)
        return attention(module, query, key, value, *args, **kwargs)

    return attend


def registered(registry, function):
    return mock.patch.dict(registry._global_mapping, sdpa=function)


def edited_source():
    source = textwrap.dedent(inspect.getsource(llama.LlamaMLP.forward))
    made = {}
    exec(source.replace("return down_proj", "return 2 * down_proj"), vars(llama), made)
    return mock.patch.object(llama.LlamaMLP, "forward", made["forward"])


def steer_mlps(module, args, output):
    return spare_first(output) if type(module).__name__.endswith("MLP") else None


def shorter_mask(mask_function, sdpa_mask=masking_utils.sdpa_mask, **kwargs):
    window = masking_utils.sliding_window_causal_mask_function(LONG - 10)
    return sdpa_mask(**kwargs | {"mask_function": window, "allow_is_causal_skip": False})


SDPA = ALL_ATTENTION_FUNCTIONS["sdpa"]
PATCHES = {
    "function": ("packed", lambda: wrapped(llama, "rotate_half", torch.neg)),
    "mock": ("packed", lambda: mock.patch.object(llama, "rotate_half", side_effect=torch.neg)),
    "edited-source": ("packed", edited_source),
    "norm": ("packed", lambda: wrapped(llama.LlamaRMSNorm, "forward", torch.tanh)),
    "linear": ("packed", lambda: wrapped(nn.Linear, "forward", torch.tanh)),
    "torch-linear": ("packed", lambda: wrapped(functional, "linear", torch.tanh)),
    "torch-silu": ("packed", lambda: wrapped(functional, "silu", torch.tanh)),
    "tensor-method": ("packed", lambda: wrapped(torch.Tensor, "pow", torch.tanh)),
    "positional": ("recompute", lambda: wrapped(llama.LlamaMLP, "forward", spare_first)),
    "global-hook": ("recompute", lambda: torch_module.register_module_forward_hook(steer_mlps)),
    "attention": ("snapshot", lambda: registered(ALL_ATTENTION_FUNCTIONS, late(SDPA))),
    "mask": (
        "snapshot",
        lambda: registered(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, shorter_mask),
    ),
    "torch-attention": (
        "snapshot",
        lambda: wrapped(functional, "scaled_dot_product_attention", torch.tanh),
    ),
}


def check(lm, model, context):
    lm.next_token_logprobs_sync(context[:-1])
    row = lm.next_token_logprobs_sync(context)
    assert_close(row, Oracle(model).row(context))
    return row


@pytest.fixture(scope="module")
def served():
    """Its layers are prepacked."""
    model = build(hidden_size=256, initializer_range=0.05)
    with serve(model) as lm:
        yield lm, model


@pytest.mark.parametrize(("path", "patch"), PATCHES.values(), ids=PATCHES)
def test_a_patch_applies_until_it_is_undone(served, path, patch, rng):
    (lm, model), context = served, tokens(rng, LONG)
    with patch():
        patched = check(lm, model, context)
        assert strategy_of(lm).name == path
    assert (check(lm, model, context) - patched).abs().max() > 0.01
    assert strategy_of(lm).name == "packed"
    assert prepacked_layers(lm)


def test_a_patch_from_before_loading(rng):
    model, context = build(attn_implementation="eager"), tokens(rng, LONG)
    with contextlib.ExitStack() as stack:
        with mock.patch.object(
            llama, "eager_attention_forward", late(llama.eager_attention_forward)
        ):
            lm = stack.enter_context(serve(model))
            check(lm, model, context)
        check(lm, model, context)
        assert strategy_of(lm).name == "packed"


@pytest.mark.parametrize(
    ("family", "path", "config"),
    [
        ("gemma3_text", "packed", {"sliding_window": 8, "head_dim": 16}),
        ("mixtral", "packed", {"num_local_experts": 4}),
        ("lfm2", "hybrid", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_other_families_are_checked_again_only_while_patched(family, path, config, rng):
    def doubled(module, query, key, value, *args, **kwargs):
        return SDPA(module, query, key, 2 * value, *args, **kwargs)

    model, context = build(family, **config), tokens(rng, 20)
    with serve(model) as lm, mock.patch.object(runner, "Probe", wraps=runner.Probe) as probe:
        with registered(ALL_ATTENTION_FUNCTIONS, doubled):
            check(lm, model, context)
        for _ in range(2):
            lm.clear_cache()
            check(lm, model, context)
        assert (strategy_of(lm).name, probe.call_count) == (path, 1)


def test_global_hooks_get_the_users_own_modules(served, rng):
    (lm, model), context = served, tokens(rng, 9)
    first, second = (layer.mlp for layer in model.model.layers)
    with (
        torch_module.register_module_forward_pre_hook(
            lambda module, args: 2 * args[0] if module is first else None
        ),
        torch_module.register_module_forward_hook(
            lambda module, args, kwargs, out: -out if module is second else None, with_kwargs=True
        ),
        first.register_forward_pre_hook(lambda _, a, k: ((a[0] + 1,), k), with_kwargs=True),
        second.register_forward_hook(lambda _, args, out: out + 1),
    ):
        check(lm, model, context)


def test_a_patch_that_knows_a_module_by_identity_is_refused(served, rng):
    def patch(is_chosen, forward=llama.LlamaMLP.forward):
        return mock.patch.object(
            llama.LlamaMLP, "forward", lambda self, x: forward(self, x) * (1 + is_chosen(self))
        )

    (lm, model), context = served, tokens(rng, 9)
    mlp = model.model.layers[0].mlp
    with patch(lambda self: self is mlp), pytest.raises(ValueError, match="self is layer"):
        check(lm, model, context)
    mlp.chosen = True
    with patch(lambda self: hasattr(self, "chosen")):
        check(lm, model, context)
