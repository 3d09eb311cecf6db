"""The options that every backend takes, outside its own group of options."""

import json

import pytest
import torch
import transformers

from genlm.backend import load_model_by_name

from ..support import COMMITS, PYTHIA, assert_close, make_tokenizer, save_tiny_model, tokens
from ..support.backends import OPTIONS
from ..support.gguf_writer import write_gguf
from ..support.models import build
from ..support.serving import serving

by_name = pytest.mark.parametrize("backend", ["hf", "llama_cpp", "mlx", "mock", "vllm"])
CODE = """
from transformers import PreTrainedTokenizerFast

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""


def assert_limit(lm, limit, rng):
    assert lm.max_context_length == limit
    lm.next_token_logprobs_sync(tokens(rng, limit))
    with pytest.raises(ValueError, match=rf"max_context_length \({limit}\)"):
        lm.next_token_logprobs_sync(tokens(rng, limit + 1))
    assert len(lm.generate_sync(tokens(rng, limit - 2), 9, stop_ids=[]).token_ids) == 3


@by_name
def test_all_four_on_each_backend(backend, tiny_model, tmp_path, rng, monkeypatch):
    """The tokenizer has code of its own, so it loads as that class only with trust."""
    folder = save_tiny_model(tmp_path)
    (tmp_path / "own.py").write_text(CODE)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )
    dtype = "float32" if backend in ("llama_cpp", "mock") else "bfloat16"
    options = {"dtype": getattr(torch, dtype), "revision": "main", "trust_remote_code": True}
    if backend == "llama_cpp":
        folder, options["tokenizer"] = f"{tiny_model}/model.gguf", folder
    with load_model_by_name(folder, backend, options | {"max_context_length": 20}) as lm:
        assert f"dtype={dtype}" in repr(lm) and type(lm.tokenizer).__name__ == "OwnTokenizer"
        assert_limit(lm, 20, rng)


@pytest.mark.parametrize("backend", ["hf", "mlx", "mock", "vllm"])
def test_a_revision_is_asked_of_the_hub(backend, monkeypatch):
    class Asked(Exception):
        pass

    def ask(name, **options):
        raise Asked(options["revision"])

    monkeypatch.setattr(transformers.PreTrainedConfig, "get_config_dict", ask)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", ask)
    with pytest.raises(Asked, match=COMMITS[PYTHIA]):
        load_model_by_name(PYTHIA, backend, {"revision": COMMITS[PYTHIA]})


@by_name
def test_bad_values_are_refused_before_loading(backend):
    for name, value in {"dtype": "int8", "max_context_length": 0}.items():
        with pytest.raises(ValueError, match=name):
            load_model_by_name("./absent", backend, {name: value})
    for name, value in {"revision": 7, "trust_remote_code": "no"}.items():
        with pytest.raises(TypeError, match=name):
            load_model_by_name("./absent", backend, {name: value})


@pytest.mark.parametrize("backend", ["hf", "llama_cpp", "mlx"])
def test_a_length_past_the_models_is_cut(backend, tiny_model):
    with pytest.warns(UserWarning, match="cut from 9999 to 320"):
        lm = load_model_by_name(
            tiny_model, backend, OPTIONS[backend] | {"max_context_length": 9999}
        )
    with lm:
        assert lm.max_context_length == 320


def test_a_length_raises_llama_cpps_default(tmp_path):
    write_gguf(save_tiny_model(tmp_path, max_position_embeddings=20000))
    options = OPTIONS["llama_cpp"] | {"max_context_length": 10000}
    with load_model_by_name(tmp_path, "llama_cpp", options) as lm:
        assert lm.max_context_length == 10000


@pytest.mark.parametrize("backend", ["hf", "mlx"])
def test_auto_keeps_the_checkpoints_dtype(backend, tmp_path):
    build().bfloat16().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    for given, dtype in (None, "float32"), ("auto", "bfloat16"), ("half", "float16"):
        with load_model_by_name(tmp_path, backend, {"dtype": given}) as lm:
            assert f"dtype={dtype}" in repr(lm)


def test_a_backends_own_group_must_agree(tiny_model):
    options = {"dtype": "float32", "hf_opts": {"torch_dtype": "float"}}
    load_model_by_name(tiny_model, "hf", options).cleanup()
    with pytest.raises(ValueError, match=r"dtype is 'bfloat16', but 'float32' in hf_opts"):
        load_model_by_name(tiny_model, "hf", options | {"dtype": "bfloat16"})


def test_a_server_and_its_clients_each_have_a_limit(tiny_model, tiny_oracle, rng):
    options = {"dtype": "float", "trust_remote_code": True, "max_context_length": 10}
    with load_model_by_name(tiny_model, "hf", {"max_context_length": 20}) as lm, serving(lm) as s:
        with load_model_by_name(s.address) as client:
            assert_limit(client, 20, rng)
        with load_model_by_name(s.address, None, options) as client:
            assert_limit(client, 10, rng)
            assert_close(client.next_token_logprobs_sync([1]), tiny_oracle.row([1]))
        with pytest.raises(ValueError, match="in float32, and not in bfloat16"):
            load_model_by_name(s.address, None, {"dtype": "bfloat16"})
        with pytest.raises(ValueError, match="'revision' may ask for another model"):
            load_model_by_name(s.address, None, {"revision": "step1000"})
