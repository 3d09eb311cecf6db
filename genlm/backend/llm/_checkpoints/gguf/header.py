"""Reads the metadata of a GGUF file, and writes a file that has nothing else.

The `gguf` package takes many seconds over a large vocabulary, and llama.cpp's reader gives a token
only as far as its first zero byte.
"""

import contextlib
import mmap
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

_START = struct.Struct("<4sIQQ")  # the magic, the version, and the counts of tensors and entries
_LENGTH = struct.Struct("<Q")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    """A value, in which strings are `bytes`, and how the file stores it after its key."""

    value: Any
    stored: bytes


class TensorInfo(NamedTuple):
    name: str
    dimensions: int
    kind: int  # ggml's number for its type


def read_entries(path: Path) -> Iterator[tuple[str, Entry]]:
    """Each key and its entry, in the file's order.

    Raises:
        ValueError: If the metadata is damaged, or of another version than 2 or 3.
    """
    with _mapped(path) as data:
        _, version, _, count = _START.unpack_from(data)
        if version not in (2, 3):
            raise ValueError(f"its version reads {version}, and not 2 or 3")
        at = _START.size
        for _ in range(count):
            (key,), start = _read(data, at, _STRING, 1)
            (kind,) = struct.unpack_from("<I", data, start)
            (value,), at = _read(data, start + 4, kind, 1)
            yield key.decode(), Entry(value, data[start:at])


def read_tensor_infos(path: Path, entries: Mapping[str, Entry]) -> list[TensorInfo]:
    """The tensors that a file lists after its `entries`."""
    at, infos = len(without_tensors(entries)), []
    with _mapped(path) as data:
        for _ in range(_START.unpack_from(data)[2]):
            (name,), at = _read(data, at, _STRING, 1)
            (dimensions,) = struct.unpack_from("<I", data, at)
            rest = struct.Struct(f"<I{dimensions}QIQ")  # then the shape, the type and an offset
            infos.append(TensorInfo(name.decode(), dimensions, rest.unpack_from(data, at)[-2]))
            at += rest.size
    return infos


def string_array(strings: list[bytes]) -> Entry:
    head = struct.pack("<IIQ", _ARRAY, _STRING, len(strings))
    return Entry(strings, head + b"".join(map(_stored_string, strings)))


def without_tensors(entries: Mapping[str, Entry]) -> bytes:
    """The content of a GGUF file that has these entries and no tensors."""
    parts = (_stored_string(key.encode()) + entry.stored for key, entry in entries.items())
    return _START.pack(b"GGUF", 3, 0, len(entries)) + b"".join(parts)


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    """A file's content. An error in parsing it becomes one that names the file."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
    except (struct.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"could not read {str(path)!r}, which may be truncated or damaged: {error}"
        ) from error


def _stored_string(string: bytes) -> bytes:
    return _LENGTH.pack(len(string)) + string


def _read(data: mmap.mmap, at: int, kind: int, count: int) -> tuple[list[Any], int]:
    """`count` values of one kind, and where they end."""
    if kind in _NUMBERS:
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack_from(data, at)), at + layout.size
    values: list[Any] = []
    if kind == _STRING:
        size = len(data)
        for _ in range(count):
            start = at + 8
            if (at := start + _LENGTH.unpack_from(data, at)[0]) > size:
                raise ValueError("a string runs past the end")
            values.append(data[start:at])
    elif kind == _ARRAY:
        for _ in range(count):
            items, at = _read(data, at + 12, *struct.unpack_from("<IQ", data, at))
            values.append(items)
    else:
        raise ValueError(f"a value has the unknown type {kind}")
    return values, at
