"""Finds the tokens that end a model's text, and those that stand for its images and sounds."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .locating import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The keys for tokens whose embeddings an encoder replaces, and not for those around them.
_PLACEHOLDER_KEY = re.compile(
    r"(image|video|audio|img_context|image_patch|im_patch|media_placeholder)(_token)?_(id|index)"
)
_NOTED_ENDS = "_genlm_ends"  # an attribute, so that copies of the tokenizer have it
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MEDIA_NAME = re.compile("image|img|video|audio|vision|media", re.IGNORECASE)


def end_ids(*configs: object) -> set[int]:
    """The end tokens that any of these configs, tokenizers or dicts name."""
    ids: set[int] = set()
    for config in configs:
        for key in ("eos_token_id", "eos_token_ids"):
            found = config.get(key) if isinstance(config, dict) else getattr(config, key, None)
            ids.update([found] if isinstance(found, int) else found or ())
    return ids - {None}


def is_models_own(tokenizer: PreTrainedTokenizerBase, model_name: str) -> bool:
    """Whether a tokenizer has this model's name, or was built from a GGUF file."""
    name = str(getattr(tokenizer, "name_or_path", ""))
    return bool(model_name) and (name == model_name or os.path.isfile(name))


def note_end_ids(tokenizer: PreTrainedTokenizerBase, ids: Collection[int]) -> None:
    """Have a model's own tokenizer carry its end tokens. Its name may not lead to the configs."""
    vars(tokenizer)[_NOTED_ENDS] = sorted(ids)


def saved_end_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The end tokens that were noted for a tokenizer, or that the configs in its folder name."""
    if (noted := getattr(tokenizer, _NOTED_ENDS, None)) is not None:
        return set(noted)
    files = "config.json", "generation_config.json"
    config, generation = (read_beside(tokenizer, file, may_download=True) for file in files)
    return end_ids(config, config.get("text_config"), generation)


def placeholder_ids(*configs: object) -> set[int]:
    """The tokens that stand for images, video or audio, in these configs, dicts or their parts."""
    ids: set[int] = set()
    for config in configs:
        settings = config if isinstance(config, dict) else getattr(config, "__dict__", {})
        for key, value in settings.items():
            if type(value) is int and _PLACEHOLDER_KEY.fullmatch(str(key)):
                ids.add(value)
            elif str(key).endswith("_config"):
                ids |= placeholder_ids(value)
    return ids


def with_tokenizers_placeholders(
    known: Collection[int], tokenizer: PreTrainedTokenizerBase
) -> set[int]:
    """These placeholders, and those that a tokenizer's folder or chat template tells of.

    A vision-language model may be loaded as its text part, and a GGUF file has no config. Gemma 3's
    template writes a token that no config calls a placeholder, and that its processor expands.
    """
    ids = {*known, *placeholder_ids(read_beside(tokenizer, "config.json"))}
    for kind in "image", "video", "audio":
        if ids.isdisjoint(written := _written_for(kind, tokenizer)):
            ids |= written
    return ids


def _written_for(kind: str, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The special tokens that the chat template puts in place of an image, a video or a sound."""
    if kind not in str(getattr(tokenizer, "chat_template", None)):
        return set()

    def render(*parts: dict[str, str]) -> str:
        message: Any = {"role": "user", "content": [*parts, {"type": "text", "text": "a"}]}
        return str(tokenizer.apply_chat_template([message], tokenize=False))

    try:
        plain, with_media = render(), render({"type": kind})
    except Exception:  # noqa: BLE001 - a template is a program, which may take only text
        return set()
    added = tokenizer.added_tokens_decoder.items()
    named = {
        i: str(token) for i, token in added if token.special and _MEDIA_NAME.search(str(token))
    }
    return {i for i, text in named.items() if text in with_media and text not in plain}


def read_beside(
    tokenizer: PreTrainedTokenizerBase, file: str, may_download: bool = False
) -> dict[str, Any]:
    """A JSON file of the folder or hub repository that a tokenizer came from; `{}` if none."""
    name = str(getattr(tokenizer, "name_or_path", ""))
    if not name:
        return {}
    path = Path(name, file) if Path(name).is_dir() else _from_hub(tokenizer, file, may_download)
    return read_json(path) if path and path.is_file() else {}


def _from_hub(tokenizer: PreTrainedTokenizerBase, file: str, may_download: bool) -> Path | None:
    """The hub is asked only for a repository that has been used here, and a file that is new.

    A tokenizer does not say which revision it is of. If `main` is not here, the latest one is used.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    name, settings = str(tokenizer.name_or_path), getattr(tokenizer, "init_kwargs", {})
    with contextlib.suppress(OSError, ValueError):  # no such file, no way there, or no such name
        is_used = isinstance(try_to_load_from_cache(name, _TOKENIZER_CONFIG), str)
        repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        others = [] if is_used else list(repository.glob(f"snapshots/*/{_TOKENIZER_CONFIG}"))
        latest = max(others, key=lambda path: path.lstat().st_mtime, default=None)
        revision = latest.parent.name if latest else None
        found = try_to_load_from_cache(name, file, revision=revision)
        is_used = is_used or bool(latest) or settings.get("is_local") is False  # in a `cache_dir`
        if found is None and may_download and is_used and not settings.get("local_files_only"):
            found = hf_hub_download(name, file, revision=revision)
        if isinstance(found, str):
            return Path(found)
    return None
