"""Corrects the places where mlx-lm computes a family otherwise than transformers does."""

import math
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import gemma3_text, jamba
from transformers import PreTrainedConfig

from .classes import extend, is_stock
from .settings import is_read

# Families in which mlx-lm gives only some norms the config's epsilon, and its name there.
_EPSILONS = dict.fromkeys(("mamba", "falcon_mamba", "mamba2"), "layer_norm_epsilon")
_EPSILONS["recurrent_gemma"] = "rms_norm_eps"
_LATENT_EPSILON = (
    1e-6  # transformers gives it to the norms of latent attention, whatever the config
)


class _ExactScale(nn.Module):
    """Gemma 3's layers. mlx-lm rounds the embedding's scale to bfloat16, whatever the dtype."""

    def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: Any = None) -> Any:
        states = self.embed_tokens(inputs) if input_embeddings is None else input_embeddings
        if states.dtype != mx.bfloat16:
            states = states * self.scale_ratio
        return super().__call__(inputs, cache, states)


class _UnnormalisedExperts(nn.Module):
    """Jamba's experts. mlx-lm makes the weights of the chosen ones sum to 1."""

    def __call__(self, x: mx.array) -> mx.array:
        shares = mx.softmax(self.router(x), axis=-1, precise=True)
        return super().__call__(x) * mx.topk(shares, self.num_experts_per_tok).sum(-1)[..., None]


def mend_formulas(model: nn.Module) -> None:
    """Correct what needs no config."""
    for module in filter(is_stock, model.modules()):
        if isinstance(module, gemma3_text.Gemma3Model):
            scale = module.args.hidden_size**0.5
            if (rounded := mx.array(scale, mx.bfloat16).item()) != scale:
                extend(module, _ExactScale, scale_ratio=scale / rounded)
        elif isinstance(module, jamba.JambaSparseMoeBlock):
            extend(module, _UnnormalisedExperts)


def mend_constants(model: nn.Module, config: PreTrainedConfig) -> set[str]:
    """Set the norms' epsilons and the bounds on Mamba's steps. Return the settings now followed."""
    family, followed = config.model_type, set()
    for name, module in model.named_modules():
        if family in _EPSILONS and type(module).__name__ == "RMSNorm":
            module.eps = getattr(config, _EPSILONS[family])
            followed.add(_EPSILONS[family])
        elif family == "glm4_moe_lite" and name.endswith("_a_layernorm"):
            module.eps = _LATENT_EPSILON
        elif "time_step_limit" in module and family == "nemotron_h":
            module.time_step_limit = (config.time_step_min, math.inf)
        elif "time_step_limit" in module and is_read(config, "time_step_limit"):
            module.time_step_limit = tuple(config.time_step_limit)
            followed.add("time_step_limit")
    return followed
