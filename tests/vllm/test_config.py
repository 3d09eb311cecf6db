"""What vLLM is told about a checkpoint. Few of these tests start an engine."""

import json
import os
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, LlamaConfig, Olmo3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from genlm.backend.llm import AsyncVirtualLM, ReferenceVirtualLM
from genlm.backend.llm._calls.rounding import Precision
from genlm.backend.llm.vllm._caller import dtypes
from genlm.backend.llm.vllm._caller.adapters import check_room
from genlm.backend.llm.vllm._caller.config import (
    check_engine_opts,
    default_environment,
    make_config,
)
from genlm.backend.llm.vllm._caller.dtypes import precision_of
from genlm.backend.llm.vllm._caller.hosting import hosting_vllm
from genlm.backend.llm.vllm._caller.rope import table_length
from genlm.backend.llm.vllm._caller.versions import installed_release
from genlm.backend.llm.vllm_reference import _stock_options

from ..support import Oracle, assert_close, load_plain, save_adapter, save_tiny_model, tokens
from ..support.engines import BLOCK_BYTES, start
from ..support.families import FAMILIES, SMALL, save
from ..support.warm_start import inspecting_models_here

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "original_max_position_embeddings": 64,
    "factor": 16.0,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}


def configure(folder, **opts):
    with hosting_vllm({}), inspecting_models_here():
        return make_config(str(folder), opts, None)


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "default"}, 320),
        ({"rope_type": "dynamic", "factor": 4.0}, 320),
        ({"rope_type": "linear", "factor": 2.0}, 640),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}, 128),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 320}, 640),
    ],
)
def test_the_length_stays_within_the_rotary_table(rope, length, tmp_path, monkeypatch):
    save_tiny_model(tmp_path, rope_parameters=rope)
    assert configure(tmp_path).model_config.max_model_len == length
    assert configure(tmp_path, max_model_len=length).model_config.max_model_len == length
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(ValueError, match=f"at most {length}"):
        configure(tmp_path, max_model_len=length + 1)


def test_max_context_length_sizes_the_engine(tmp_path):
    save_tiny_model(tmp_path, max_position_embeddings=1 << 17)
    for wanted, length in (5, 1024), (100_000, 100_001), (1 << 20, 1 << 17):
        config = configure(tmp_path, max_context_length=wanted)
        assert config.model_config.max_model_len == length
        assert config.cache_config.kv_cache_memory_bytes > length * BLOCK_BYTES // 32


def test_the_shortest_table_counts_where_layer_types_differ():
    config = Olmo3Config(max_position_embeddings=320)
    config.rope_parameters["full_attention"] = {"rope_type": "linear", "factor": 4.0}
    assert table_length(config) == 320


def test_swa_bounded_replay_is_off(tiny_model):
    assert configure(tiny_model).cache_config.swa_bounded_replay is False
    with pytest.raises(ValueError, match="swa_bounded_replay"):
        check_engine_opts({"swa_bounded_replay": True}, {})


def test_only_a_large_model_keeps_half_precision_on_a_cpu(tmp_path):
    config = LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16")  # 7 billion
    config.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"6\.6 billion.*dtype='float32'"):
        assert configure(tmp_path).model_config.dtype == torch.bfloat16
    config.num_hidden_layers = 8
    config.save_pretrained(tmp_path)
    assert configure(tmp_path).model_config.dtype == torch.float32


def compressed(form, **weights):
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("quantization", "saved", "served"),
    [
        (GPTQ, "float16", torch.float16),
        (GPTQ | {"quant_method": "awq", "zero_point": True}, "float16", torch.float16),
        (compressed("pack-quantized", num_bits=4, group_size=32), "bfloat16", torch.bfloat16),
        (compressed("float-quantized", type="float"), "bfloat16", torch.float32),
    ],
)
def test_a_quantised_model_gets_a_dtype_that_its_kernels_take(
    quantization, saved, served, tmp_path
):
    config = LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1, dtype=saved)
    config.quantization_config = quantization
    config.save_pretrained(tmp_path)
    assert configure(tmp_path).model_config.dtype == served


def save_config(folder, family, dtype, **settings):
    if family in FAMILIES:
        settings |= SMALL | FAMILIES[family]
    config = AutoConfig.for_model(family, dtype=dtype, **settings)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
    config.save_pretrained(folder)
    return str(folder)


