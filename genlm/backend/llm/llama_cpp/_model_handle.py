"""Loads GGUF files into llama.cpp, and frees them."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

import llama_cpp

from ._assertions import without_aborting
from ._log import take_errors


class ModelHandle:
    """A `llama_model`, which is freed by `close` or with this object.

    Args:
        files: The model's files, in order.
        path: What to call them in an error.
        overrides: Metadata that replaces the files' own.
        **fields: Those of `llama_model_params` to change.
    """

    def __init__(
        self, files: list[Path], path: Path, overrides: Mapping[str, float | str], **fields: object
    ) -> None:
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        for name, value in fields.items():
            setattr(params, name, value)
        params.kv_overrides = self._overrides = _as_array(overrides)
        names = (ctypes.c_char_p * len(files))(*map(os.fsencode, files))

        def load() -> None:
            self.pointer = llama_cpp.llama_model_load_from_splits(names, len(names), params)
            if not self.pointer:
                raise ValueError(
                    f"llama.cpp could not load {str(path)!r}, which may be truncated, damaged, too "
                    f"large or of a kind that it does not know: {take_errors()}"
                )
            self.close = weakref.finalize(self, llama_cpp.llama_model_free, self.pointer)
            self.close.atexit = False  # an engine may be running then

        without_aborting(load, path)


def _as_array(
    overrides: Mapping[str, float | str],
) -> "ctypes.Array[llama_cpp.llama_model_kv_override]":
    array = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()  # an empty key ends it
    for item, (key, value) in zip(array, overrides.items(), strict=False):
        item.key = key.encode()
        if isinstance(value, str):
            item.tag, item.value.val_str = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        elif isinstance(value, float):
            item.tag, item.value.val_f64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
        else:
            item.tag, item.value.val_i64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return array
