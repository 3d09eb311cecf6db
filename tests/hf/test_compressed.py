"""Checkpoints in the formats of compressed-tensors give transformers' own rows."""

import pytest
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

from genlm.backend.llm import AsyncTransformer

from ..support import Oracle, tokens
from ..support.models import assert_keeps_its_copy, build, serve, strategy_of, tokenizer

WIDE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05}


def save_compressed(folder, preset, family, config):
    """Each row of a weight is one group."""
    model, scheme = (
        build(family, **WIDE | config),
        quantization.preset_name_to_scheme(preset, ["Linear"]),
    )
    settings = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            extremes = layer.weight.data.aminmax(dim=1, keepdim=True)
            layer.weight_scale.data.copy_(calculate_qparams(*extremes, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tokenizer().save_pretrained(folder)


HYBRID = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}


@pytest.mark.parametrize(
    ("preset", "family", "config", "path", "tolerance"),
    [
        ("W4A16", "mistral", {"sliding_window": 8}, "packed", 1e-3),
        ("W4A16", "lfm2", HYBRID, "hybrid", 1e-3),
        # A difference in the last bit can move a rounded activation by a whole step.
        ("W8A8", "llama", {}, "packed", 0.1),
        ("FP8_DYNAMIC", "llama", {}, "packed", 0.3),
    ],
)
def test_by_name_and_passed_in(preset, family, config, path, tolerance, tmp_path, rng):
    save_compressed(tmp_path, preset, family, config)
    used, unused = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    context = tokens(rng, 20)
    expected = Oracle(used).rows(context)
    for lm in (AsyncTransformer.from_name(tmp_path), serve(used), serve(unused)):
        with lm:
            lm.clear_cache()
            for length in (19, 20):
                row = lm.next_token_logprobs_sync(context[:length])
                assert (row - expected[length - 1]).abs().max() < tolerance
            assert strategy_of(lm).name == path
            assert_keeps_its_copy(lm)
