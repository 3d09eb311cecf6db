"""Finds the tokens that end a model's text, and those that stand for its images and sounds."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The keys for tokens whose embeddings an encoder replaces, and not for those around them.
_PLACEHOLDER_KEY = re.compile(
    r"(image|video|audio|img_context|image_patch|im_patch|media_placeholder)(_token)?_(id|index)"
)
_MEDIA_NAME = re.compile("image|img|video|audio|vision|media", re.IGNORECASE)


def end_ids(*configs: object) -> set[int]:
    """The end tokens that any of these configs, tokenizers or dicts name."""
    ids: set[int] = set()
    for config in configs:
        for key in ("eos_token_id", "eos_token_ids"):
            found = config.get(key) if isinstance(config, dict) else getattr(config, key, None)
            ids.update([found] if isinstance(found, int) else found or ())
    return ids - {None}


def saved_end_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The end tokens that the configs in a tokenizer's folder name."""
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
    is_folder = name and Path(name).is_dir()
    path = Path(name, file) if is_folder else _from_hub(name, file, may_download)
    if path is None or not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"could not read {str(path)!r}: {error}") from error


def _from_hub(name: str, file: str, may_download: bool) -> Path | None:
    """The hub is asked only for a repository that has been used here, and a file that is new."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with contextlib.suppress(OSError, ValueError):  # no such file, no way there, or no such name
        found = try_to_load_from_cache(name, file)
        if found is None and may_download and try_to_load_from_cache(name, "tokenizer_config.json"):
            found = hf_hub_download(name, file)
        if isinstance(found, str):
            return Path(found)
    return None
