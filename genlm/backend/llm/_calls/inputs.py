"""The store of a model's images and soft prompts, which callers name by ids."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import hashlib
import os
import secrets
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._inputs import END_OF_IDS, FIRST_INPUT_ID, Entry, Hold, Input
from .._schedule.engine import AnyBatch, Engine, ModelInfo
from .._tokens import unpack
from .input_checks import InputFinder, check_embeddings, distinct_inputs, read_entries
from .validation import TokenIds, count_ids, pack_counted

if TYPE_CHECKING:
    from .._images.encoder import ImageEncoder

DEFAULT_BYTES = 1 << 30
# What the records about an input count for, besides its embeddings.
_ENTRY_BYTES, _POSITION_BYTES = 4096, 128
_SHARES = 4  # a server's client may fill one of these


class _IdCounter:
    """Gives out each id once. It starts at random, so another process's ids are not ours."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.first = self.next = FIRST_INPUT_ID + secrets.randbelow(1 << 28)
        self._lock = threading.Lock()

    def take(self, count: int) -> range:
        with self._lock:
            ids = range(self.next, self.next + count)
            if ids.stop > END_OF_IDS:
                raise ValueError(
                    f"this process has used up its ids for inputs, on {ids.start - self.first:,} "
                    "positions; restart it"
                )
            self.next = ids.stop
        return ids


_ids = _IdCounter()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.restart)


class _Content(NamedTuple):
    """An image or a soft prompt, which may have yet to be encoded."""

    digest: bytes
    is_image: bool
    positions: int
    encode: Callable[[], list[Input]]


