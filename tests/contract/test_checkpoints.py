"""Folders, paths and options as people give them, on every backend with weights."""

import copy
import json
import random
import shutil
import threading

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from genlm.backend import load_model_by_name
from genlm.backend.llm import EngineStartError

from ..support import (
    Oracle,
    assert_close,
    load_plain,
    make_tokenizer,
    save_adapter,
    save_tiny_model,
    tokens,
)
from ..support.backends import OPTIONS, loading_weights
from ..support.models import SMALL, build, exercise

in_process = pytest.mark.parametrize("backend", ["hf", "mlx"])


@loading_weights
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "llama"])
@pytest.mark.parametrize("with_config", [False, True])
def test_a_folder_without_a_tokenizer_is_refused(backend, family, with_config, tmp_path):
    build(family, head_dim=16).save_pretrained(tmp_path)
    if with_config:
        (tmp_path / "tokenizer_config.json").write_text("{}")
    with pytest.raises(ValueError, match="tokenizer files"):
        load_model_by_name(tmp_path, backend)


@loading_weights
def test_weights_that_do_not_match_are_refused(backend, tmp_path):
    file = tmp_path / "model.safetensors"
    save_tiny_model(tmp_path)
    save_file({k: v.clone() for k, v in load_file(file).items() if "1.mlp.up" not in k}, file)
    with pytest.raises((ValueError, EngineStartError), match=r"layers\.1\.mlp\.(gate_)?up_proj"):
        load_model_by_name(tmp_path, backend, OPTIONS[backend])


@loading_weights
def test_what_is_not_a_models_folder_is_named(backend, tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path / "lora", seed=0)
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    transformers.CLIPConfig().save_pretrained(tmp_path / "clip")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    peft.get_peft_model(load_plain(tiny_model), prompt).save_pretrained(tmp_path / "prompt")
    make_tokenizer().save_pretrained(tmp_path / "prompt")
    shutil.copytree(tiny_model, tmp_path / "pickled", ignore=shutil.ignore_patterns("model.*"))
    for file in ("model.pt", "pickled/pytorch_model.bin"):
        torch.save(build(), tmp_path / file)
    for name, message in {
        "mistyped": "does not exist",
        "lora": "add_new_lora",
        "t5": "encoder-decoder",
        "vit": "does not predict the next token",
        "clip": "does not predict the next token",
        "prompt": "PROMPT_TUNING.*AutoPeftModelForCausalLM",
        "model.pt": "pickled.*save_pretrained",
        "pickled": "pickled.*save_pretrained",
    }.items():
        with pytest.raises((ValueError, OSError, EngineStartError), match=message):
            load_model_by_name(tmp_path / name, backend)


@pytest.mark.parametrize("backend", ["mlx", "mock", "vllm"])
def test_a_gguf_file_is_told_its_backends(backend, tiny_model):
    with pytest.raises(ValueError, match=r"'hf' and .*'llama_cpp'"):
        load_model_by_name(f"{tiny_model}/model.gguf", backend)


def test_pickled_weights_load_on_transformers_and_are_named_on_mlx(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "m", ignore=shutil.ignore_patterns("model.*"))
    torch.save(load_plain(tiny_model).state_dict(), folder / "pytorch_model.bin")
    load_model_by_name(folder, "hf").cleanup()
    with pytest.raises(FileNotFoundError, match=r"pickled.*backend='hf'"):
        load_model_by_name(folder, "mlx")


MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
SMALL_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
SMALL_VIT |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 64}


@in_process
@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llava", {"model_type": "llama"}),
        ("qwen2_5_vl", {"rope_parameters": MROPE}),
        ("qwen3_vl", {"rope_parameters": MROPE, "head_dim": 16}),
    ],
)
def test_a_vision_language_model_gives_its_rows_for_text(backend, family, text, tmp_path, rng):
    parts = copy.deepcopy({"text_config": SMALL | text, "vision_config": SMALL_VIT})
    config = transformers.AutoConfig.for_model(family, **parts)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with load_model_by_name(tmp_path, backend) as lm:
        exercise(lm, Oracle(model, len(lm.byte_vocab)), rng)


@in_process
def test_a_head_that_was_trained_apart_is_kept_though_the_config_ties_it(backend, tmp_path, rng):
    model, context = load_plain(save_tiny_model(tmp_path)), tokens(rng, 9)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path)
    with load_model_by_name(tmp_path, backend) as lm:
        assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))


@loading_weights
def test_a_byte_level_tokenizer_labelled_as_llamas(backend, tmp_path):
    save_tiny_model(tmp_path)
    config = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if "Llama" in type(transformers.AutoTokenizer.from_pretrained(tmp_path)).__name__:
        with pytest.raises(ValueError, match="set tokenizer_class to 'PreTrainedTokenizerFast'"):
            load_model_by_name(tmp_path, backend)
    else:  # newer versions of transformers see through the label
        with load_model_by_name(tmp_path, "mock") as lm:
            assert lm.tokenizer.encode(" the rain") == make_tokenizer().encode(" the rain")


@pytest.mark.parametrize("name", ["device_map", "token"])
@pytest.mark.parametrize("backend", ["hf", "llama_cpp", "mlx", "mock", "vllm"])
def test_a_misplaced_option_is_told_its_place(backend, tiny_model, name):
    with pytest.raises(TypeError, match=f"{name}.*hf_opts.*engine_opts.*mlx_opts"):
        load_model_by_name(tiny_model, backend, {name: "main"})


@in_process
def test_a_home_folder(backend, tiny_model, tiny_oracle, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    with load_model_by_name("~/model", backend) as lm:
        assert_close(lm.next_token_logprobs_sync([1, 2]), tiny_oracle.row([1, 2]))


@in_process
def test_yarn_gives_its_real_length(backend, tmp_path, rng):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    save_tiny_model(tmp_path, max_position_embeddings=64, rope_parameters=rope)
    with load_model_by_name(tmp_path, backend) as lm:
        assert lm.max_context_length == 256
        context = tokens(rng, lm.max_context_length)
        assert_close(
            lm.next_token_logprobs_sync(context), Oracle(load_plain(tmp_path)).row(context)
        )


@in_process
def test_loading_neither_rewinds_nor_advances_another_threads_draws(backend, tiny_model):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)

    seed()
    draws, models = [], []
    loader = threading.Thread(target=lambda: models.append(load_model_by_name(tiny_model, backend)))
    loader.start()
    while loader.is_alive():
        draws.append(draw())
        loader.join(0.001)
    draws.append(draw())
    models[0].cleanup()
    seed()
    assert draws == [draw() for _ in draws]
