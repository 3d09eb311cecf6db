"""Prepacked layers give the model's own rows, and skip nothing of a user's."""

import pytest
import torch
from torch import nn

from ..support import Oracle, assert_close, tokens, with_lora
from ..support.models import build, exercise, prepacked_layers, serve


def uneven(family="llama", **config):
    """Wide enough to be prepacked, with norms and biases that are not ones and zeros."""
    model = build(family, hidden_size=256, head_dim=64, initializer_range=0.05, **config)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator).to(
                model.device
            )
    return model


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3", {}),
    ],
)
def test_families(family, config, rng):
    model = uneven(family, **config)
    model(torch.tensor([[1]]), output_hidden_states=True)  # this leaves hooks
    with serve(model) as lm:
        assert "kv_reuse=packed" in repr(lm)
        assert prepacked_layers(lm)
        exercise(lm, Oracle(model), rng)
        context = tokens(rng, 12)
        rows = [lm.next_token_logprobs_sync(context[: n + 1]) for n in range(12)]
        assert_close(torch.stack(rows), Oracle(model).rows(context))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    "name", ["input_layernorm", "self_attn", "mlp", "mlp.act_fn", "mlp.up_proj", "self_attn.o_proj"]
)
def test_a_hook_inside_a_layer_applies(name, rng):
    def double(module, args, output):
        return (2 * output[0], None) if isinstance(output, tuple) else 2 * output

    model = uneven()
    model.model.layers[0].get_submodule(name).register_forward_hook(double)
    with serve(model) as lm:
        assert "kv_reuse=packed" in repr(lm)
        assert prepacked_layers(lm)
        exercise(lm, Oracle(model), rng)


def test_a_global_hook_applies(rng):
    def double(module, args, output):
        return 2 * output if type(module).__name__ == "LlamaMLP" else None

    model = uneven()
    with serve(model) as lm, nn.modules.module.register_module_forward_hook(double):
        exercise(lm, Oracle(model), rng)


def test_peft_layers_apply(rng):
    model = with_lora(uneven(), target_modules=["q_proj", "down_proj"])
    with serve(model) as lm:
        assert prepacked_layers(lm)
        exercise(lm, Oracle(model), rng)


def test_half_precision_is_not_prepacked():
    with serve(uneven().bfloat16()) as lm:
        assert not prepacked_layers(lm)


@pytest.mark.parametrize("threads", [2, 3])
def test_one_row_is_split_between_threads(threads, rng):
    model, context, before = uneven(attention_bias=True), tokens(rng, 6), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with serve(model) as lm:
            rows = [lm.next_token_logprobs_sync(context[: n + 1]) for n in range(6)]
    finally:
        torch.set_num_threads(before)
    assert_close(torch.stack(rows), Oracle(model).rows(context))
