"""Sends llama.cpp's output to `logging`, on the threads that work for this library."""

import contextlib
import ctypes
import logging
import threading
from collections import deque
from collections.abc import Iterator

import llama_cpp

_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_log = logging.getLogger("genlm.backend.llama_cpp")
_thread = threading.local()


@contextlib.contextmanager
def captured_log() -> Iterator[None]:
    """Log this thread's messages at the debug level, and keep its errors for `take_errors`."""
    _thread.errors = deque(maxlen=4)
    try:
        yield
    finally:
        del _thread.errors


def take_errors() -> str:
    """The errors that llama.cpp has last reported on this thread."""
    errors = "; ".join(_thread.errors)
    _thread.errors.clear()
    return errors or "it gave no reason"


@llama_cpp.llama_log_callback
def _receive(level: int, text: bytes, _: int | None) -> None:
    if not hasattr(_thread, "errors"):
        if _previous:
            _previous(level, text, _previous_data)
        return
    message = " ".join(text.decode(errors="replace").split())
    _log.debug("%s", message)
    if level == _ERROR:
        _thread.errors.append(message)


# llama.cpp has one callback for the process, which the user's own models need too.
_previous, _previous_data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
llama_cpp.llama_log_get(ctypes.byref(_previous), ctypes.byref(_previous_data))
llama_cpp.llama_log_set(_receive, None)
