"""Keeps the loading of a model from changing the caller's process."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def preserved_state() -> Iterator[None]:
    """Put back the global random generators and torch's thread count."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
