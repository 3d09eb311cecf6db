import importlib
import json
import sys
from unittest import mock

import mlx.core as mx
import mlx_lm
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers
from transformers import PreTrainedTokenizerBase

from genlm.backend.llm import AsyncMlxLM
from genlm.backend.llm._local import runner
from genlm.backend.llm._schedule import steps

from ..support import (
    Oracle,
    assert_close,
    counted,
    load_plain,
    models,
    save_adapter,
    save_tiny_model,
    tokens,
    with_lora,
)
from ..support.internals import runner_of
from ..support.mlx import MlxOracle
from ..support.models import exercise, strategy_of, tokenizer
from ..support.probes import wrapped

SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 320,
}
GPT2 = {"n_ctx": 320, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 320}
MAMBA = {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True}
WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "grouped-queries": ("packed", "llama", {}),
    "window": ("packed", "llama", WINDOW),
    "softcap": ("packed", "gemma2", {}),
    "sinks": ("packed", "gpt_oss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("snapshot", "gpt2", GPT2 | {"layer_norm_epsilon": 1e-5, "num_key_value_heads": 4}),
    "recurrent": ("snapshot", "mamba", MAMBA | {"time_step_rank": 4}),
}


def build(family="llama", **config):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    return module.Model(module.ModelArgs.from_dict(SMALL | {"model_type": family} | config))


def serve(model, **options):
    return AsyncMlxLM(model, tokenizer(), cache_size=0, **options)


@pytest.mark.parametrize(("path", "family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_rows_match_a_plain_forward_pass(path, family, config, rng):
    model = build(family, **config)
    with serve(model, prefill_step_size=32) as lm:
        assert strategy_of(lm).name == path
        exercise(lm, MlxOracle(model), rng)


@pytest.mark.parametrize("name", ["grouped-queries", "gpt2"])
def test_a_tight_budget_is_kept_and_changes_no_row(name, rng):
    _, family, config = FAMILIES[name]
    model = build(family, **config)
    with serve(model, kv_cache_bytes=1 << 16) as lm:
        exercise(lm, MlxOracle(model), rng)
        assert 0 < runner_of(lm).peak_kv_bytes <= 1 << 16
        assert runner_of(lm).network.pool_bytes() <= 1 << 16


def test_a_score_in_several_chunks_is_one_pass(rng, monkeypatch):
    model, context, tail = build(), tokens(rng, 10), tokens(rng, 25)
    with serve(model) as lm, counted(lm) as used:
        monkeypatch.setattr(steps, "LOGITS_PER_CHUNK", 10 * 512)
        assert_close(lm.score_sync(context, tail), MlxOracle(model).score(context, tail))
    assert (used.forward_steps, used.tokens_computed) == (1, 34)


def test_an_mlx_lm_adapter_on_a_quantised_model(tmp_path, rng):
    model, adapted = build(), build()
    for each in (model, adapted):
        nn.quantize(each)
    settings = {"rank": 4, "scale": 2.0, "dropout": 0.0}
    linear_to_lora_layers(adapted, 2, settings)
    for _, module in adapted.named_modules():
        if "lora_b" in module:
            module.lora_b = 0.1 * mx.random.normal(module.lora_b.shape)
    weights = {key: value for key, value in tree_flatten(adapted.parameters()) if "lora_" in key}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_parameters": settings}))
    context = tokens(rng, 9)
    with serve(model) as lm:
        lm.add_new_lora(tmp_path, "a")
        assert_close(lm.next_token_logprobs_sync(context, "a"), MlxOracle(adapted).row(context))


def test_rows_are_the_models_as_it_is_now(rng):
    def halve():
        model.layers[0].mlp.down_proj.weight *= 0.5

    def adapt():
        linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
        layer = model.layers[0].self_attn.v_proj
        layer.lora_b = mx.random.normal(layer.lora_b.shape)

    model, context = build(), tokens(rng, 9)
    with serve(model) as lm:
        for change in (halve, adapt, model.layers.reverse):
            old = lm.next_token_logprobs_sync(context)
            change()
            new = MlxOracle(model).row(context)
            assert_close(lm.next_token_logprobs_sync(context), new)
            assert (new - old).abs().max() > 0.01


def test_a_compiled_function_is_refused():
    with pytest.raises(TypeError, match="MLX module"):
        serve(mx.compile(build()))


LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
GEMMA3 = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 50}}


