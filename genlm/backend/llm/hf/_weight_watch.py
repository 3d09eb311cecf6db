"""Tells which of a model's tensors have been written to, with no work on their device.

torch counts the writes to a tensor and its views in `_version`, but `.data` gives an alias with a
count of its own. So `Tensor.data` is wrapped, to report its use on memory that is watched, and the
counts of the aliases that live on are read too.

torch's copy-on-write flag would see those writes too. But it can't be set on a mapped checkpoint,
kernels that only read clear it, and a storage that is resized under it fails an assertion.
"""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import nn

_version = attrgetter("_version")
_identity = attrgetter("_cdata")  # which `torch.utils.swap_tensors` changes
_MAX_IDENTITIES = 4096  # to read in each check, unless torch's own conversions swap tensors
_PLAIN = frozenset([torch.Tensor, nn.Parameter])
_READ_ONLY = "genlm_read_only"
_DATA = vars(torch._C.TensorBase)["data"]

_watches: list[weakref.ref["WeightWatch"]] = []
_this_thread = threading.local()


class WeightWatch:
    """Watches some tensors. Only one thread at a time may `watch` or `take_written`.

    Attributes:
        has_moved: Whether one of them has got other memory, and so maybe another dtype or device.
    """

    def __init__(self) -> None:
        # By their ids: aliases, which may have counts of their own, with their memory and count.
        self._aliases: dict[int, tuple[weakref.ref[torch.Tensor], int, int]] = {}
        self._untraced: dict[int, int] = {}  # by memory: users that the last search did not find
        self.watch([])
        _wrap_data()
        _watches.append(weakref.ref(self, _watches.remove))

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        """Watch these tensors in place of the last, as they are now."""
        self.has_moved = False
        self._used: set[int] = set()  # the memory whose `.data` has been taken
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        with torch._C.DisableTorchFunction():
            owners = defaultdict(list)
            for tensor in distinct:
                _give_version(tensor)
                owners[memory_of(tensor)].append(tensor)
            counted = [tensor for tensor in distinct if not tensor.is_inference()]
            self._owners: dict[int, list[torch.Tensor]] = dict(owners)  # by memory
            self._state = counted, list(map(_version, counted)), list(map(_identity, counted))
            self._untraced = {m: n for m, n in self._untraced.items() if m in owners}
            self._find_aliases(owners)

    def is_written(self) -> bool:
        tensors, versions, identities = self._state
        with torch._C.DisableTorchFunction():  # a default device would make each read a call
            if (
                len(tensors) <= _MAX_IDENTITIES
                or torch.__future__.get_swap_module_params_on_conversion()
            ) and list(map(_identity, tensors)) != identities:
                self.has_moved = True
                return True
            self._read_aliases()
            return bool(self._used) or list(map(_version, tensors)) != versions

    def take_written(self) -> set[int]:
        """The ids of the tensors that may have been written to since this was last called."""
        tensors, before, identities = self._state
        written: list[torch.Tensor] = []
        with torch._C.DisableTorchFunction():
            self._read_aliases()
            used = [self._used.pop() for _ in range(len(self._used))]
            self._find_aliases(used)
            written += (tensor for memory in used for tensor in self._owners.get(memory, ()))
            versions = list(map(_version, tensors))
            for tensor, now, then in zip(tensors, versions, before, strict=True):
                if now != then:
                    owners = self._owners.get(memory_of(tensor), [])
                    if id(tensor) not in map(id, owners):  # as after `set_`
                        self.has_moved = True
                    written += [tensor, *owners]
        self._state = tensors, versions, identities
        return set(map(id, written))

    def note_data(self, alias: torch.Tensor, memory: int, is_replaced: bool) -> None:
        """Count a use of `.data` as a write, since a collective or NumPy leaves no other trace."""
        if memory in self._owners:
            if is_replaced:
                self.has_moved = True
            self._used.add(memory)
            self._add_alias(alias, memory)

    def _find_aliases(self, memories: Iterable[int]) -> None:
        """Search Python's objects for aliases, if any of this memory has new, unknown users."""

        def count_unknown(among: Iterable[int]) -> dict[int, int]:
            known = Counter(memory for _, memory, _ in self._aliases.copy().values())
            owned = ((m, self._owners[m]) for m in among if m and m in self._owners)
            return {m: _count_users(owners[0]) - len(owners) - known[m] for m, owners in owned}

        if shared := {
            m for m, n in count_unknown(memories).items() if n > self._untraced.get(m, 0)
        }:
            for tensor in _all_tensors():
                if (memory := memory_of(tensor)) in shared:
                    self._add_alias(tensor, memory)
            self._untraced |= count_unknown(shared)

    def _add_alias(self, tensor: torch.Tensor, memory: int) -> None:
        alias = tensor if tensor._base is None else tensor._base  # which has its views' count
        is_known = id(alias) in self._aliases or id(alias) in map(id, self._owners.get(memory, ()))
        if not (is_known or alias.is_inference() or _READ_ONLY in vars(alias)):
            forget = functools.partial(_forget_alias, weakref.ref(self), id(alias), memory)
            self._aliases[id(alias)] = weakref.ref(alias, forget), memory, alias._version

    def _read_aliases(self) -> None:
        for key, (reference, memory, before) in self._aliases.copy().items():
            if (alias := reference()) is not None and (now := alias._version) != before:
                self._used.add(memory)
                self._aliases[key] = reference, memory, now


