"""Finds out whether a user's hooks and patches treat each token alike, wherever it is in a batch.

Comparing logits can't show that: code may act only past some length, or by less than half precision
rounds. So this watches the torch calls that the user's code makes in one forward pass. The result
of a call that tells positions apart is *marked*, and so is all that is computed from it. The code
is position-wise unless the logits end up marked, or it branches on a length.
"""

import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._local.network import PROBE_ERRORS, CodeTraits
from .._local.patches import is_library
from ._module_copy import call_hook
from ._weight_watch import memory_of, version_of

Axes = frozenset[str]
_BATCH, _LENGTH, _NEITHER = frozenset(["batch"]), frozenset(["length"]), frozenset[str]()
_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
# Code with such arguments is written for cached decoding, and has to look across positions.
_CACHES = {"past_key_values", "past_key_value", "layer_past", "cache", "cache_params"}
_ATTENTION = {"query", "key", "value"}
_TO_PYTHON = {"__bool__", "__contains__", "__float__", "__index__", "__int__", "__array__"}
_TO_PYTHON |= {"allclose", "equal", "item", "numpy", "tolist"}


def trace_positions(
    forward: Callable[[int, int], torch.Tensor], sizes: Collection[int], max_length: int
) -> CodeTraits:
    """Watch `forward(batch, length)`, which returns logits.

    Axes are known by their sizes, so these are chosen apart from the model's own `sizes`.
    """
    unused = [prime for prime in _PRIMES if prime not in sizes and prime <= max_length]
    pairs = (pair for pair in itertools.combinations(unused, 2) if pair[0] * pair[1] not in sizes)
    if (shape := next(pairs, None)) is None:
        return CodeTraits(is_unread=True)
    trace = _Trace(*shape, max_length)
    try:
        with trace:
            logits = forward(*shape)
    except PROBE_ERRORS:  # it takes no batch
        return CodeTraits(is_unread=True, reads_batch=True)
    axes = trace.branched_on | trace.marks([logits])
    trace.forget()
    return CodeTraits(trace.is_unread, bool(axes), axes >= _BATCH)


