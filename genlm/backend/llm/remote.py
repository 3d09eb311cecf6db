"""A model that another process serves."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

from ._checkpoints.load_options import take_load_options
from ._checkpoints.locating import load_tokenizer
from ._checkpoints.weights.pairs import WeightSource
from ._front.options import Options, parse_options, warn_ignored
from ._served.address import Address, is_address
from ._served.engine import RemoteEngine
from ._served.tokenizer_files import load_vocabulary
from ._served.uploads import RemoteAdapters, upload, weight_files
from .base import AsyncLM
from .errors import EngineDeadError, ModelClosedError
from .results import Stats

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

Loader = TypeVar("Loader", bound=Callable[..., AsyncLM])

# A copy lacks these until it is used. After a fork it still has those of the model.
_CONNECTION = "_engine", "_front"
_MODEL = "tokenizer", "byte_vocab", "str_vocab", "max_context_length"


class _Settings(NamedTuple):
    """All that a copy needs."""

    address: Address
    tokenizer: PreTrainedTokenizerBase | None  # if the user gave one
    options: Options
    server_id: str = ""


class RemoteLM(AsyncLM):
    """A model that `python -m genlm.backend serve` runs, in another process or on another host.

    It needs no weights and no engine's package. It can be pickled, and it survives a fork. The
    copies in one process share a connection, which opens when one is first used. A pickle holds the
    token, but not your changes to the server's tokenizer.

    Args:
        address: What `serve` printed: `ws://HOST:PORT/?token=...`, `wss://...` or `unix:///PATH`.
            Without a token in it, `GENLM_TOKEN` is used.
        tokenizer: A tokenizer or its name, if the server's needs code of its own. It must have the
            same vocabulary.
        device: Where returned tensors go.
        **options: `max_context_length` lowers this client's limit, `trust_remote_code` is for
            `tokenizer`, and a `dtype` must be the server's. Others are ignored, with a warning.
    """

    _is_closed = False  # only of a copy

    def __init__(
        self,
        address: str,
        *,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> None:
        limit, common = options.pop("max_context_length", None), take_load_options(options)
        dtype, trust = common.pop("dtype", "auto"), common.pop("trust_remote_code", None)
        for name in options | common:
            warn_ignored(name, "a served model has the options that its server was started with")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer, trust_remote_code=trust)
        self._connect(_Settings(Address.parse(address), tokenizer, parse_options(0, device, limit)))
        if dtype not in ("auto", served := self._engine.info.dtype):
            self.cleanup()
            raise ValueError(f"the server runs its model in {served}, and not in {dtype}")

    @classmethod
    def from_name(cls, address: str, **options: Any) -> Self:
        """Connect to a server. The arguments are those of the class."""
        return cls(address, **options)

    @property
    def stats(self) -> Stats:
        """This client's rows and cache hits, and the server's steps and tokens for all clients."""
        work, hits = self._remote.counts()
        return work.to_stats(self._front.batcher.rows_served, hits)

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
        """Close the connection. The server goes on, and so do other copies."""
        if "_close" in vars(self):
            self._close()
        else:
            for name in _CONNECTION:
                vars(self).pop(name, None)
            self._is_closed = True

    def __getattr__(self, name: str) -> Any:
        """Give a copy the process's shared connection."""
        if name not in _CONNECTION + _MODEL or "_settings" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if self._is_closed:
            raise ModelClosedError("the model has been cleaned up")
        key = self._settings.server_id, self._settings.options
        with _connecting:
            owner = _shared.get(key)
            if owner is None or owner._engine.failure is not None:
                owner = object.__new__(RemoteLM)
                owner._connect(self._settings)
                _shared[key] = owner
        for each in _CONNECTION + _MODEL:
            vars(self).setdefault(each, vars(owner)[each])
        _connected.add(self)
        return vars(self)[name]

    def __reduce__(self) -> tuple[object, tuple[type], dict[str, object]]:
        return object.__new__, (type(self),), {"_settings": self._settings}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self._settings.address}>"

    @property
    def _remote(self) -> RemoteEngine:
        return cast(RemoteEngine, self._engine)

    def _connect(self, settings: _Settings) -> None:
        engine = RemoteEngine(settings.address)
        try:
            hello = engine.hello
            if settings.server_id not in ("", hello.server_id):
                raise EngineDeadError(
                    f"another server, perhaps of another model, is now at {settings.address}; "
                    "load the model again"
                )
            vocabulary = load_vocabulary(hello, settings.tokenizer)
        except BaseException:
            engine.close()
            raise
        hello.tokenizer_files = {}
        self._settings = settings._replace(server_id=hello.server_id)
        self.tokenizer, self.byte_vocab, self.str_vocab = vocabulary
        self._attach(engine, settings.options, RemoteAdapters(engine))
        _connected.add(self)


def accepts_address(from_name: Loader) -> Loader:
    """Make a backend's `from_name` return a `RemoteLM` when it is given a server's address.

    genlm-control picks a class by itself, and calls its `from_name`.
    """
    _, keyword, *_ = inspect.signature(from_name).parameters

    @functools.wraps(from_name)
    def load(cls: type, *args: Any, **options: Any) -> AsyncLM:
        if is_address(name := args[0] if args else options.get(keyword)):
            options.pop(keyword, None)
            return RemoteLM(str(name), **options)
        return from_name(cls, *args, **options)

    return cast(Loader, load)


# The connections of copies, which stay open: a pool's worker unpickles its model for every task.
_shared: dict[tuple[str, Options], RemoteLM] = {}
_connecting = threading.RLock()
_connected: weakref.WeakSet[RemoteLM] = weakref.WeakSet()
_inherited: list[object] = []  # a parent's connections, whose finalizers would disturb it


def _leave_connections_to_parent() -> None:
    global _connecting
    _connecting = threading.RLock()
    for lm in _connected:
        if (close := vars(lm).pop("_close", None)) is not None:
            lm._is_closed = not close.alive
        _inherited.extend(vars(lm).pop(name, None) for name in _CONNECTION)
    _connected.clear()
    _shared.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_connections_to_parent)
