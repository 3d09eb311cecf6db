"""Checks the caller's process before a model is loaded, and keeps the loading from changing it."""

import contextlib
import importlib.util
from collections.abc import Iterator

import torch


def require_module(name: str, advice: str) -> None:
    """Raise `ImportError` if a module is not installed. A broken one raises its own error later."""
    if importlib.util.find_spec(name) is None:
        raise ImportError(advice)


@contextlib.contextmanager
def preserved_state() -> Iterator[None]:
    """Put back torch's thread count.

    Loading must not draw from the global random generators at all: putting those back would make
    other threads repeat their draws.
    """
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