class _Trace(TorchFunctionMode):
    """Marks tensors as a pass runs.

    Attributes:
        branched_on: The axes on which the user's code may have taken a branch.
        is_unread: Whether some of that code may tell positions apart unseen.
    """

    def __init__(self, batch: int, length: int, max_length: int) -> None:
        super().__init__()
        self.branched_on, self.is_unread, self.max_length = _NEITHER, False, max_length
        self._shape = batch, length
        self._axes = {batch: _BATCH, length: _LENGTH, batch * length: _BATCH | _LENGTH}
        # By a tensor's id, or the address of memory that was written. It is kept, so both last.
        self._marked: dict[int, tuple[Axes, torch.Tensor]] = {}
        self._generator = torch.Generator().manual_seed(0)

    def marks(self, tensors: Sequence[torch.Tensor]) -> Axes:
        """The axes along which these tensors depend on where a token is."""
        keys = (key for each in tensors for key in (id(each), memory_of(each)))
        return _NEITHER.union(*(self._marked[key][0] for key in keys if key in self._marked))

    def forget(self) -> None:
        self._marked.clear()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_users = self._is_users_call()
        if not is_users and not self._marked:
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        versions, marks = list(map(version_of, inputs)), self.marks(inputs)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        written = [t for t, before in zip(inputs, versions, strict=True) if version_of(t) != before]
        written += inputs[:1] if name in ("__set__", "__setitem__") else []
        outputs = _tensors(result)
        if is_users and not (outputs or written):
            return self._as_python(name, inputs, marks, result)
        if is_users:
            marks |= self._marks_of_call(name, func, args, kwargs, outputs + written, written)
        if marks:
            self._marked |= {id(each): (marks, each) for each in outputs}
            self._marked |= {memory_of(each) or id(each): (marks, each) for each in written}
        return result

    def _is_users_call(self) -> bool:
        """Whether the call comes from a hook, or from a patch that is not written for a cache."""
        stack = _stack()
        caller = next(frame for frame in stack if not _passes_calls_on(_module_of(frame)))
        if not _is_users(caller):
            return False
        is_for_cache = False
        for frame in itertools.chain([caller], stack):
            code = frame.f_code
            if code is call_hook.__code__:
                return True
            names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            is_for_cache |= names >= _ATTENTION or _module_of(frame).endswith(".masking_utils")
            is_for_cache |= _is_users(frame) and not _CACHES.isdisjoint(names)
        self.is_unread |= is_for_cache
        return not is_for_cache

    def _axes_of(self, tensors: Sequence[torch.Tensor]) -> Axes:
        return _NEITHER.union(*(self._axes.get(n, _NEITHER) for t in tensors for n in t.shape))

    def _as_python(self, name: str, inputs: list[torch.Tensor], marks: Axes, result: Any) -> Any:
        """Follow what a call has told the user's code outside a tensor."""
        if not (axes := marks | self._axes_of(inputs)):
            return result
        if name == "__len__":
            self.branched_on |= marks | self._axes.get(result, _NEITHER)
        elif name in _TO_PYTHON:  # floats are most likely being logged
            self.is_unread = True
            self.branched_on |= _NEITHER if inputs[0].is_floating_point() else axes
        elif isinstance(result, torch.Size):
            sizes = [self._as_size(size, marks) for size in result[:-1]]
            return torch.Size([*sizes, *(self._as_size(size, _NEITHER) for size in result[-1:])])
        elif name == "size":
            return self._as_size(result, marks)
        elif name in ("numel", "nelement"):
            self.is_unread = True
            return _Size(result, self, axes, is_whole=False)
        return result

    def _as_size(self, size: int, marks: Axes) -> int:
        if not (axes := self._axes.get(size, marks)):
            return size
        self.is_unread = True  # as by `range`, which asks nothing of an int
        return _Size(size, self, axes, is_whole=size in self._axes)

    def _marks_of_call(
        self,
        name: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        results: list[torch.Tensor],
        written: list[torch.Tensor],
    ) -> Axes:
        """The axes along which a call tells positions apart."""
        if name in ("__getitem__", "__setitem__"):
            return self._marks_of_index(args[0], args[1])
        if name == "__set__" or "empty" in name:
            return _NEITHER
        given, made = self._axes_of(_tensors((args, kwargs))), self._axes_of(results)
        if name in ("tensor", "as_tensor") and not given:
            return made
        if lost := _NEITHER.union(*(given - self._axes_of([each]) for each in results)):
            return lost
        if not all(self._axes_of([each]) for each in written):
            return made  # it must not be called again on a tensor that outlives the pass
        suspects = [axis for axis in (_BATCH, _LENGTH) if axis <= made]
        return _NEITHER.union(*(a for a in suspects if not self._commutes(a, func, args, kwargs)))

    def _marks_of_index(self, tensor: torch.Tensor, index: Any) -> Axes:
        parts = [p for p in (index if isinstance(index, tuple) else (index,)) if p is not None]
        spans = [p.ndim if _is_mask(p) else int(p is not Ellipsis) for p in parts]
        marks, dim = _NEITHER, 0
        for part, span in zip(parts, spans, strict=True):
            if part is Ellipsis:
                dim += tensor.ndim - sum(spans)
                continue
            size = tensor.shape[dim] if dim < tensor.ndim else 0
            bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
            if size not in self._axes:
                marks = marks.union(*(each.axes for each in bounds if isinstance(each, _Size)))
            elif not (_is_mask(part) or _takes_all(part, size)):
                marks |= self._axes[size]
            dim += span
        return marks

    def _commutes(
        self, axis: Axes, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> bool:
        """Whether picking tokens before a call gives what picking them after it does.

        It is tried on random numbers, so that a vector that is still zero hides nothing.
        """

        def random(tensor: torch.Tensor) -> torch.Tensor:
            if not (self._axes_of([tensor]) and tensor.is_floating_point()):
                return tensor
            return (torch.rand(tensor.shape, generator=self._generator) + 0.5).to(tensor)

        def call(change: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
            some, named = tree_map_only(torch.Tensor, change, inputs)
            return _tensors(func(*some, **named))

        inputs = tree_map_only(torch.Tensor, random, (args, kwargs))
        try:
            before = call(lambda each: self._pick(each, axis))
            after = [self._pick(t, axis) for t in call(lambda each: self._pick(each, _NEITHER))]
            return len(before) == len(after) and all(map(_is_close, before, after))
        except PROBE_ERRORS:
            return False

    def _pick(self, tensor: torch.Tensor, axis: Axes) -> torch.Tensor:
        """A copy with the tokens along an axis out of order, some twice and others left out."""
        batch, length = self._shape
        rows, columns = torch.arange(batch), torch.arange(length)
        rows = (rows * rows + 2) % batch if axis == _BATCH else rows
        columns = (columns * columns + 2) % length if axis == _LENGTH else columns
        both = (rows[:, None] * length + columns).flatten()
        picks = {batch: rows, length: columns, batch * length: both}
        for dim, size in enumerate(tensor.shape):
            if size in picks:
                tensor = tensor.index_select(dim, picks[size].to(tensor.device))
        return tensor


class _Size(int):
    """The size of a batch or a length, or a number made from one. It reports being compared."""

    trace: _Trace
    axes: Axes
    is_whole: bool  # the size of an axis of the step itself

    def __new__(cls, value: int, trace: _Trace, axes: Axes, is_whole: bool) -> "_Size":
        size = super().__new__(cls, value)
        size.trace, size.axes, size.is_whole = trace, axes, is_whole
        return size

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    def _compared(self, compare: Callable[[int, Any], Any], other: Any) -> Any:
        if isinstance(other, _Size):
            is_settled = self.is_whole and other.is_whole and self.axes == other.axes
        elif isinstance(other, int | float):
            is_long = self.axes == _LENGTH and other >= self.trace.max_length
            is_settled = self.is_whole and (other <= 0 or is_long)
        else:
            is_settled = True
        if not is_settled and _is_users(sys._getframe(2)):
            self.trace.branched_on |= self.axes
        return compare(int(self), int(other) if isinstance(other, _Size) else other)

    def _combined(self, method: Callable[[int, Any], Any], other: Any) -> Any:
        if type(result := method(self, other)) is not int:
            return result
        return _Size(result, self.trace, self.axes | getattr(other, "axes", _NEITHER), False)


def _add_operators() -> None:
    for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        compare = getattr(operator, name)
        setattr(_Size, name, lambda self, other, f=compare: self._compared(f, other))
    for side, name in itertools.product(("", "r"), ("add", "sub", "mul", "floordiv", "mod")):
        method = getattr(int, f"__{side}{name}__")
        setattr(_Size, method.__name__, lambda self, other, f=method: self._combined(f, other))


_add_operators()


def _stack() -> Iterator[FrameType]:
    """Yield the frames of the traced pass, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not trace_positions.__code__:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _passes_calls_on(module: str) -> bool:
    return module == __name__ or module.partition(".")[0] in ("torch", "einops")


def _is_users(frame: FrameType) -> bool:
    """Code that was edited and run again by `exec` has a library's globals, but no file."""
    return not is_library(_module_of(frame)) or frame.f_code.co_filename == "<string>"


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_mask(index: object) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


def _takes_all(index: object, size: int) -> bool:
    """Whether an index takes the whole of an axis, however long that is."""
    if not isinstance(index, slice) or index.start or index.step not in (None, 1):
        return False
    stop = index.stop
    return stop is None or (isinstance(stop, _Size) and stop.is_whole and int(stop) == size)


def _is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    one, other = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
    return bool((one - other).norm() <= 1e-2 * other.norm())
