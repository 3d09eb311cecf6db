"""Keeps vLLM from changing the caller's process, or from needing anything of its `__main__`."""

import asyncio
import contextlib
import importlib.machinery
import logging
import os
import sys
import threading
import types
from collections.abc import Iterator, Mapping

from ..._checkpoints.process_state import preserved_state, require_module
from .._mixins import PACKAGE
from .._stores import bound_stores

# How a launch reaches `_child`, besides `SCRATCH`: an environment variable and a file.
PARENT_PID = "GENLM_PARENT_PID"
CAUSES = "causes"  # in the scratch folder: one line per exception logged

_CHATTY_LOGGERS = ("vllm", "torch.utils.cpp_extension")
_one_at_a_time = threading.RLock()  # all that is borrowed here is process-wide


def require_vllm() -> None:
    require_module(
        "vllm",
        "vLLM is not installed. With a GPU, install this package's `vllm` extra "
        "(pip install '.[vllm]' in its repository); without one, a CPU build of vLLM. "
        "Or use backend='hf'.",
    )


@contextlib.contextmanager
def quiet_vllm() -> Iterator[None]:
    """Let vLLM log only errors, unless the user has set its level."""
    names = () if "VLLM_LOGGING_LEVEL" in os.environ else _CHATTY_LOGGERS
    unset = [logger for logger in map(logging.getLogger, names) if logger.level == logging.NOTSET]
    for logger in unset:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger in unset:
            logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def hosting_vllm(defaults: Mapping[str, str]) -> Iterator[None]:
    """Import and start vLLM inside this, with these defaults for environment variables."""
    forced = {
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork is unsafe once torch has been used
        PARENT_PID: str(os.getpid()),
    }
    quiet = {"VLLM_CONFIGURE_LOGGING": "0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if {"VLLM_LOGGING_LEVEL", "VLLM_LOGGING_CONFIG_PATH"} & os.environ.keys():
        quiet = {}
    with _one_at_a_time, preserved_state(), quiet_vllm(), _no_running_loop(), _stand_in_main():
        before = dict(os.environ)
        os.environ.update({"VLLM_NO_USAGE_STATS": "1", **quiet, **defaults, **before, **forced})
        try:
            with bound_stores(threading.current_thread()):
                yield
        finally:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


@contextlib.contextmanager
def _no_running_loop() -> Iterator[None]:
    """Hide the caller's running loop. `AsyncLLM` would bind to it, and must get ours later."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


class _StandInMain(types.ModuleType):
    """Replaces `__main__` during a launch, so that spawned processes import `_child` instead.

    The caller's other threads still find the real module's attributes on it.
    """

    def __init__(self, real: types.ModuleType) -> None:
        super().__init__("__main__")
        self.__spec__ = importlib.machinery.ModuleSpec(f"{PACKAGE}._child", None)
        self._real = real

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)


@contextlib.contextmanager
def _stand_in_main() -> Iterator[None]:
    real = sys.modules["__main__"]
    sys.modules["__main__"] = _StandInMain(real)
    try:
        yield
    finally:
        sys.modules["__main__"] = real
