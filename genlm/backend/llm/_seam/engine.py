"""The seam between what all backends share and what each does its own way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .jobs import Answer, Job


@dataclass
class Work:
    """Running totals, written by the engine's thread before it finishes a wave."""

    forward_steps: int = 0
    tokens_computed: int = 0
    tokens_reused: int = 0


@dataclass
class Wave:
    """The distinct queries that were waiting together, as jobs."""

    jobs: list[Job]
    size: int  # the number of reads; their indices are range(size)
    # Called once, with an outcome per read. The arrays are lent until `recall` is called.
    finish: Callable[[Sequence[Answer | Exception]], None]
    # Makes the row cache copy what it was lent, so an engine calls it when no caller has to wait.
    recall: Callable[[], None]

    def fail(self, error: Exception) -> None:
        self.finish([error] * self.size)


class Engine(ABC):
    """Answers waves. Its methods are called from any thread, and take effect in call order."""

    max_context_length: int
    num_embeddings: int  # the model can read the ids below this
    allows_empty_context = False
    max_waves = 1  # in flight at once
    max_queries = 512  # in flight at once, over all waves

    def __init__(self) -> None:
        self.work = Work()

    @abstractmethod
    def submit(self, wave: Wave) -> None:
        """Start on a wave without blocking. It is finished later, from the engine's thread."""

    @abstractmethod
    def clear_kv(self) -> None:
        """Forget all KV state."""

    @abstractmethod
    def load_adapter(self, adapter_id: int, path: Path) -> None:
        """Take in the weights that are at `path` now, or raise. Ids are never reused."""

    @abstractmethod
    def unload_adapter(self, adapter_id: int) -> None:
        """Drop an adapter that no job uses. Runs as a finalizer, so it must take no lock."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. Unfinished waves may stay so. May run on the engine's own thread."""
