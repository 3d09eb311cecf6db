"""Finds a model's files, loads its tokenizer, and refuses what is not a causal language model."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import torch

from .gguf.files import is_gguf

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt")
_SAVE_AGAIN = (
    "load it yourself, and write a folder with the model's and tokenizer's save_pretrained"
)
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_VOCABULARY_FILES = ("tokenizer.*", "*vocab*", "*.model", "tekken*.json", "*.tiktoken", "*.gguf")


def locate(name: str | os.PathLike[str]) -> str:
    """A hub name as it is, or an existing path with `~` expanded."""
    given = os.fspath(name)
    if given.lower().startswith(("ws://", "wss://")):  # a hub's error would quote its token
        raise ValueError("that is a server's address; give it to load_model_by_name")
    path = os.path.expanduser(given)
    if os.path.exists(path) or "://" in given:
        return path
    if os.path.isabs(path) or given.startswith((".", "~")) or given.count("/") > 1:
        raise FileNotFoundError(f"the folder {path!r} does not exist")
    return given


def read_json(file: Path) -> dict[str, Any]:
    """A config or an index. Raises `ValueError` if it can't be read."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"could not read {str(file)!r}: {error}") from error


def load_tokenizer(name: str | os.PathLike[str], **options: Any) -> PreTrainedTokenizerBase:
    """A model's tokenizer. `options` are for `AutoTokenizer.from_pretrained`."""
    from transformers import AutoTokenizer

    name = locate(name)
    _refuse_file(name)
    folder = Path(name, options.get("subfolder") or "")
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        _refuse_adapter(folder)
        if not (folder / "tokenizer_config.json").is_file():  # all that a tokenizer of bytes has
            raise ValueError(
                f"{str(folder)!r} has no tokenizer files, such as tokenizer.json; "
                "add them with the tokenizer's save_pretrained"
            )
    try:
        return AutoTokenizer.from_pretrained(name, **options)
    except ValueError as error:
        raise ValueError(f"could not load the tokenizer files of {name!r}: {error}") from error


def check_model(name: str, *, applies_adapter: bool = False, **options: Any) -> dict[str, Any]:
    """Check a model, and return its config as saved.

    What is not a causal language model is refused, and so is a folder with only a LoRA adapter,
    unless the backend `applies_adapter`. `options` are `from_pretrained`'s, for finding files.
    """
    from transformers import PreTrainedConfig

    _refuse_file(name)
    if is_gguf(name):
        raise ValueError(_gguf_advice(name))
    folder = Path(name, options.get("subfolder") or "")
    _refuse_pickle(folder)
    if applies_adapter:
        _refuse_learned_prompt(folder)
    else:
        _refuse_adapter(Path(name))
    config, _ = PreTrainedConfig.get_config_dict(name, **options)
    if config.get("is_encoder_decoder"):
        raise ValueError(
            f"{name!r} is an encoder-decoder model ({config.get('model_type')}); "
            "only causal, decoder-only language models are supported"
        )
    if _is_not_a_language_model(config):
        raise ValueError(
            f"{name!r} is a {config['model_type']!r} model, which does not predict the next token "
            "of a text; only causal language models are supported, with or without a vision encoder"
        )
    return dict(config)


def _refuse_file(name: str) -> None:
    if os.path.isfile(name):
        if is_gguf(name):
            raise ValueError(_gguf_advice(name))
        if name.endswith(_PICKLE_SUFFIXES) and not Path(name).with_name("config.json").is_file():
            raise ValueError(f"{name!r} is a pickled file, not a model's folder; {_SAVE_AGAIN}")
        _refuse_pickle(Path(name).parent)
        raise ValueError(f"{name!r} is a file: give the model's folder")


def _gguf_advice(name: str) -> str:
    return f"{name!r} is a GGUF model, which only backend='hf' and backend='llama_cpp' load"


def _refuse_pickle(folder: Path) -> None:
    """Refuse a folder whose weights are what `torch.save(model)` writes. Nothing is unpickled."""
    if not folder.is_dir() or any(folder.glob("*.safetensors")):
        return
    files = [file for file in sorted(folder.iterdir()) if file.suffix in _PICKLE_SUFFIXES]
    named = [file for file in files if file.name.startswith("pytorch_model")]
    for file in filter(zipfile.is_zipfile, named or files):
        with contextlib.suppress(RuntimeError, ValueError, UnpicklingError):
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            if any(each.startswith("torch.nn.modules.") for each in classes):
                break
    else:
        return
    raise ValueError(f"{str(file)!r} is a whole pickled model, not its weights; {_SAVE_AGAIN}")


def _is_not_a_language_model(config: dict[str, Any]) -> bool:
    """Whether transformers knows the family, and as one that writes no text, such as ViT."""
    from transformers.models.auto import CONFIG_MAPPING, modeling_auto

    family = config.get("model_type")
    return (
        family in CONFIG_MAPPING
        and family not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and family not in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
        and "auto_map" not in config
        and not any(each.endswith(_GENERATIVE) for each in config.get("architectures") or ())
    )


def _refuse_learned_prompt(folder: Path) -> None:
    file = folder / "adapter_config.json"
    if file.is_file() and "num_virtual_tokens" in (config := read_json(file)):
        raise ValueError(
            f"{str(folder)!r} holds a {config.get('peft_type')} adapter, which is a learned prompt "
            "and not LoRA: load it with peft's AutoPeftModelForCausalLM.from_pretrained, and pass "
            "that model to AsyncTransformer"
        )


def _refuse_adapter(folder: Path) -> None:
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        _refuse_learned_prompt(folder)
        raise ValueError(
            f"{str(folder)!r} holds an adapter, not a model: load its base model, "
            "and give this folder to add_new_lora"
        )
