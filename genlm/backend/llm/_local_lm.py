"""What the public classes of the transformers and MLX backends share."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ._checkpoints.adapter_sources import AdapterSource
from ._local.engine import ThreadEngine
from ._local.follower import Follower
from ._local.runner import LocalOptions, LocalRunner
from .base import AsyncLM

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _LocalLM(AsyncLM):
    """Runs a copy of a model's module tree, over the same weights, and follows its changes."""

    def __init__(
        self,
        follower: Follower,
        tokenizer: PreTrainedTokenizerBase,
        options: LocalOptions,
        on_thread: AbstractContextManager[None],
    ) -> None:
        self.model, self._follower = follower.model, follower
        self._as_saved: dict[str, Any] = {}  # the config, if the model was loaded by name
        runner = functools.partial(LocalRunner, follower.copies, options)
        engine = functools.partial(
            ThreadEngine, runner, on_thread=on_thread, device=follower.device
        )
        super().__init__(tokenizer, engine, options.common)
        follower.attach(self._front)

    def clear_kv_cache(self) -> None:
        """Drop all KV state, and compute later rows with the model as it is now."""
        self._engine.check_alive()
        if (model := self.model) is not None:
            self._follower.start_afresh(model)

    def add_new_lora(self, lora_path: AdapterSource, lora_name: str = "lora_1") -> None:
        self._engine.check_alive()
        self._follower.expect_adapter(lora_path)
        self._front.batcher.freshness.check()
        super().add_new_lora(lora_path, lora_name)

    def cleanup(self) -> None:
        """Stop the engine and let go of the model. Later calls raise `ModelClosedError`."""
        super().cleanup()
        self._follower.close()
        self.model = None
