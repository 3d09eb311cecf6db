"""A model's LoRA adapters, by the names that callers use."""

import functools
import itertools
import weakref

from .._batch import Adapter
from .._schedule.engine import Engine, SavedAdapter


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"lora_name must be a string, not {type(name).__name__}")
    return name


class AdapterRegistry:
    """Used from every caller's thread.

    Each query refers to its `Adapter`, and the engine unloads an adapter when the last reference
    goes. So removing or replacing a name does not disturb the calls that were made with it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_name: dict[str, Adapter] = {}
        self._ids = itertools.count(1)

    @property
    def names(self) -> list[str]:
        return sorted(self._by_name)

    def sibling(self) -> "AdapterRegistry":
        """An empty registry for the same engine, with names of its own."""
        sibling = AdapterRegistry(self._engine)
        sibling._ids = self._ids
        return sibling

    def find(self, name: str | None) -> Adapter | None:
        """The adapter with this name, or None for the base model."""
        if name is None:
            return None
        adapter = self._by_name.get(check_name(name))
        if adapter is None:
            raise ValueError(
                f"unknown LoRA adapter {name!r}; register it with add_new_lora "
                f"(registered: {self.names[:10]})"
            )
        return adapter

    def add(self, saved: SavedAdapter, name: str) -> None:
        name = check_name(name)
        adapter = Adapter(next(self._ids), saved.adapts_images)
        self._engine.load_adapter(adapter.id, saved)
        self._unload_when_unused(adapter)
        self._by_name[name] = adapter

    def remove(self, name: str) -> None:
        self._engine.check_alive()
        self.find(check_name(name))
        self._by_name.pop(name, None)

    def clear(self) -> None:
        self._by_name.clear()

    def _unload_when_unused(self, adapter: Adapter) -> None:
        unload = functools.partial(self._engine.unload_adapter, adapter.id)
        weakref.finalize(adapter, self._engine.post, unload).atexit = False
