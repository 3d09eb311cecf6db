"""A model that another process serves."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from ._checkpoints.locating import load_tokenizer
from ._checkpoints.weights.pairs import WeightSource
from ._front.options import Options, parse_options, warn_ignored
from ._served.address import Address, is_address
from ._served.engine import RemoteEngine
from ._served.tokenizer_files import Vocabulary, load_vocabulary
from ._served.uploads import RemoteAdapters, upload, weight_files
from .base import AsyncLM
from .results import Stats

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

Loader = TypeVar("Loader", bound=Callable[..., AsyncLM])

# What `_connect` sets. A copy in another process lacks these until one is used.
_CONNECTION = "_engine", "_front", "_close"
_ON_CONNECTING = *_CONNECTION, "tokenizer", "byte_vocab", "str_vocab", "max_context_length"


class RemoteLM(AsyncLM):
    """A model that `python -m genlm.backend serve` runs, in another process or on another host.

    It needs no weights and no engine's package. It can be pickled, and it survives a fork: each
    copy opens a connection of its own when it is first used. A pickle holds the token.

    Args:
        address: What `serve` printed: `ws://HOST:PORT/?token=...`, `wss://...` or `unix:///PATH`.
            Without a token in it, `GENLM_TOKEN` is used.
        tokenizer: A tokenizer or its name, if the server's needs code of its own. It must have the
            same vocabulary.
        device: Where returned tensors go.
        **options: Ignored, with a warning. The server's options hold for all its clients.
    """

    def __init__(
        self,
        address: str,
        *,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> None:
        for name in options:
            warn_ignored(name, "a served model has the options that its server was started with")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer)
        self._settings = Address.parse(address), tokenizer, parse_options(0, device)
        self._connect(None)

    @classmethod
    def from_name(cls, address: str, **options: Any) -> Self:
        """Connect to a server. The arguments are those of the class."""
        return cls(address, **options)

    @property
    def stats(self) -> Stats:
        """This client's rows and cache hits, and the server's steps and tokens for all clients."""
        work, hits = self._remote.counts()
        return Stats(rows_served=self._front.batcher.rows_served, cache_hits=hits, **vars(work))

    def clear_kv_cache(self) -> None:
        """Drop the server's KV state. That needs `--allow-updates`."""
        self._remote.request("clear_kv")

    def clear_cache(self) -> None:
        """Drop the server's cached rows and KV state. That needs `--allow-updates`."""
        self._remote.request("clear_cache")
        self._front.batcher.clear_rows()
        self._front.release_memory()

    def update_weights(self, source: WeightSource) -> None:
        """Send the server new weights, for all its clients. That needs `--allow-updates`."""
        engine = self._remote
        engine.check_may_wait()
        with engine.uploading:
            upload(engine, weight_files(source))
            with self._front.batcher.paused():
                engine.request("update_weights")

    def cleanup(self) -> None:
        """Close the connection. The server goes on."""
        if "_close" in vars(self):
            self._close()
        else:
            self._is_closed = True

    def __getattr__(self, name: str) -> Any:
        if name not in _ON_CONNECTING or "_settings" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        with _connecting:
            if "_close" not in vars(self):
                self._connect(_known.get(self._settings[0]))
                if vars(self).get("_is_closed"):
                    self._close()
        return vars(self)[name]

    def __reduce__(self) -> tuple[object, tuple[type], dict[str, object]]:
        return object.__new__, (type(self),), {"_settings": self._settings}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self._settings[0]}>"

    @property
    def _remote(self) -> RemoteEngine:
        return cast(RemoteEngine, self._engine)

    def _connect(self, known: tuple[str, Vocabulary] | None) -> None:
        """`known` is a tokenizer that this process has had from the server, with its digest."""
        address, own, options = cast(tuple[Address, Any, Options], self._settings)
        engine = RemoteEngine(address, known[0] if known else "")
        try:
            digest = engine.hello.tokenizer_digest
            if known and known[0] == digest and own is None:
                vocabulary = known[1]
            else:
                vocabulary = load_vocabulary(engine.hello, own)
            engine.hello.tokenizer_files = {}
        except BaseException:
            engine.close()
            raise
        if own is None:
            _known.clear()
            _known[address] = digest, vocabulary
        self.tokenizer, self.byte_vocab, self.str_vocab = vocabulary
        self._attach(engine, options, RemoteAdapters(engine))
        _connected.add(self)


def accepts_address(from_name: Loader) -> Loader:
    """Make a backend's `from_name` return a `RemoteLM` when it is given a server's address.

    genlm-control and llamppl pick a class by themselves, and call its `from_name`.
    """

    @functools.wraps(from_name)
    def load(cls: type, *args: Any, **options: Any) -> AsyncLM:
        if args and is_address(args[0]):
            return RemoteLM(args[0], **options)
        return from_name(cls, *args, **options)

    return cast(Loader, load)


# The last server's tokenizer, since a pool's worker unpickles its model for every task.
_known: dict[Address, tuple[str, Vocabulary]] = {}
_connecting = threading.RLock()
_connected: weakref.WeakSet[RemoteLM] = weakref.WeakSet()
_inherited: list[object] = []  # a parent's connections, whose finalizers would disturb it


def _leave_connections_to_parent() -> None:
    global _connecting
    _connecting = threading.RLock()
    for lm in _connected:
        lm._is_closed = not vars(lm)["_close"].alive
        _inherited.extend(vars(lm).pop(name) for name in _CONNECTION)
    _connected.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_connections_to_parent)
