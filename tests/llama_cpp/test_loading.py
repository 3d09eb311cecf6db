"""Files, tokenizers and options as people give them, and the clients."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

import llamppl
import pytest
import torch
from genlm.bytes import BeamParams, ByteBeamState
from genlm.control import AWRS, BoolFSA, PromptedLLM
from transformers import AutoTokenizer

from benchmarks.gguf_writer import write_gguf
from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncLlamaCppLM

from ..support import GPT2, WIDTH, assert_close, pinned, save_adapter, tokens
from .models import serve


@pytest.fixture
def file(tiny_model):
    return Path(tiny_model, "model.gguf")


def test_a_file_picks_the_backend_and_loads_quietly(file, tiny_oracle, capfd, caplog):
    with caplog.at_level(logging.DEBUG, "genlm.backend"), load_model_by_name(file) as lm:
        assert type(lm) is AsyncLlamaCppLM
        assert_close(lm.next_token_logprobs_sync([1, 2]), tiny_oracle.row([1, 2]))
    assert capfd.readouterr() == ("", "")
    assert "n_seq_max" in caplog.text


def test_a_split_model_in_a_hub_repository(tiny_model, tiny_oracle, tmp_path):
    commit = "0" * 40
    folder = tmp_path / "models--someone--tiny" / "snapshots" / commit
    folder.mkdir(parents=True)
    write_gguf(tiny_model, folder / "tiny.gguf", split_max_tensors=12)
    hub_opts = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    options = {"gguf_file": "tiny-00001-of-00002.gguf", "hub_opts": hub_opts}
    with load_model_by_name("someone/tiny", llm_opts=options) as lm:
        assert_close(lm.next_token_logprobs_sync([1, 2]), tiny_oracle.row([1, 2]))


@pytest.mark.parametrize(
    ("kind", "dtype", "most"), [("F16", "float16", 0.01), ("Q8_0", "Q8_0", 0.1)]
)
def test_narrow_weights_stay_narrow(tiny_model, tiny_oracle, tmp_path, kind, dtype, most, rng):
    with serve(write_gguf(tiny_model, tmp_path / "m.gguf", kind)) as lm:
        assert f"dtype={dtype}" in repr(lm)
        context = tokens(rng, 40)
        rows = torch.stack([lm.next_token_logprobs_sync(context[: n + 1]) for n in range(40)])
    assert most / 100 < (rows - tiny_oracle.rows(context)).abs().mean() < most


def test_a_damaged_file_is_named(file, tmp_path, capfd):
    data, damaged = file.read_bytes(), tmp_path / "m.gguf"
    sizes = [*range(0, 200, 3), *range(200, 20_000, 397), len(data) // 2, len(data) - 64]
    junk = [b"<html>" * 99, b"GGUF" + b"\xff" * 999, data[:4] + b"\x63" + data[5:]]
    for content in [*(data[:size] for size in sizes), *junk]:
        damaged.write_bytes(content)
        with pytest.raises(ValueError, match=r"m\.gguf.*(truncated|not a GGUF file)"):
            load_model_by_name(damaged)
    assert capfd.readouterr() == ("", "")


def test_what_is_not_a_causal_models_file_is_named(tiny_model, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        load_model_by_name(tmp_path / "absent.gguf")
    with pytest.raises(ValueError, match="gguf_file"):
        load_model_by_name(tiny_model, "llama_cpp")
    encoder = write_gguf(
        tiny_model, tmp_path / "m.gguf", edit=lambda w: w.add_causal_attention(False)
    )
    with pytest.raises(ValueError, match="only causal"):
        load_model_by_name(encoder)


@pytest.mark.parametrize(
    "options",
    [{"n_ctx": 0}, {"n_ctx": 2**32}, {"n_seq_max": 257}, {"n_threads": 0}, {"kv_dtype": "q4"}],
    ids=str,
)
def test_a_bad_option_is_named(file, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        serve(file, **options)


def test_the_smallest_options(file, tiny_oracle):
    with serve(file, n_ctx=2, n_threads=2, n_gpu_layers=0, prefill_step_size=1) as lm:
        for context in ([1, 2], [1, 3], [4]):
            assert_close(lm.next_token_logprobs_sync(context), tiny_oracle.row(context))


def test_longrope_is_held_to_its_short_length(tiny_model, tmp_path):
    def edit(writer):
        writer.add_rope_scaling_orig_ctx_len(256)

    file = write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)
    with serve(file) as lm:
        assert lm.max_context_length == 256
    with pytest.warns(UserWarning, match="RoPE"), serve(file, n_ctx=300) as lm:
        assert lm.max_context_length == 300


def test_the_tokenizer_comes_from_the_file_alone(tiny_model, tmp_path):
    def edit(writer):
        writer.add_add_bos_token(True)
        writer.add_chat_template("{{ messages[0].content }}!")
        writer.add_eot_token_id(7)

    shutil.copy(Path(pinned(GPT2), "tokenizer.json"), tmp_path)
    original, text = AutoTokenizer.from_pretrained(tiny_model), "the  tide's out, café<|end|>"
    with serve(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)) as lm:
        built = lm.tokenizer
        assert sorted(lm._engine.end_ids) == [0, 7]
    assert len(built) == WIDTH
    assert built.encode(text) == [0, *original.encode(text)]
    assert built.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"


def test_a_special_token_outside_the_byte_alphabet_keeps_its_id(tiny_model, tmp_path):
    def edit(writer):
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[0] = "<▁end▁>"

    with serve(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)) as lm:
        assert (lm.tokenizer.eos_token_id, len(lm.byte_vocab)) == (0, WIDTH)
        assert lm.byte_vocab[0] == "<▁end▁>".encode()


def test_a_tokenizer_that_splits_otherwise_than_llama_cpp_is_warned_of(tiny_model, tmp_path):
    def edit(writer):
        writer.kv_data[0]["tokenizer.ggml.pre"].value = "smollm"  # which keeps digits apart
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[WIDTH - 1] = "20"
        writer.kv_data[0]["tokenizer.ggml.merges"].value[-1] = "2 0"

    with pytest.warns(UserWarning, match="splits some text otherwise"):
        serve(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)).cleanup()


def test_a_named_tokenizer_must_be_the_models(file, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    with serve(file, tokenizer=tokenizer) as lm:
        assert lm.tokenizer is tokenizer
    with serve(file, tokenizer=tiny_model) as lm:
        assert lm.tokenizer.name_or_path == tiny_model
    with pytest.raises(ValueError, match="does not belong"):
        serve(file, tokenizer=pinned(GPT2))


def test_adapters_and_new_weights_are_refused(shared, tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path, seed=0)
    with pytest.raises(ValueError, match="Merge the adapter"):
        shared("llama_cpp").add_new_lora(tmp_path)
    with pytest.raises(ValueError, match="no weights that can be updated"):
        shared("llama_cpp").update_weights(tiny_model)


async def test_the_clients(shared):
    lm = shared("llama_cpp")
    llm = PromptedLLM(lm)
    llm.set_prompt_from_str("the")
    sampler = AWRS(llm, BoolFSA.from_regex(" (yes|no)").coerce(llm, f=b"".join), seed=0)
    sequences = await sampler.smc(n_particles=4, ess_threshold=0.5, max_tokens=8)
    assert {" yes", " no"} >= set(sequences.decoded_posterior) != set()
    beam = await ByteBeamState.initial(lm, BeamParams(K=3))
    try:
        beam = await beam.prefill(b"the")
        assert -20 < (await beam.logp_next())[ord(" ")] < 0
    finally:
        await beam.cleanup()
    with pytest.raises(ValueError, match="Unknown model type"):
        llamppl.CachedCausalLM(lm)


def test_the_engine_is_imported_on_use_and_an_open_model_lets_the_process_exit(file):
    program = f"""
import sys, pytest
from genlm.backend import load_model_by_name
assert "llama_cpp" not in sys.modules
sys.modules["llama_cpp"] = None
with pytest.raises(ImportError, match="genlm-backend.llama-cpp"):
    load_model_by_name({str(file)!r})
del sys.modules["llama_cpp"]
lm = load_model_by_name({str(file)!r})
lm.next_token_logprobs_sync([1])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
