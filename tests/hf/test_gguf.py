"""A GGUF file gives the same rows on transformers as on llama.cpp, or loading says why not."""

import shutil

import gguf
import numpy as np
import pytest

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncTransformer

from ..support import assert_close, gguf_writer, tokens
from ..support.models import build, tokenizer

pytestmark = pytest.mark.filterwarnings("error:transformers reads only")
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def llama3_factors(writer):
    writer.add_tensor("rope_freqs.weight", np.linspace(1, 8, 8, dtype=np.float32))


def scaled(kind):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(80)

    return edit


def wide_heads(writer):
    writer.add_key_length(32)
    writer.add_value_length(32)


def write(folder, family, config, edit=None, **options):
    build(family, **config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return gguf_writer.write_gguf(folder, edit=edit, **options)


@pytest.mark.parametrize(
    ("family", "config", "edit"),
    [
        ("llama", {"tie_word_embeddings": True}, llama3_factors),
        ("qwen2", {}, scaled("yarn")),
        ("qwen3", {"head_dim": 32}, wide_heads),
        ("gemma3_text", WINDOW | {"head_dim": 16}, scaled("linear")),
    ],
)
def test_rows_are_llama_cpps(family, config, edit, tmp_path, rng, monkeypatch):
    qwens = {"qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
    monkeypatch.setattr(gguf_writer, "ARCHITECTURES", gguf_writer.ARCHITECTURES | qwens)
    file, context = write(tmp_path, family, config, edit), tokens(rng, 40)
    with load_model_by_name(file, "hf") as lm, load_model_by_name(file, "llama_cpp") as own:
        expected = own.next_token_logprobs_sync(context)
        tolerance = 1e-2 if family == "gemma3_text" else 1e-3  # llama.cpp's GELU is a table
        assert_close(lm.next_token_logprobs_sync(context), expected, tolerance)
        assert lm.byte_vocab == own.byte_vocab
        assert lm.tokenizer.encode("a 12 thin") == own.tokenizer.encode("a 12 thin")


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


def test_what_transformers_cannot_read_is_named(tmp_path):
    def unknown_tensor(writer):
        writer.add_tensor("blk.0.attn_sinks.weight", np.ones(4, dtype=np.float32))

    with pytest.warns(UserWarning, match="may not be its own"):
        AsyncTransformer.from_name(write(tmp_path / "a", "llama", {}, unknown_tensor)).cleanup()
    with pytest.raises(ValueError, match=r"'longrope' RoPE.*made from"):
        AsyncTransformer.from_name(write(tmp_path / "b", "llama", {}, scaled("longrope")))
    write(tmp_path / "c", "llama", {}, split_max_tensors=12)
    with pytest.raises(ValueError, match="split in several files"):
        AsyncTransformer.from_name(min((tmp_path / "c").glob("*.gguf")))