class _Common:
    """What the stores of one engine share."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.lock = threading.RLock()  # for changes to any store. Nothing slow is done under it.
        self.stores: weakref.WeakSet[InputStore] = weakref.WeakSet()
        self.sizes: dict[Entry, int] = {}  # in bytes, of all that are loaded or being encoded
        self.dropped = range(0), ""  # the ids that were given out before `drop_images`, and why
        self.encoder: ImageEncoder | None = None
        self.loading = threading.RLock()  # of the encoder


class InputStore:
    """Used from every caller's thread. Only adding and removing take locks.

    Each query refers to a `Hold` on its inputs, and the engine unloads an input when the last
    reference goes. So removing one does not disturb the calls that were made with it.

    Attributes:
        is_used: Set for good once a context has had an input's id. Until then none needs `attach`.
    """

    def __init__(
        self, engine: Engine, info: ModelInfo, max_bytes: int, common: _Common | None = None
    ) -> None:
        self.is_used = self._is_cleared = False
        self._engine, self._info, self._max_bytes = engine, info, max_bytes
        self._common = common or _Common(max_bytes)
        self._adding = threading.RLock()  # so that equal content is encoded once
        self._sizes: dict[Entry, int] = {}  # this store's part of the common ones
        self._by_id: dict[int, Entry] = {}  # also those that only calls still hold
        self._by_digest: dict[bytes, Hold] = {}
        self._held: dict[Entry, Hold] = {}
        self._adds: Counter[Entry] = Counter()  # that have not been undone
        self.finder: InputFinder[Any] = InputFinder(functools.partial(read_entries, self._entry))
        with self._common.lock:
            self._common.stores.add(self)

    def note_use(self) -> None:
        self.is_used = True

    def use_dtype(self, dtype: torch.dtype) -> None:
        """Keep later soft prompts in this dtype."""
        self._info = self._info._replace(dtype=str(dtype).removeprefix("torch."))

    def sibling(self) -> InputStore:
        """An empty store for a server's client, with ids of its own and a share of the room."""
        return InputStore(self._engine, self._info, self._max_bytes // _SHARES, self._common)

    def add_embeddings(self, embeddings: object) -> list[int]:
        self.check_may_add()
        tensor = check_embeddings(embeddings, self._info)
        values, dtype = tensor.view(torch.uint8).numpy().data, str(tensor.dtype).encode()
        digest = hashlib.blake2b(values, person=dtype).digest()
        whole = [Input(range(len(tensor)), tensor)]
        (entry,) = self._add([_Content(digest, False, len(tensor), lambda: whole)])
        return list(entry.runs[0])

    def add_images(
        self,
        load_encoder: Callable[[], ImageEncoder],
        text: str,
        images: object,
        options: Mapping[str, Any],
    ) -> list[int]:
        dropped = self._common.dropped
        encoder = self.encoder(load_encoder)
        prompt = encoder.prepare(text, images, self._info.max_context_length, options)
        contents = [
            _Content(i.digest, True, sum(map(len, i.runs)), functools.partial(encoder.encode, i))
            for i in prompt.images
        ]
        ids = list(prompt.ids)
        for image, entry in zip(prompt.images, self._add(contents, dropped), strict=True):
            for places, run in zip(image.runs, entry.runs, strict=True):
                ids[places.start : places.stop] = run
        return ids

    def encoder(self, load: Callable[[], ImageEncoder]) -> ImageEncoder:
        self.check_may_add()
        common = self._common
        with common.loading:
            dropped = common.dropped
            encoder = common.encoder or load()
            with common.lock:
                common.encoder = encoder if common.dropped is dropped else None
        return encoder

    def remove(self, token_ids: TokenIds) -> None:
        """Undo one add of each input that has an id here. If one is not held, nothing changes."""
        self._engine.check_alive()
        ids = input_ids(token_ids)
        with self._common.lock:
            dropped, _ = self._common.dropped
            ids = [i for i in ids if i not in dropped or self._by_id.get(i) in self._held]
            for entry in [hold.entry for hold in self._holds(set(map(self._entry, ids)))]:
                self._adds[entry] -= 1
                if not self._adds[entry]:
                    self._forget(entry)

    def hold(self, spans: Iterable[tuple[int, int]]) -> dict[Entry, Hold]:
        """Hold each input that has an id in these sorted ranges, for a later `attach`."""
        entries, token = set(), 0
        for start, stop in spans:
            while (token := max(token, start)) < stop:
                entries.add(entry := self._entry(token))
                token = entry.runs[-1].stop
        return {hold.entry: hold for hold in self._holds(entries)}

    def attach(
        self,
        batch: AnyBatch,
        windows: Sequence[range | None] = (),
        among: Mapping[Entry, Hold] | None = None,
    ) -> None:
        """Check the inputs in a batch's contexts, and have the batch hold them.

        See `Call` for `windows`. `among` has the inputs that it may use, if not those held now.
        """
        entries = self.finder.find(batch.contexts)
        batch.inputs = self._holds(entries, among)
        if batch.adapter and batch.adapter.adapts_images and any(e.is_image for e in entries):
            raise ValueError(
                "this LoRA adapter has weights for the vision encoder or its projector, which are "
                "not applied, so it cannot read images; merge it into the model and load that"
            )
        for context, window in zip(batch.contexts, windows, strict=False):
            (token,) = unpack(context.slice(window.start, window.start + 1)) if window else [0]
            if token >= FIRST_INPUT_ID and not self._entry(token).may_start_at(token):
                raise ValueError(
                    "with this stride a window would start inside an image; choose another "
                    "stride, or shorten the text"
                )

    def drop_images(self, cause: str) -> bool:
        """Make every image unusable, also for other clients. Returns whether there was one."""
        common = self._common
        with common.lock:
            common.dropped = range(_ids.first, _ids.next), cause
            common.encoder = None
            images = [entry for entry in common.sizes.copy() if entry.is_image]
            for entry in images:
                entry.why_outdated = f"an image {_dropped(cause)}"
            for store in common.stores:
                for entry in store._held.keys() & images:
                    store._forget(entry)
        return bool(images)

    def clear(self) -> None:
        """Remove all, for good. It takes no lock, since a signal handler may close the model."""
        self._is_cleared = True
        for each in self._held, self._by_digest, self._adds:
            each.clear()

    def close(self) -> None:
        self.clear()
        self._common.encoder = None

    def check_may_add(self) -> None:
        self._engine.check_may_wait()
        if self._info.embedding_size is None:
            self._engine.load_inputs([])  # which knows the cause
            raise ValueError("this model reads only text, and neither images nor embeddings")

    def _add(self, contents: Sequence[_Content], dropped: object = None) -> list[Entry]:
        """Add all or none, and return each one's entry. Equal contents count as one add.

        For images, `dropped` is the common one from before their encoder was taken.
        """
        distinct = {content.digest: content for content in contents}
        with self._adding, contextlib.ExitStack() as undo:
            holds = {h.entry.digest: h for h in map(self._by_digest.get, distinct) if h}
            undo.callback(holds.clear)  # which an error's traceback would keep
            new = {Entry(key, c.is_image): c for key, c in distinct.items() if key not in holds}
            for entry in new:
                holds[entry.digest] = Hold(entry)
                weakref.finalize(holds[entry.digest], self._release, entry).atexit = False
            self._reserve({entry: self._size(content) for entry, content in new.items()})
            inputs = []
            for entry, content in new.items():
                encoded, ids = content.encode(), _ids.take(content.positions)
                for each in encoded:
                    run, ids = ids[: len(each.ids)], ids[len(each.ids) :]
                    inputs.append(dataclasses.replace(each, ids=run))
                    entry.runs.append(run)
            if inputs:
                self._engine.load_inputs(inputs)
            with self._common.lock:
                if dropped and dropped is not self._common.dropped:
                    raise ValueError(f"an image {_dropped(self._common.dropped[1])}")
                for entry in new:
                    for run in entry.runs:
                        self._by_id.update(dict.fromkeys(run, entry))
                for key, hold in holds.items():
                    self._by_digest[key] = self._held[hold.entry] = hold
                    self._adds[hold.entry] += 1
                undo.pop_all()
        if self._is_cleared:  # while this was under way
            self.clear()
        return [holds[content.digest].entry for content in contents]

    def _size(self, content: _Content) -> int:
        each = (self._info.embedding_size or 0) * getattr(torch, self._info.dtype).itemsize
        return _ENTRY_BYTES + content.positions * int(each + _POSITION_BYTES)

    def _reserve(self, sizes: dict[Entry, int]) -> None:
        common, needed = self._common, sum(sizes.values())
        is_clients = self._max_bytes < common.max_bytes  # whose server must not pause to collect
        for is_last_try in False, True:
            with common.lock:
                own, total = sum(self._sizes.copy().values()), sum(common.sizes.copy().values())
                room = min(self._max_bytes - own, common.max_bytes - total)
                if needed <= room:
                    self._sizes |= sizes
                    common.sizes |= sizes
                    return
                removed = own - sum(self._sizes.get(entry, 0) for entry in self._held.copy())
            if is_last_try or needed > room + removed:
                break
            # Calls that have ended may still be referred to, by the engine or by an exception.
            self._engine.call(lambda: None)
            if not is_clients:
                gc.collect()
        limit = f"max_input_bytes is {common.max_bytes:,}"
        if is_clients:
            limit = f"the server's {limit}, of which a client may fill {self._max_bytes:,}"
        in_use = f" ({removed:,} are removed, but unfinished calls use them)" if removed else ""
        raise ValueError(
            f"this input takes {needed:,} bytes, and there is room for {room:,}{in_use}; free some "
            f"with remove_inputs, or load the model with a higher limit: {limit}"
        )

    def _forget(self, entry: Entry) -> None:
        self._adds.pop(entry, None)
        self._held.pop(entry, None)
        self._by_digest.pop(entry.digest, None)

    def _release(self, entry: Entry) -> None:
        """Runs wherever an input's last reference goes, so it takes no lock."""
        for run in entry.runs:
            for token in run:
                self._by_id.pop(token, None)
            self._engine.post(functools.partial(self._engine.unload_input, run))
        self._sizes.pop(entry, None)
        self._common.sizes.pop(entry, None)

    def _entry(self, token: int) -> Entry:
        if (entry := self._by_id.get(token)) is None:
            raise self._not_held(token)
        return entry

    def _holds(
        self, entries: Iterable[Entry], among: Mapping[Entry, Hold] | None = None
    ) -> tuple[Hold, ...]:
        try:
            return tuple(map((self._held if among is None else among).__getitem__, entries))
        except KeyError as error:
            raise self._not_held(error.args[0].runs[0].start) from None

    def _not_held(self, token: int) -> ValueError:
        dropped, cause = self._common.dropped
        return ValueError(
            f"the id {token} is no token, nor part of an image or a soft prompt that is held: that "
            "was removed, or is another model's or client's"
            + (f", or {_dropped(cause)}" if token in dropped else "; add it again")
        )


MakeStore = Callable[[Engine, ModelInfo, int], InputStore]


def input_ids(token_ids: TokenIds) -> list[int]:
    """The distinct ids of images and soft prompts among some token ids."""
    count_ids(token_ids, "token_ids")
    return distinct_inputs(unpack(pack_counted(token_ids, "token_ids", END_OF_IDS)))


def _dropped(cause: str) -> str:
    return f"was dropped because {cause}; add it again, and use the new ids"