QUANTISED, LORA = {"quantization_config": GPTQ}, {"enable_lora": True}
FP8 = {"quantization_config": compressed("float-quantized", type="float")}


@pytest.mark.parametrize(
    ("on_cpu", "family", "settings", "saved", "opts", "outcome"),
    [
        (False, "gpt2", {}, "float32", {}, "float32"),
        (False, "gpt2", {}, None, {"dtype": "auto"}, "float32"),
        (False, "gemma3_text", {}, "float32", {}, "float32"),
        (False, "mixtral", {}, "float32", {}, "float32"),
        (False, "llama", {}, "bfloat16", LORA, "bfloat16"),
        (False, "llama", {}, "float32", LORA | {"dtype": "half"}, "float16"),
        (False, "llama", {}, "float32", LORA, "is in float32.*LoRA"),
        (False, "llama", {}, "bfloat16", LORA | {"dtype": "float"}, "in float32.*LoRA"),
        (False, "llama", FP8, "float32", {}, "is in float32.*quantised"),
        (False, "llama", QUANTISED, "float32", {}, "is in float32.*gptq"),
        (False, "lfm2", {}, "float32", {}, "is in float32.*recurrent"),
        (False, "lfm2", {}, "float32", {"dtype": torch.float32}, "float32"),
        (False, "qwen3_5_text", {}, "bfloat16", {"dtype": "float32"}, "gated delta"),
        (False, "deepseek_v3", {}, "float32", {}, "latent attention"),
        (False, "gemma3_text", {}, "float16", {}, "is in float16.*this model on this device"),
        (True, "llama", {}, "float32", LORA | {"dtype": "auto"}, "float32"),
        (True, "gpt2", {}, "bfloat16", {"dtype": "auto"}, "bfloat16"),
        (True, "llama", QUANTISED, "float32", {}, "is in float32.*gptq"),
        (True, "qwen3_5_text", {}, "bfloat16", {}, "bfloat16"),
        (True, "qwen3_5_text", {}, "float32", {}, "is in float32.*only bfloat16"),
    ],
)
def test_a_checkpoint_is_rounded_only_on_request(
    on_cpu, family, settings, saved, opts, outcome, tmp_path
):
    with hosting_vllm({}), inspecting_models_here():
        from genlm.backend.llm.vllm._internals.caller import model_config

        model = model_config({"model": save_config(tmp_path, family, saved, **settings)})
        if hasattr(torch, outcome):
            assert dtypes.choose_dtype(model, opts, on_cpu) == outcome
        else:
            with pytest.raises(ValueError, match=f"{outcome}.*dtype='bfloat16'.*backend='hf'"):
                dtypes.choose_dtype(model, opts, on_cpu)


@pytest.mark.parametrize(
    ("family", "on_cpu", "opts", "kernel"),
    [
        ("mixtral", False, {}, "triton"),
        ("mixtral", False, {"dtype": "bfloat16"}, "auto"),
        ("mixtral", False, {"moe_backend": "aiter"}, "aiter"),
        ("mixtral", True, {}, "auto"),
        ("llama", False, {}, "auto"),
    ],
)
def test_float32_experts_on_a_gpu_get_a_kernel_for_float32(family, on_cpu, opts, kernel, tmp_path):
    with hosting_vllm({}), inspecting_models_here():
        from genlm.backend.llm.vllm._internals import caller

        args = {"model": save_config(tmp_path, family, "float32", **SMALL)}
        args |= opts | dtypes.dtype_options(caller.model_config(args), opts, on_cpu)
        assert caller.engine_config(args).kernel_config.moe_backend == kernel