def read_only(weight: torch.Tensor) -> torch.Tensor:
    """An alias of a weight that no watch follows, so that it can be dropped at no cost."""
    alias = weight.detach()
    vars(alias)[_READ_ONLY] = True
    return alias


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Ignore this thread's use of `.data`. Quantised layers use it in every forward pass."""
    before, _this_thread.is_unwatched = not _is_watched_thread(), True
    try:
        yield
    finally:
        _this_thread.is_unwatched = before


class _ReportedData:
    """`Tensor.data`, as torch has it, with a report to each watch."""

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return _DATA  # by which tensor subclasses know it
        alias = _DATA.__get__(tensor)
        if not torch.compiler.is_compiling():
            _report(alias, is_replaced=False)
        return alias

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if torch.compiler.is_compiling() or value is tensor or not torch.is_tensor(value):
            _DATA.__set__(tensor, value)
            return
        before = _DATA.__get__(tensor)
        _DATA.__set__(tensor, value)
        _report(before, is_replaced=True)
        _report(value, is_replaced=False)


@functools.cache
def _wrap_data() -> None:
    torch.Tensor.data = _ReportedData()  # type: ignore[assignment]


def _is_watched_thread() -> bool:
    return not getattr(_this_thread, "is_unwatched", False)


def _report(alias: torch.Tensor, is_replaced: bool) -> None:
    if _watches and _is_watched_thread():
        with torch._C.DisableTorchFunction():
            if memory := memory_of(alias):
                for reference in _watches.copy():
                    if (watch := reference()) is not None:
                        watch.note_data(alias, memory, is_replaced)


def _forget_alias(owner: weakref.ref[WeightWatch], key: int, memory: int, _: object) -> None:
    """An alias is gone, and its count with it, so it may have been written to."""
    if (watch := owner()) is not None:
        watch._aliases.pop(key, None)
        if memory in watch._owners and _is_watched_thread():
            watch._used.add(memory)


def memory_of(tensor: torch.Tensor) -> int:
    """A number that a tensor has in common with its aliases, or 0 if it has no storage."""
    try:
        address: int = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    except RuntimeError:
        return 0
    return address


def version_of(value: object) -> int | None:
    """A tensor's count of writes, or None for a value that has none."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None


def _count_users(tensor: torch.Tensor) -> int:
    """How many tensors share this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def _give_version(tensor: torch.Tensor) -> None:
    """Make a tensor from inference mode an ordinary one over the same memory, which has a count."""
    if tensor.is_inference() and type(tensor) in _PLAIN:
        with contextlib.suppress(RuntimeError), torch.inference_mode(False):
            twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            twin.set_(tensor.untyped_storage(), *place)
            if isinstance(tensor, nn.Parameter):
                twin = nn.Parameter(twin, tensor.requires_grad)
            vars(twin).update(vars(tensor))
            torch.utils.swap_tensors(tensor, twin)


def _all_tensors() -> list[torch.Tensor]:
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(_PLAIN.__contains__, map(type, objects))))
