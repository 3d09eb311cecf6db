"""Keeps the loading of a model from changing the caller's process."""

import contextlib
from collections.abc import Iterator

import torch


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
