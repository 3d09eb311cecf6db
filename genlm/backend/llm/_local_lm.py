"""What the public classes of the transformers and MLX backends share."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._checkpoints.process_state import preserved_state
from ._local.engine import Runner, ThreadEngine
from ._local.network import Network
from ._local.runner import LocalOptions, LocalRunner
from .base import AsyncLM

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _LocalLM(AsyncLM):
    """Runs a copy of a model's module tree, which shares the model's weights."""

    def __init__(
        self, model: object, tokenizer: PreTrainedTokenizerBase, options: LocalOptions
    ) -> None:
        self.model: Any = model
        self._as_saved: dict[str, Any] = {}  # the config, if the model was loaded by name
        with preserved_state():
            self._copies = deque([self._copy_model(model)], maxlen=1)
            runner = functools.partial(LocalRunner, self._copies, options)
            super().__init__(
                tokenizer, functools.partial(self._start_engine, runner), options.common
            )

    def clear_kv_cache(self) -> None:
        """Drop all KV state, and compute later rows with the model as it is now."""
        if (model := self.model) is not None:
            self._copies.append(self._copy_model(model))
        super().clear_kv_cache()

    def cleanup(self) -> None:
        """Stop the engine and let go of the model. Later calls raise `ModelClosedError`."""
        super().cleanup()
        self.model = None

    @abstractmethod
    def _copy_model(self, model: Any) -> Callable[[], Network]:
        """Copy the module tree now. The engine's thread calls the result to get its network."""

    @abstractmethod
    def _start_engine(self, make_runner: Callable[[], Runner], width: int) -> ThreadEngine: ...
