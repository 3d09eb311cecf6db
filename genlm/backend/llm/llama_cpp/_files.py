"""Finds a GGUF file, on disk or on the Hugging Face hub."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._checkpoints.gguf.files import find_gguf, shard_names
from .._checkpoints.locating import locate


def find_file(name: str, gguf_file: str | None, hub_opts: Mapping[str, Any]) -> Path:
    """`name` is a file or a folder, or else the hub repository that holds `gguf_file`."""
    if path := find_gguf(name, gguf_file):
        return path
    place = locate(name)
    if gguf_file is None or Path(place).exists():
        raise ValueError(
            f"{name!r} is not a GGUF file; for a hub repository, or a folder that holds other "
            "weights too, name the file in it with the option gguf_file"
        )
    from huggingface_hub import hf_hub_download

    first, *_ = [hf_hub_download(place, shard, **hub_opts) for shard in shard_names(gguf_file)]
    return Path(first)
