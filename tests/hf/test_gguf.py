"""A GGUF file gives its own rows on transformers, or loading says why not."""

import copy
import shutil

import gguf
import numpy as np
import pytest

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncTransformer

from ..support import Oracle, assert_close, gguf_writer, tokens
from ..support.models import build, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:this model takes the slower")
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [4.0, 5.0, 6.0],
}
LONGROPE |= {"partial_rotary_factor": 0.375, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 48}
DELTA = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
DELTA |= {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 16}
FAMILIES = {
    "bloom": {"tie_word_embeddings": False},
    "gemma2": WINDOW | THETA | CAPS | {"head_dim": 16, "attn_implementation": "eager"},
    "gpt2": {"n_inner": 96},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"intermediate_size": 128, "layer_norm_epsilon": 0.01},
    "nemotron": THETA | {"norm_eps": 0.01},
    "phi3": {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE},
    "qwen2_moe": SHARED,
    "qwen3_5_moe_text": SHARED | DELTA,
    "qwen3_5_text": DELTA,
    "qwen3_moe": EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "stablelm": THETA | {"partial_rotary_factor": 0.5},
    "starcoder2": THETA,
}


def llama3_factors(writer):
    writer.add_tensor("rope_freqs.weight", np.linspace(1, 8, 8, dtype=np.float32))


def scaled(kind):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(80)

    return edit


def write(folder, family, config, edit=None, **options):
    build(family, **copy.deepcopy(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return gguf_writer.write_gguf(folder, edit=edit, **options)


@pytest.mark.parametrize(
    ("family", "config", "edit"),
    [
        ("llama", {"tie_word_embeddings": True}, llama3_factors),
        ("qwen2", {}, scaled("yarn")),
        ("qwen3", {"head_dim": 32}, None),
        ("gemma3_text", WINDOW | {"head_dim": 16}, scaled("linear")),
    ],
)
def test_rows_are_llama_cpps(family, config, edit, tmp_path, rng):
    file, context = write(tmp_path, family, config, edit), tokens(rng, 40)
    with load_model_by_name(file, "hf") as lm, load_model_by_name(file, "llama_cpp") as own:
        expected = own.next_token_logprobs_sync(context)
        tolerance = 1e-2 if family == "gemma3_text" else 1e-3  # llama.cpp's GELU is a table
        assert_close(lm.next_token_logprobs_sync(context), expected, tolerance)
        assert lm.byte_vocab == own.byte_vocab
        assert lm.tokenizer.encode("a 12 thin") == own.tokenizer.encode("a 12 thin")


@pytest.mark.parametrize(("family", "config"), FAMILIES.items(), ids=FAMILIES)
def test_rows_are_the_source_models(family, config, tmp_path, rng):
    file, context = write(tmp_path, family, config), tokens(rng, 40)
    with load_model_by_name(file, "hf") as lm, load_model_by_name(file, "llama_cpp") as own:
        source = Oracle(build(family, **copy.deepcopy(config)), len(lm.byte_vocab))
        for ids in (context[:20], context):
            assert_close(lm.next_token_logprobs_sync(ids), source.row(ids))
        assert_close(own.next_token_logprobs_sync(context[:20]), source.row(context[:20]), 1e-2)


@pytest.mark.parametrize(
    "stated",
    [
        {"beta_fast": 4.0, "beta_slow": 0.25, "attention_factor": 1.0},
        {"attn_factor": 0.8782488},
        {"truncate": False},
    ],
)
def test_yarns_settings(stated, tmp_path, rng):
    def edit(writer):
        scaled("yarn")(writer)
        for name, value in stated.items():
            add = writer.add_bool if name == "truncate" else writer.add_float32
            add(f"qwen2.rope.scaling.yarn_{name.replace('attention', 'attn')}", value)

    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80} | stated
    file, context = write(tmp_path, "qwen2", {}, edit), tokens(rng, 40)
    source = build("qwen2", rope_parameters=rope)
    for backend in "hf", "llama_cpp":
        if backend == "llama_cpp" and "truncate" in stated:
            with pytest.raises(ValueError, match="yarn_truncate"):
                load_model_by_name(file, backend)
        else:
            with load_model_by_name(file, backend) as lm:
                expected = Oracle(source, len(lm.byte_vocab)).row(context)
                assert_close(lm.next_token_logprobs_sync(context), expected, 1e-3)


def test_phi3s_window_is_applied_on_transformers_and_bounds_llama_cpp(tmp_path, rng):
    file, context = write(tmp_path, "phi3", {"sliding_window": 8}), tokens(rng, 20)
    source = Oracle(build("phi3", sliding_window=8))
    with load_model_by_name(file, "hf") as lm, load_model_by_name(file, "llama_cpp") as own:
        assert_close(lm.next_token_logprobs_sync(context), source.row(context))
        assert own.max_context_length == 8
        assert_close(own.next_token_logprobs_sync(context[:8]), source.row(context[:8]))


def test_every_way_to_name_a_file(tiny_model, tiny_oracle, tmp_path):
    shutil.copy(f"{tiny_model}/model.gguf", tmp_path / "sha256-0a")
    for name, options in (
        (tmp_path, {}),
        (tmp_path / "sha256-0a", {"tokenizer": tiny_model}),
        (tiny_model, {"gguf_file": "model.gguf"}),
        (tiny_model, {"hf_opts": {"gguf_file": "model.gguf", "torch_dtype": "float"}}),
    ):
        with AsyncTransformer.from_name(name, **options) as lm:
            assert_close(lm.next_token_logprobs_sync([1, 2]), tiny_oracle.row([1, 2]))
            assert "gguf" in repr(lm) or "sha256" in repr(lm)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda w: w.add_tensor("blk.0.attn_sinks.weight", np.ones(4, "f4")), "of the file's"),
        (lambda w: w.add_tensor("rope_factors_long.weight", np.ones(8, "f4")), "rope_factors_long"),
        (scaled("longrope"), "'longrope' RoPE"),
        (lambda w: w.add_rope_scaling_attn_factors(1.5), "attn_factor"),
        (lambda w: w.add_causal_attention(False), "attention.causal"),
        (lambda w: w.add_expert_count(4), "expert_count"),
        (lambda w: w.add_uint32("prism.hadamard.version", 1), "prism.hadamard"),
        (lambda w: w.add_string("general.architecture", "falcon"), "only these"),
    ],
)
def test_what_transformers_would_get_wrong_is_refused(edit, cause, tiny_model, tmp_path):
    file = gguf_writer.write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)
    with pytest.raises(ValueError, match=rf"{cause}.*backend='llama_cpp'"):
        AsyncTransformer.from_name(file)


def test_a_split_model_is_refused(tmp_path):
    write(tmp_path, "llama", {}, split_max_tensors=12)
    with pytest.raises(ValueError, match="split in several files"):
        AsyncTransformer.from_name(min(tmp_path.glob("*.gguf")))
