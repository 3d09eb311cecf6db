"""A model that another process serves."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

from ._calls.options import Options, parse_options
from ._checkpoints.load_options import take_load_options
from ._checkpoints.locating import load_tokenizer
from ._checkpoints.special_tokens import end_ids, note_end_ids
from ._checkpoints.weights.pairs import WeightSource
from ._schedule.engine import ModelInfo
from ._served.address import Address, is_address
from ._served.engine import RemoteEngine
from ._served.load_options import check_options, context_limit
from ._served.protocol import PROTOCOL, SHARED, Greeting
from ._served.remote_inputs import RemoteInputs
from ._served.tokenizer_files import load_vocabulary
from ._served.tokenizer_pickles import PickledTokenizer, dump_tokenizer, load_pickled_tokenizer
from ._served.uploads import RemoteAdapters, uploaded, weight_files
from .base import AsyncLM
from .errors import EngineDeadError, ModelClosedError
from .results import Stats

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

Loader = TypeVar("Loader", bound=Callable[..., AsyncLM])

# A copy lacks these until it is used. After a fork it still has those of the model.
_CONNECTION = "_engine", "_front"
_MODEL = "byte_vocab", "str_vocab", "max_context_length"
# How long a copy's connection is kept for the next copy: a pool's worker gets one for every task.
_LINGER_SECONDS = 60


class _Settings(NamedTuple):
    """All that a copy needs to connect."""

    address: Address
    # If the user gave one. It is pickled at once if it can be, since end tokens are read from it.
    tokenizer: PickledTokenizer | PreTrainedTokenizerBase | None
    options: Options
    owner: str  # of its adapters
    client_id: str
    server_id: str = ""


class RemoteLM(AsyncLM):
    """A model that `python -m genlm.backend serve` runs, in another process or on another host.

    It needs no weights and no engine's package. It can be copied or pickled, and it survives a
    fork. Its copies have its adapters and inputs, and those in one process share a connection,
    which opens when one is first used. A pickle holds the token, and the tokenizer as it is then.

    Args:
        address: What `serve` printed: `ws://HOST:PORT/?token=...`, `wss://...` or `unix:///PATH`.
            Without a token in it, `GENLM_TOKEN` is used.
        tokenizer: A tokenizer or its name, if the server's needs code of its own. It must have the
            same vocabulary.
        device: Where returned tensors go.
        share_adapters: Use one set of adapters with all the clients that set this. Those stay on
            the server until they are removed.
        **options: `max_context_length` lowers this client's limit, and `trust_remote_code` is for
            `tokenizer`. Those for speed or memory are ignored, with a warning. Any other, such as
            `dtype` or `revision`, must be the server's.

    What a client holds:
        - Its adapters go when it closes. If it was copied, pickled or forked, or lost its
          connection, they stay for 10 minutes after the last connection, for at most 64 such
          clients.
        - Its images and soft prompts go with the last connection of it and its copies.
          `share_adapters` does not share them. When a copy removes one, only the calls that have
          reached the server are spared.
        - Without the server's `--allow-updates`, adding an adapter, updating the weights and
          clearing the caches raise `PermissionError`.
        - The server drops a client that is silent or does not read for 30 s, as in a debugger, or
          for an hour if it has no work. A copy never takes a restarted server for its own.
    """

    _settings: _Settings
    _is_closed = False  # only of a copy
    _pickled_tokenizer: PickledTokenizer  # only of an unpickled copy

    def __init__(
        self,
        address: str,
        *,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        share_adapters: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(share_adapters, bool):
            raise TypeError(f"share_adapters must be a bool, not {share_adapters!r}")
        options |= take_load_options(options)
        trust = options.pop("trust_remote_code", None)
        common = parse_options(0, device, context_limit(options))
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer, trust_remote_code=trust)
        client_id = secrets.token_hex(16)
        owner = SHARED if share_adapters else client_id
        self._connect(_Settings(Address.parse(address), tokenizer, common, owner, client_id))
        try:
            check_options(options, self._remote.info.dtype, self._remote.hello.option_digests)
        except BaseException:
            self.cleanup()
            raise
        if tokenizer is not None:
            with contextlib.suppress(Exception):  # `tokenizers` raises plain `Exception`
                self._settings = self._settings._replace(tokenizer=dump_tokenizer(tokenizer))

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
        with uploaded(engine, weight_files(source)), self._front.batcher.paused():
            engine.request("update_weights")
            self._front.batcher.freshness.updates += 1

    def cleanup(self) -> None:
        """Close the connection. The server goes on, and so do other copies."""
        if "_close" in vars(self):
            self._close()
        else:
            for name in *_CONNECTION, "_holder":
                vars(self).pop(name, None)
            self._is_closed = True

    def __getattr__(self, name: str) -> Any:
        """Give a copy its tokenizer, or the connection that it shares with others."""
        own = vars(self)
        if name == "tokenizer" and "_pickled_tokenizer" in own:
            return own.setdefault(name, load_pickled_tokenizer(self._pickled_tokenizer))
        if name not in _CONNECTION + _MODEL or "_settings" not in own:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if self._is_closed:
            raise ModelClosedError("the model has been cleaned up")
        with _connecting:
            holder = _holders.get(self._settings.client_id)
            if holder is None or holder._engine.failure is not None:
                holder = object.__new__(RemoteLM)
                holder._connect(self._settings)
                _holders[self._settings.client_id] = holder
            holder._remote.keep(holder, _LINGER_SECONDS)
            own.setdefault("_holder", holder)
            for each in _CONNECTION + _MODEL:
                own.setdefault(each, vars(holder)[each])
            _connected.add(self)
        return own[name]

    def __copy__(self) -> Self:
        self._note_copy()
        duplicate = object.__new__(type(self))
        apart = *_CONNECTION, "_holder", "_close"
        vars(duplicate).update({k: v for k, v in vars(self).items() if k not in apart})
        return duplicate

    def __reduce__(self) -> tuple[object, tuple[type], dict[str, object]]:
        self._note_copy()
        is_loaded = "tokenizer" in vars(self)
        pickled = dump_tokenizer(self.tokenizer) if is_loaded else self._pickled_tokenizer
        state: dict[str, object] = {"_settings": self._settings, "_pickled_tokenizer": pickled}
        return object.__new__, (type(self),), state

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self._settings.address}>"

    @property
    def _remote(self) -> RemoteEngine:
        return cast(RemoteEngine, self._engine)

    def _complete(self, info: ModelInfo) -> ModelInfo:
        """The server has completed it already, with its own tokenizer."""
        if self._settings.tokenizer is None:
            return info
        return info._replace(end_ids={*info.end_ids, *end_ids(self.tokenizer)})

    def _note_copy(self) -> None:
        if "_engine" in vars(self):
            self._remote.has_copies = True

    def _connect(self, settings: _Settings) -> None:
        given = settings.tokenizer
        if isinstance(given, PickledTokenizer):
            given = load_pickled_tokenizer(given)
        greeting = Greeting(PROTOCOL, settings.owner, settings.client_id)
        engine = RemoteEngine(settings.address, greeting, has_copies=bool(settings.server_id))
        try:
            hello = engine.hello
            if settings.server_id not in ("", hello.server_id):
                raise EngineDeadError(
                    f"another server, perhaps of another model, is now at {settings.address}; "
                    "load the model again"
                )
            vocabulary = load_vocabulary(hello, given)
        except BaseException:
            engine.close()
            raise
        hello.tokenizer_files = {}
        self._settings = settings._replace(server_id=hello.server_id)
        self.tokenizer, self.byte_vocab, self.str_vocab = vocabulary
        adapters = RemoteAdapters(engine)
        self._attach(engine, settings.options, adapters, functools.partial(RemoteInputs, adapters))
        self._front.batcher.freshness.ask_server = engine.count_updates
        if given is None:
            note_end_ids(self.tokenizer, self.end_ids)
        _connected.add(self)


def accepts_address(from_name: Loader) -> Loader:
    """Make a backend's `from_name` return a `RemoteLM` when it is given a server's address.

    genlm-control picks a class by itself, and calls its `from_name`.
    """
    signature = inspect.signature(from_name)
    _, keyword, *_ = signature.parameters

    @functools.wraps(from_name)
    def load(cls: type, *args: Any, **options: Any) -> AsyncLM:
        if is_address(name := args[0] if args else options.get(keyword)):
            _, *named = signature.bind(cls, *args, **options).arguments
            options |= zip(named, args, strict=False)
            del options[keyword]
            return RemoteLM(str(name), **options)
        return from_name(cls, *args, **options)

    return cast(Loader, load)


# By client id, the hidden model that holds the connection of that client's copies in this process.
# The copies refer to it, and it closes the connection when it is collected.
_holders: weakref.WeakValueDictionary[str, RemoteLM] = weakref.WeakValueDictionary()
_connecting = threading.RLock()
_connected: weakref.WeakSet[RemoteLM] = weakref.WeakSet()
_inherited: list[object] = []  # a parent's connections, whose finalizers would disturb it


def _note_fork() -> None:
    for lm in list(_connected):
        lm._note_copy()


def _leave_connections_to_parent() -> None:
    global _connecting
    _connecting = threading.RLock()
    for lm in _connected:
        if (close := vars(lm).pop("_close", None)) is not None:
            lm._is_closed = not close.alive
        _inherited.extend(vars(lm).pop(name, None) for name in (*_CONNECTION, "_holder"))
    _connected.clear()
    _holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_fork, after_in_child=_leave_connections_to_parent)
