"""Finds a model's files, loads its tokenizer, and refuses what is not a causal language model."""

import os
import warnings
from pathlib import Path
from typing import Any

_VOCABULARY_FILES = ("tokenizer.*", "*vocab*", "*.model", "tekken*.json", "*.tiktoken", "*.gguf")


def locate(name: str | os.PathLike[str]) -> str:
    """A hub name as it is, or an existing path with `~` expanded."""
    given = os.fspath(name)
    path = os.path.expanduser(given)
    if os.path.exists(path) or "://" in given:
        return path
    if os.path.isabs(path) or given.startswith((".", "~")) or given.count("/") > 1:
        raise FileNotFoundError(f"the folder {path!r} does not exist")
    return given


def load_tokenizer(name: str | os.PathLike[str], **options: Any) -> Any:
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

    An encoder-decoder is refused, and so is an adapter's folder unless the backend
    `applies_adapter`. `options` say where the files are, as for `from_pretrained`.
    """
    from transformers import PreTrainedConfig

    _refuse_file(name)
    if not applies_adapter:
        _refuse_adapter(Path(name))
        if any(Path(name).glob("adapter_model.*")):
            warnings.warn(
                f"the adapter in {name!r} is not applied; register it with add_new_lora",
                stacklevel=3,
            )
    config, _ = PreTrainedConfig.get_config_dict(name, **options)
    if config.get("is_encoder_decoder"):
        raise ValueError(
            f"{name!r} is an encoder-decoder model ({config.get('model_type')}); "
            "only causal, decoder-only language models are supported"
        )
    return dict(config)


def end_ids(*configs: Any) -> set[int]:
    """The end tokens that any of these configs, tokenizers or dicts name."""
    ids: set[int] = set()
    for config in configs:
        for key in ("eos_token_id", "eos_token_ids"):
            found = config.get(key) if isinstance(config, dict) else getattr(config, key, None)
            ids.update([found] if isinstance(found, int) else found or ())
    return ids - {None}


def _refuse_file(name: str) -> None:
    if os.path.isfile(name):
        hint = ""
        if name.endswith(".gguf"):
            hint = "; for GGUF, use backend='llama_cpp'"
        raise ValueError(f"{name!r} is a file: give the model's folder{hint}")


def _refuse_adapter(folder: Path) -> None:
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise ValueError(
            f"{str(folder)!r} holds an adapter, not a model: load its base model, "
            "and give this folder to add_new_lora"
        )
