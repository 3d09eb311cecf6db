"""Finds a GGUF file, on disk or on the Hugging Face hub."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._front.checkpoint import locate

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def find_file(name: str, gguf_file: str | None, hub_opts: Mapping[str, Any]) -> Path:
    """`name` is a file, or else the folder or hub repository that holds `gguf_file`."""
    if gguf_file is None:
        path = Path(name).expanduser()
        if not path.is_file() and path.suffix.lower() != ".gguf":
            raise ValueError(
                f"{name!r} is not a GGUF file; for a folder or a hub repository, name the file "
                "in it with the option gguf_file"
            )
        return path
    if os.path.exists(place := locate(name)):
        return Path(place, gguf_file)
    from huggingface_hub import hf_hub_download

    first, *_ = [hf_hub_download(place, shard, **hub_opts) for shard in _shards(gguf_file)]
    return Path(first)


def check_file(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{str(path)!r} is not a GGUF file: it does not start with 'GGUF'")


def _shards(file: str) -> list[str]:
    """All the files of a model that is split in several. llama.cpp opens the first."""
    if (match := _SHARD.fullmatch(file)) is None:
        return [file]
    stem, count = match.groups()
    return [f"{stem}-{index:05}-of-{count}.gguf" for index in range(1, int(count) + 1)]