@pytest.mark.parametrize(
    ("family", "rope", "config"),
    [
        ("llama", {"rope_type": "default", "rope_theta": 5e5}, {}),
        ("qwen2", LINEAR, {}),
        ("gemma3_text", GEMMA3, WINDOW | {"head_dim": 16, "sliding_window_pattern": 2}),
    ],
)
def test_rope_settings_as_transformers_5_saves_them(family, rope, config, tmp_path, rng):
    model, context = models.build(family, rope_parameters=dict(rope), **config), tokens(rng, 40)
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with AsyncMlxLM.from_name(tmp_path) as lm:
        expected = Oracle(model, len(lm.byte_vocab)).row(context)
        assert_close(lm.next_token_logprobs_sync(context), expected)


def test_a_tied_half_precision_checkpoint_with_an_adapter_on_its_head(tmp_path, rng):
    folder, context = save_tiny_model(tmp_path / "model", tie_word_embeddings=True), tokens(rng, 9)
    load_plain(folder).bfloat16().save_pretrained(folder)
    adapted = with_lora(load_plain(folder), target_modules=["lm_head"])
    adapted.save_pretrained(tmp_path / "lora")
    with AsyncMlxLM.from_name(folder) as lm:
        lm.add_new_lora(tmp_path / "lora", "a")
        assert_close(lm.next_token_logprobs_sync(context, "a"), Oracle(adapted).row(context))


def test_the_users_model_is_untouched(tiny_model, tiny_oracle, tmp_path, rng):
    model, wrapper = mlx_lm.load(tiny_model)
    classes, context = [type(module) for module in model.modules()], tokens(rng, 9)
    adapted = save_adapter(tiny_model, tmp_path, seed=1)
    with AsyncMlxLM(model, wrapper) as lm:
        assert isinstance(lm.tokenizer, PreTrainedTokenizerBase)
        lm.add_new_lora(tmp_path, "a")
        assert_close(lm.next_token_logprobs_sync(context, "a"), adapted.row(context))
        assert_close(MlxOracle(model).row(context), tiny_oracle.row(context))
    assert [type(module) for module in model.modules()] == classes
    assert_close(MlxOracle(model).row(context), tiny_oracle.row(context))


def test_loading_draws_no_random_number(tiny_model):
    mx.random.seed(1)
    expected = mx.random.uniform().item()
    mx.random.seed(1)
    AsyncMlxLM.from_name(tiny_model, cache_size=10).cleanup()
    assert mx.random.uniform().item() == expected


def test_without_mlx_lm_the_error_names_the_extra(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    for load in (lambda: AsyncMlxLM.from_name(tiny_model), lambda: AsyncMlxLM(None, None)):
        with pytest.raises(ImportError, match=r"genlm-backend\[mlx\]"):
            load()


def spare_first(x):
    return mx.concatenate([x[:, :1], 2 * x[:, 1:]], 1)


@pytest.mark.filterwarnings("ignore:this model takes the slower")
@pytest.mark.parametrize(
    ("owner", "name"), [(llama.MLP, "__call__"), (llama, "swiglu"), (mx.fast, "rms_norm")]
)
def test_a_patch_applies_until_it_is_undone(owner, name, rng):
    def check(path):
        lm.clear_cache()
        lm.next_token_logprobs_sync(context[:-1])
        assert_close(lm.next_token_logprobs_sync(context), MlxOracle(model).row(context))
        assert strategy_of(lm).name == path

    model, context = build(**WINDOW), tokens(rng, 9)
    with serve(model) as lm:
        with wrapped(owner, name, spare_first):
            check("recompute")
        with mock.patch.object(runner, "Probe", side_effect=AssertionError):
            check("packed")


def test_a_patch_that_knows_a_module_by_identity_is_refused():
    def call(self, x, original=llama.MLP.__call__):
        return original(self, x) * (1 + (self is model.layers[0].mlp))

    model = build()
    with mock.patch.object(llama.MLP, "__call__", call), pytest.raises(ValueError, match="self is"):
        serve(model)
