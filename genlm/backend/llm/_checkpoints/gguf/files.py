"""Finds the GGUF file that a name means on this machine, and the other files of a split model."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from .header import Entry, read_entries

_SHARD = re.compile(r"(.*)-\d{5}(-of-(\d{5})(?:\.gguf)?)", re.IGNORECASE)
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".npz")


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Whether `name` is a GGUF file, or a folder whose only weights are in GGUF files."""
    return bool(_candidates(_expanded(name)))


def find_gguf(name: str | os.PathLike[str], gguf_file: str | None = None) -> Path | None:
    """The GGUF file that `name` means, or the first of a split model's files.

    `name` is a file, which may be called anything, or a folder. A folder means `gguf_file` if that
    is given, and otherwise its only GGUF model. Links are not followed, as the files of a split
    model are found by name.

    Returns:
        None for anything else, such as a hub repository or a folder with a transformers checkpoint.

    Raises:
        FileNotFoundError: If the file does not exist.
        ValueError: If it is not GGUF, or if the folder holds several models.
    """
    path = _expanded(name)
    if gguf_file is None or os.path.isfile(path):
        files = _candidates(path)
    else:
        files = [path / gguf_file] if os.path.isdir(path) else []
    if not files:
        return None
    models = sorted(set(map(_first_shard, files)))
    if len(models) > 1:
        raise ValueError(
            f"{str(path)!r} holds several GGUF models; name one, as a path or with the option "
            f"gguf_file: {', '.join(model.name for model in models)}"
        )
    if not _starts_as_gguf(first := models[0]):
        raise ValueError(f"{str(first)!r} is not a GGUF file: it does not start with 'GGUF'")
    return first


def describe_non_model(entries: Iterable[tuple[str, Entry]]) -> str | None:
    """What a GGUF file holds, if its metadata says that this is not a model."""
    general = itertools.takewhile(lambda item: item[0].startswith("general."), entries)
    values = {key: entry.value for key, entry in general}
    if values.get("general.architecture") == b"clip":
        return "a multimodal projector (mmproj)"
    if values.get("general.type") == b"adapter":
        return "an adapter"
    return "an importance matrix" if values.get("general.type") == b"imatrix" else None


def shard_names(file: str) -> list[str]:
    """The names of all of a model's files, in order, given the name of any of them."""
    if (match := _SHARD.fullmatch(file)) is None:
        return [file]
    stem, ending, count = match.groups()
    return [f"{stem}-{index:05}{ending}" for index in range(1, int(count) + 1)] or [file]


def _expanded(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))


def _candidates(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path] if _is_gguf_file(path) else []
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    if any(file.suffix in _CHECKPOINT_SUFFIXES and not _starts_as_gguf(file) for file in files):
        return []
    files = [file for file in files if file.suffix.lower() == ".gguf"] or files
    files = [file for file in files if _is_gguf_file(file)]
    return [file for file in files if not _is_companion(file)] or files


def _is_companion(path: Path) -> bool:
    """Whether a file is one of those that are published beside a model."""
    with contextlib.suppress(ValueError):  # loading will say that it is damaged
        return "mmproj" in path.name.lower() or bool(describe_non_model(read_entries(path)))
    return False


def _first_shard(path: Path) -> Path:
    return path.with_name(shard_names(path.name)[0])


def _is_gguf_file(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" or (os.path.isfile(path) and _starts_as_gguf(path))


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
