"""Turns a failed assertion in llama.cpp, while it sets a model up, into an exception.

llama.cpp checks much of a file with assertions, which call a handler and then abort the process.
So such a call is made on a thread of its own, and there the handler never returns. That thread, and
what llama.cpp had allocated on it, stay until the process ends.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from llama_cpp.llama_cpp import _lib

from ._log import captured_log

T = TypeVar("T")
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
# The package holds several copies of ggml. Except on Windows, ask llama.cpp for the one it uses.
_ggml = ctypes.CDLL(str(Path(_lib._name).with_name("ggml-base.dll"))) if os.name == "nt" else _lib
_set_handler = _ggml["ggml_set_abort_callback"]
_set_handler.argtypes, _set_handler.restype = [_Handler], _Handler
_thread = threading.local()
_one_at_a_time = threading.Lock()  # the handler is the whole process's


def without_aborting(call: Callable[[], T], path: Path) -> T:
    """Return `call()`, or raise `ValueError` if it fails an assertion about the file `path`."""
    outcome: Future[T] = Future()

    def run() -> None:
        _thread.outcome, _thread.path = outcome, path
        try:
            with captured_log():
                outcome.set_result(call())
        except BaseException as error:  # noqa: BLE001 - raised again in the caller
            outcome.set_exception(error)

    with _one_at_a_time:
        previous = _set_handler(_on_abort)
        try:
            threading.Thread(target=run, name="genlm-llama-cpp-loader", daemon=True).start()
            try:
                return outcome.result()
            finally:
                wait([outcome])  # after a Ctrl-C, the call still uses what the caller will free
        finally:
            _set_handler(previous)


@_Handler
def _on_abort(message: bytes) -> None:
    text = message.decode(errors="replace")
    if not hasattr(_thread, "outcome"):
        print(text, file=sys.stderr, flush=True)
        return
    place, separator, condition = text.partition(": ")
    _thread.outcome.set_exception(
        ValueError(
            f"llama.cpp cannot run {str(_thread.path)!r}, whose metadata or tensors fail one of "
            f"its checks: {Path(place).name}{separator}{condition}"
        )
    )
    threading.Event().wait()
