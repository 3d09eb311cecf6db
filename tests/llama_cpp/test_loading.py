"""Files and options as people give them, and the clients."""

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

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncLlamaCppLM, MockAsyncLM, _loading

from ..support import Oracle, assert_close, save_adapter, tokens
from ..support.gguf_files import serve, write_byte_level
from ..support.gguf_writer import write_gguf
from ..support.models import build, tokenizer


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
    options["revision"] = hub_opts.pop("revision")
    load_model_by_name("someone/tiny", None, options).cleanup()


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("name", ["sha256-0a1b", "M.GGUF", "model.bin"])
def test_a_file_by_any_name_or_by_its_folder(file, tiny_oracle, tmp_path, name, kind):
    shutil.copy(file, tmp_path / name)
    shutil.copy(file.with_name("config.json"), tmp_path)
    for given in (tmp_path / name, tmp_path):
        with load_model_by_name(kind(given)) as lm:
            assert type(lm) is AsyncLlamaCppLM
            assert_close(lm.next_token_logprobs_sync([1, 2]), tiny_oracle.row([1, 2]))


def test_a_folder_means_its_one_model(tiny_model, tiny_oracle, tmp_path):
    write_gguf(tiny_model, tmp_path / "m.gguf", split_max_tensors=12)
    first, second = (part.rename(part.with_suffix(".GGUF")) for part in sorted(tmp_path.iterdir()))
    write_byte_level(tmp_path / "mmproj-f16.gguf")
    (tmp_path / "._m.gguf").touch()
    for kind in ("adapter", "imatrix"):
        write_byte_level(tmp_path / f"{kind}.gguf", edit=lambda w, k=kind: state_type(w, k))
    for name, options in ((tmp_path, {}), (second, {}), (tmp_path, {"gguf_file": second.name})):
        with load_model_by_name(name, llm_opts=options) as lm:
            assert_close(lm.next_token_logprobs_sync([1, 2]), tiny_oracle.row([1, 2]))
    with pytest.raises(ValueError, match="holds an adapter"):
        load_model_by_name(tmp_path / "adapter.gguf")
    renamed = shutil.copy(first, tmp_path / "other.gguf")
    with pytest.raises(ValueError, match=rf"gguf_file: {first.name}, other\.gguf$"):
        load_model_by_name(tmp_path)
    with pytest.raises(ValueError, match="found by name"):
        load_model_by_name(renamed)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        load_model_by_name(first)
    serve(write_byte_level(first)).cleanup()  # merged under its old name


def state_type(writer, kind):
    entries = writer.kv_data[0]
    writer.add_type(kind)
    writer.kv_data[0] = {"general.type": entries["general.type"]} | entries


def test_a_checkpoint_is_preferred_to_a_file_beside_it(tiny_model, file, tmp_path, monkeypatch):
    monkeypatch.setattr(_loading, "_default_backend", lambda: "mock")
    with load_model_by_name(tiny_model) as lm:
        assert type(lm) is MockAsyncLM
    shutil.copy(file, tmp_path)
    assert _loading._choose_backend(tmp_path, {"hf_opts": {"subfolder": "weights"}}) == "mock"
    assert _loading._choose_backend(tmp_path, {"hf_opts": {"gguf_file": file.name}}) == "hf"


def test_the_common_options(file, tiny_model, tmp_path):
    options = {"dtype": "auto", "trust_remote_code": True, "revision": "main", "n_ctx": 32}
    blob = shutil.copy(file, tmp_path / "blob")
    for name, more in ((blob, {}), (tiny_model, {"gguf_file": file.name, "tokenizer": tiny_model})):
        with load_model_by_name(name, None, options | more) as lm:
            assert (type(lm), lm.max_context_length) == (AsyncLlamaCppLM, 32)
    with pytest.raises(ValueError, match="leave dtype out"):
        load_model_by_name(blob, None, {"dtype": "float16"})


def test_the_default_backend_asks_for_no_absent_accelerator(monkeypatch):
    """torch 2.6 raises then."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.delattr(torch.accelerator, "current_accelerator")
    assert _loading._default_backend() == "hf"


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


def test_longrope_is_held_to_its_short_length_whatever_the_cache(tmp_path, rng):
    length = {"original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    model, context = build("phi3", rope_parameters=rope | length, **length), tokens(rng, 32)
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    file = write_gguf(tmp_path)
    for options in ({}, {"n_ctx": 1000}):
        with serve(file, **options) as lm:
            assert lm.max_context_length == 32
            assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))


def with_tensors(tensor, *names):
    def edit(writer):
        for name in names:
            del writer.tensors[0][f"blk.0.{name}.weight"]
            writer.add_tensor(f"blk.0.{name}.weight", tensor.numpy())

    return {"edit": edit}


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"edit": lambda writer: writer.add_string("llama.rope.scaling.type", "ntk")}, "rope_scal"),
        ({"expert_count": 4}, "n_expert_used"),
        ({"block_count": 1000}, "n_layer"),
        ({"rope_dimension_count": 16}, "n_rot"),
        (with_tensors(torch.ones(32).half(), "attn_norm"), "unsupported types.*f16"),
        (with_tensors(torch.ones(32, 32).double(), "attn_q"), "attn_q.weight is float64"),
    ],
)
def test_a_file_that_fails_an_assertion_raises(tmp_path, metadata, cause, capfd):
    with pytest.raises(ValueError, match=rf"m\.gguf.*{cause}"):
        serve(write_byte_level(tmp_path / "m.gguf", **metadata), n_threads=2)
    assert capfd.readouterr() == ("", "")
    with serve(write_byte_level(tmp_path / "good.gguf")) as lm:
        assert lm.next_token_logprobs_sync([1, 2]).isfinite().all()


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
