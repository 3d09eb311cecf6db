"""Keeps a backend's copy of a model, and its caches, in step with the user's object."""

import functools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, cast

import torch

from .._calls.front import Front
from .._reduce.transfer import exclusive
from .engine import ThreadEngine
from .network import Network
from .runner import LocalRunner


class Follower(ABC):
    """Any thread may use it. It takes its lock only once the model has changed.

    Attributes:
        copies: Holds the newest copy of the module tree, until the runner takes it.
    """

    device: torch.device | None = None  # of a torch model

    def __init__(self, model: Any) -> None:
        self.model = model
        self._lock = threading.RLock()
        # Set from when a change is taken note of until the caches are rid of it. Meanwhile the
        # model seems unchanged. It stays set after an error, so that the next call starts again.
        self._is_behind = False
        self._step_lock = threading.RLock()  # the engine's, once there is one
        self.copies = deque([self._copy()], maxlen=1)

    def attach(self, front: Front) -> None:
        self._engine = cast(ThreadEngine, front.engine)
        self._step_lock = self._engine.step_lock
        self._batcher, self._committer = front.batcher, front.committer
        front.batcher.freshness.catch_up = self.catch_up

    def catch_up(self) -> None:
        """If the model has changed, drop all that came from it as it was."""
        if not (self._is_written() or self._is_rearranged() or self._is_behind):
            return
        with exclusive(self.device), self._lock:
            if self.model is None:
                return
            was_behind, self._is_behind = self._is_behind, True
            written = self._take_written()
            if was_behind or self._is_rearranged() or (written and self._runner.needs_new_copy):
                self._renew_copy()
                self._batcher.outdate_rows()
            elif written:
                self._reread(written)
                self._batcher.outdate_rows()
            self._is_behind = False

    def start_afresh(self, model: Any) -> None:
        """Copy this model and drop all KV state. Rows stay unless the model has changed."""
        with exclusive(self.device), self._lock:
            has_changed = self._is_behind or self._is_written() or self._is_rearranged()
            self.model, self._is_behind = model, True
            self._renew_copy()
            # The engine's thread gets here after `update_weights`, where earlier calls keep theirs.
            if threading.current_thread() is self._engine.thread:
                self._batcher.clear_rows()
            elif has_changed:
                self._batcher.outdate_rows()
            self._is_behind = False

    def expect_adapter(self, source: object) -> None:  # noqa: B027
        """Get ready for `add_new_lora(source)`."""

    def close(self) -> None:
        """Let go of the model."""
        self.model = None
        self._forget()

    @abstractmethod
    def _copy(self) -> Callable[[], Network]:
        """Watch the model from now on, and copy its module tree.

        The engine's thread calls the result to get its network.
        """

    @abstractmethod
    def _forget(self) -> None:
        """Stop watching."""

    @abstractmethod
    def _is_rearranged(self) -> bool:
        """Whether the last copy differs from the model by more than weights that they share."""

    def _is_written(self) -> bool:
        """Whether `_take_written` may have anything to give."""
        return False

    def _take_written(self) -> Collection[int]:
        """The ids of the shared weights that have been written to since this was last called."""
        return ()

    @property
    def _runner(self) -> LocalRunner:
        return cast(LocalRunner, self._engine.runner)

    def _between_steps(self, run: Callable[[int], object], length: int) -> None:
        """Run a pass on this thread but not during a step, as hooks may hand values to others."""
        with self._step_lock:
            run(length)

    def _renew_copy(self) -> None:
        self.copies.append(self._copy())
        self._engine.post(self._engine.clear_kv)

    def _reread(self, weight_ids: Collection[int]) -> None:
        self._engine.post(functools.partial(self._runner.reread_weights, weight_ids))
        self._engine.post(self._engine.clear_kv)