@pytest.mark.parametrize("config_format", ["hf", "mistral"])
@pytest.mark.parametrize(("most", "few"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_where_no_dtype_is_stated_it_is_that_of_most_numbers(config_format, most, few, tmp_path):
    tensors = {
        "weight": torch.zeros(64, dtype=getattr(torch, most)),
        "packed": torch.zeros(999, dtype=torch.uint8),
        **{scale: torch.zeros(8, dtype=getattr(torch, few)) for scale in "ab"},
    }
    if config_format == "mistral":
        params = {"dim": 64, "n_layers": 1, "head_dim": 32, "hidden_dim": 64, "n_heads": 2}
        params |= {"n_kv_heads": 2, "vocab_size": 512, "max_position_embeddings": 64}
        (tmp_path / "params.json").write_text(json.dumps(params))
        save_file(tensors, tmp_path / "consolidated.safetensors")
    else:
        save_config(tmp_path, "llama", None, **SMALL)
        save_file(tensors, tmp_path / "model.safetensors")
    config = configure(tmp_path, dtype="auto", config_format=config_format)
    assert config.model_config.dtype == getattr(torch, most)


def test_a_model_that_vllm_quantises_keeps_half_precision_on_a_cpu(tmp_path):
    save_config(tmp_path, "llama", "bfloat16", **SMALL)
    assert configure(tmp_path, quantization="fp8_per_tensor").model_config.dtype == torch.bfloat16


def test_the_reference_gets_no_options_under_which_stock_rows_are_wrong(tmp_path):
    def options(**given):
        with hosting_vllm({}), inspecting_models_here():
            return _stock_options({"model": str(tmp_path), **given})

    save_config(tmp_path / "elsewhere", "llama", "float32", **SMALL)
    assert options(hf_config_path=str(tmp_path / "elsewhere"))["dtype"] == "float32"
    save_tiny_model(tmp_path, rope_parameters=dict(LONGROPE))
    found, (_, scale) = options(), ROPE_INIT_FUNCTIONS["longrope"](load_plain(tmp_path).config)
    assert found["max_model_len"] == 64
    assert found["hf_overrides"]["rope_parameters"]["short_mscale"] == pytest.approx(scale)
    with pytest.raises(ValueError, match="up to 64 tokens would be wrong"):
        options(max_model_len=65)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="would leave out the adapter"):
        options()


@pytest.mark.parametrize("tuning", [False, True])
def test_vllm_is_told_llama_4s_attention_temperature(tuning, tmp_path):
    folder = save_config(tmp_path, "llama4_text", "float32", attn_temperature_tuning=tuning)
    with hosting_vllm({}), inspecting_models_here():
        stock = _stock_options({"model": folder})["override_generation_config"]
    ours = configure(folder).model_config.override_generation_config
    assert ours == stock == {"attn_temperature_tuning": tuning}


@pytest.mark.parametrize("version", ["0.31.2+cpu", "0.37.0.dev3", "1.32.0"])
def test_another_release_is_refused_before_anything_loads(version, tmp_path, monkeypatch):
    (package := tmp_path / "vllm").mkdir()
    (package / "__init__.py").write_text("raise SystemExit('it was imported')")
    (package / "_version.py").write_text(f"__version__ = version = {version!r}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    for load in AsyncVirtualLM.from_name, ReferenceVirtualLM.from_name:
        with pytest.raises(ImportError, match=r"only 0\.32 to 0\.36 are supported.*pip install"):
            load(tmp_path / "no model")


@pytest.mark.equivalence
def test_experts_under_data_parallelism_keep_their_adapters_in_the_same_slots_on_vllm(tmp_path):
    opts = LORA | {"data_parallel_size": 2, "max_loras": 2}
    check_room(configure(save_config(tmp_path, "llama", "float32", **SMALL), **opts), loaded=2)
    experts = save_config(tmp_path, "mixtral", "float32", **SMALL)
    if installed_release() < (0, 35):
        with pytest.raises(ValueError, match=r"drops its adapters.*tensor_parallel_size"):
            configure(experts, **opts)
    else:
        check_room(config := configure(experts, **opts), loaded=1)
        with pytest.raises(ValueError, match=r"at most max_loras=2.*remove_lora"):
            check_room(config, loaded=2)


def test_a_loader_that_would_drop_the_folders_adapter_is_refused(tmp_path):
    save_adapter(save_tiny_model(tmp_path), tmp_path, seed=0)
    configure(tmp_path)
    with pytest.raises(ValueError, match=r"adapter.*default load_format"):
        configure(tmp_path, load_format="tensorizer")


def test_longrope_is_exact_or_refused(tmp_path, rng):
    model = save_tiny_model(tmp_path, rope_parameters=dict(LONGROPE))
    with pytest.raises(ValueError, match="up to 64 tokens would be wrong"):
        configure(model, max_model_len=65)
    long = {"rope_parameters": LONGROPE | {"short_factor": LONGROPE["long_factor"]}}
    assert configure(model, max_model_len=200, hf_overrides=long).model_config.max_model_len == 200
    with start(model) as lm:
        assert lm.max_context_length == 63
        context = tokens(rng, 63)
        assert_close(lm.next_token_logprobs_sync(context), Oracle(load_plain(model)).row(context))


def test_steps_get_the_limits_of_vllms_own_llm_class(tiny_model):
    """Without a usage context they would be 128 sequences and 2,048 tokens, on any device."""
    limits = configure(tiny_model, max_num_seqs=None).scheduler_config
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (256, 4096)


@pytest.mark.slow
def test_a_model_with_two_head_sizes_goes_without_the_hybrid_manager(tmp_path):
    save("gemma4_text", tmp_path)
    assert configure(tmp_path).scheduler_config.disable_hybrid_kv_cache_manager


def test_only_float32_is_kept_from_tf32_and_only_unless_that_is_asked_for(tiny_model, monkeypatch):
    def environment(**opts):
        with hosting_vllm({}):
            make_config(tiny_model, opts, None)
            return dict(os.environ)

    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", "MINE")
    for dtype in ("auto", torch.float32):
        found = environment(dtype=dtype)
        assert (found["TRITON_F32_DEFAULT"], found["NVIDIA_TF32_OVERRIDE"]) == ("ieee", "0")
        assert found["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"].startswith("MINE,TRITON_F32_DEFAULT")
    assert "TRITON_F32_DEFAULT" not in environment(dtype="bfloat16")
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "high")
    assert "NVIDIA_TF32_OVERRIDE" not in environment(dtype="float32")


@pytest.mark.parametrize("name", ["cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype"])
def test_a_narrow_cache_makes_a_float32_model_imprecise(tiny_model, name):
    config = configure(tiny_model)
    assert precision_of(config) is Precision.FLOAT32
    setattr(config.cache_config, name, "fp8" if name == "cache_dtype" else "float16")
    assert precision_of(config) is Precision.LOW


def test_one_host_stays_on_loopback_and_a_placement_group_does_not():
    assert default_environment({})["NCCL_SOCKET_IFNAME"] == "lo"
    assert "VLLM_HOST_IP" not in default_environment({"placement_group": object()})


@pytest.fixture
def head_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(dtypes, "_FLOAT32_HEAD_DEVICES", {"cpu"})


def test_a_cpu_keeps_its_head_in_half_precision(tiny_model):
    assert configure(tiny_model, dtype="bfloat16").model_config.head_dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("opts", "head"),
    [
        ({}, torch.float32),
        ({"hf_overrides": lambda config: config}, torch.float32),
        ({"hf_overrides": {"head_dtype": "model"}}, torch.bfloat16),
        ({"hf_overrides": {"quantization_config": GPTQ}}, torch.bfloat16),
    ],
)
def test_a_gpu_gets_a_float32_head_where_it_may(opts, head, tiny_model, head_as_on_a_gpu):
    assert configure(tiny_model, dtype="bfloat16", **opts).model_config.head_dtype == head


@pytest.mark.slow
def test_a_float32_head_adds_no_rounding(tiny_model, head_as_on_a_gpu, rng):
    head, context = load_plain(tiny_model).lm_head.weight.bfloat16().float(), tokens(rng, 20)
    with start(tiny_model, {"dtype": "bfloat16"}) as lm:
        row, hidden = lm.next_token_logprobs_sync(context), lm.hidden_state_sync(context)
    assert_close(row, (head @ hidden)[: len(row)].log_softmax(0).detach(), 1e-4)


def test_batch_invariance_keeps_the_models_own_head(tiny_model, head_as_on_a_gpu, monkeypatch):
    config = configure(tiny_model, dtype="bfloat16", hf_overrides={"head_dtype": "model"})
    config.model_config.hf_config.head_dtype = None
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    dtypes.use_float32_head(config)
    assert config.model_config.head_dtype == torch.bfloat16


def test_replayssm_is_left_to_vllms_own_scheduler(tmp_path):
    save("nemotron_h", tmp_path)
    settings = configure(tmp_path, use_replayssm=True).additional_config["genlm"]
    assert "use_replayssm" in settings["why_by_block"]
