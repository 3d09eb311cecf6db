"""Tells whether a value that a user's hooks or patches read has changed, such as a steering scale.

It follows closures, globals and arguments, their items, and the attributes that the code names. A
*record* is a place that the code writes to, such as a list of activations, and is not watched.
If all the code is hooks that only record, nothing is.
"""

import argparse
import contextlib
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from operator import call, is_
from typing import Any

import numpy as np

from .bytecode import Names, may_change_arguments, names_in, returns_nothing
from .patches import is_library

_MAX_PLACES = 8192
_MAX_ITEMS = 1024  # of a container, past which only its length is watched
_MAX_BYTES = 1 << 18  # of a NumPy array, which has no count of writes and so is compared
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PLAIN = (int, float, str, bytes, frozenset, type(None))
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
# Attributes that Python, or a torch module from outside the model, reads unnamed.
_IMPLIED = ("__call__", "__getattr__", "__getitem__", "forward")
_IMPLIED_BY_TORCH = ("_parameters", "_buffers", "_modules")
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

Read = Callable[[], object]
Places = dict[Any, Read]  # by their keys
Path = tuple[Hashable, ...]  # the keys that lead to a place


class CodeWatch:
    """Any thread may ask it. It reads no array's values but NumPy's.

    Args:
        hooks: Functions that change nothing by returning None.
        patches: The rest of the user's functions.
        modules: The model's own, whose attributes another watch sees being set.
        run: Runs the model on that many tokens, to find the records.
        version: Gives a value that changes when an array is written to, and None for the rest.

    Attributes:
        values: What the code reads. The caller must watch the arrays among them for writes.
        reached: The ids of the containers and records that need no other watch.
    """

    def __init__(
        self,
        hooks: Collection[object],
        patches: Collection[object],
        modules: list[Any],
        run: Callable[[int], object],
        version: Callable[[Any], object],
    ) -> None:
        kinds = [kind for kind in dict.fromkeys(map(type, modules)) if _is_users(kind)]
        self._code = [*hooks, *patches, *kinds]
        self._modules = set(map(id, modules))
        self._held: dict[str, list[object]] = defaultdict(list)  # by the attribute's name
        self._names = Names(set(), {*_IMPLIED, *_IMPLIED_BY_TORCH}, set())
        self._records: set[Path] = set()
        if self._code:
            for module in modules:
                for name, value in vars(module).items():
                    if not (name in _IMPLIED_BY_TORCH or isinstance(value, _PLAIN)):
                        self._held[name].append(value)
        survey = self._look()
        if not (patches or kinds) and all(map(_returns_nothing, hooks)) and survey.only_looks():
            self._survey = _Survey(self._names, self._modules, self._records)  # which is empty
        else:
            self._find_records(run, version)
            self._survey = survey = self._look()
        self.values, self.reached = list(self._survey.leaves.values()), set(survey.seen)

    def has_changed(self) -> bool:
        before = self._survey
        if before.is_current():
            return False
        # A container that has been emptied of records, or replaced by its like, is no change.
        now = self._look()
        if now.leaves.keys() != before.leaves.keys() or not all(
            _is_same(value, before.leaves[path])
            and now.measured.get(path) == before.measured.get(path)
            for path, value in now.leaves.items()
        ):
            return True
        self._survey = now
        return False

    def _find_records(self, run: Callable[[int], object], version: Callable[[Any], object]) -> None:
        run(3)  # what only a first pass writes, such as a vector in another dtype, is no record
        before = self._look()
        versions = {path: version(value) for path, value in before.found.items()}
        run(2)
        after = self._look()
        self._records = {
            path
            for path, value in before.found.items()
            if after.found.get(path) is not value
            or after.measured.get(path) != before.measured.get(path)
            or version(value) != versions[path]
        }

    def _look(self) -> "_Survey":
        """Survey until no more code is found, since each function may name more attributes."""
        while True:
            known = sum(map(len, self._names))
            survey = _Survey(self._names, self._modules, self._records)
            for index, each in enumerate(self._code):
                survey.add((index,), each)
            for name in sorted(self._held.keys() & self._names.attributes):
                for index, each in enumerate(self._held[name]):
                    survey.add((name, index), each, is_watched=True)
            for name in self._held.keys() & self._names.tallies:
                survey.seen |= {id(each): ((name,), each) for each in self._held[name]}
            if sum(map(len, self._names)) == known:
                return survey


class _Survey:
    """What can be reached from some values at one moment.

    Attributes:
        found: The value in each place.
        leaves: Those that are compared, which is all but the containers that are looked into.
        measured: The lengths of containers, the contents of sets and NumPy arrays, and the first
            place of a value that is found again.
    """

    def __init__(self, names: Names, modules: set[int], records: set[Path]) -> None:
        self._names, self._modules, self._records = names, modules, records
        self.found: dict[Path, object] = {}
        self.leaves: dict[Path, object] = {}
        self.measured: dict[Path, object] = {}
        self.seen: dict[int, tuple[Path, object]] = {}  # by id, with where each was first found
        self._reads: list[Read] = []
        self._values: list[object] = []
        self._measures: list[Read] = []
        self._results: list[object] = []

    def is_current(self) -> bool:
        """Whether every place holds what it did. Its loops are written in C."""
        try:
            return list(map(call, self._measures)) == self._results and all(
                map(is_, map(call, self._reads), self._values)
            )
        except (IndexError, ValueError):  # a list has just shrunk, or a variable was deleted
            return False

    def only_looks(self) -> bool:
        """Whether the code that was found can change neither its arguments nor the model."""
        return not any(
            id(value) in self._modules
            or (type(value) is types.ModuleType and _is_users(value))
            or (type(value) is types.FunctionType and may_change_arguments(value.__code__))
            for value in self.found.values()
        )

    def add(self, root: Path, value: object, is_watched: bool = False) -> None:
        """`is_watched` says that only what is inside the value needs watching."""
        queue = deque([(root, value)])
        while queue and len(self.found) < _MAX_PLACES:
            path, value = queue.popleft()
            if id(value) in self.seen:
                if path not in self._records:
                    self.leaves[path], self.measured[path] = None, self.seen[id(value)][0]
                continue
            places, measure = self._places(value), _measure_of(value)
            if is_watched and path is root and places is None and measure is None:
                continue
            if path in self._records:
                if places is not None or measure is not None:
                    self.seen[id(value)] = path, value
                continue
            self.found[path] = self.leaves[path] = value
            if measure is not None:
                self.measured[path] = self._measure(measure)
            if places is None:
                continue
            self.seen[id(value)] = path, value
            if measure is not None:
                del self.leaves[path]  # a container's items speak for it
            for key, read in places.items():
                with contextlib.suppress(IndexError, ValueError):
                    queue.append(((*path, key), found := read()))
                    if (*path, key) not in self._records:
                        self._reads.append(read)
                        self._values.append(found)

    def _measure(self, measure: Read) -> object:
        self._measures.append(measure)
        self._results.append(measure())
        return self._results[-1]

    def _places(self, value: Any) -> Places | None:
        """How to read what is inside a value, or None if it is not looked into."""
        kind = type(value)
        if issubclass(kind, _PLAIN) or id(value) in self._modules:
            return None
        if kind is types.FunctionType:
            return self._variables(value)
        if kind in _WRAPPERS:
            return {name: partial(getattr, value, name) for name in _WRAPPERS[kind]}
        if issubclass(kind, dict | list | tuple | deque):
            if len(value) > _MAX_ITEMS:
                return None
            items: Places
            if issubclass(kind, dict):
                items = {(key,): partial(dict.get, value, key) for key in list(dict.keys(value))}
            else:
                items = {(at,): partial(value.__getitem__, at) for at in range(len(value))}
            return {**items, **(self._attributes(value) if _is_users(kind) else {})}
        if issubclass(kind, types.ModuleType):
            is_own = _is_users(value) and not _is_installed(vars(value))
            return self._attributes(value) if is_own else None
        if issubclass(kind, type):
            return self._attributes(value) if _is_users(value) else None
        is_module = "_modules" in _state(value)
        if is_module or kind in _NAMESPACES or (_is_users(kind) and not _is_array(kind)):
            return self._attributes(value)
        return None

    def _variables(self, function: types.FunctionType) -> Places:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        reads: Places = {
            name: partial(getattr, cell, "cell_contents") for name, cell in cells.items()
        }
        if is_library(function.__globals__.get("__name__", "")):  # maybe a decorator's wrapper
            return {name: read for name, read in reads.items() if _gives_callable(read)}
        names = names_in(function.__code__)
        self._names.attributes.update(names.attributes)
        self._names.tallies.update(names.tallies)
        scope = function.__globals__
        variables = names.variables & reads.keys() if _is_installed(scope) else names.variables
        places: Places = {
            name: reads.get(name) or partial(scope.get, name) for name in sorted(variables)
        }
        others = ("__code__", "__defaults__", "__kwdefaults__")
        defaults: Places = {name: partial(getattr, function, name) for name in others}
        attributes = self._attributes(function).items()
        return {**defaults, **{(key,): read for key, read in attributes}, **places}

    def _attributes(self, owner: Any) -> Places:
        state, named = _state(owner), self._names.attributes
        self._measure(partial(len, state))  # for an attribute that it does not have yet
        places: Places = {
            name: partial(state.get, name) for name in sorted(named.intersection(state))
        }
        if isinstance(owner, type):
            return places | {"__bases__": partial(getattr, owner, "__bases__")}
        for name in sorted(named) if hasattr(type(owner), "__slots__") else ():
            if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
                places[name] = partial(getattr, owner, name, None)
        return places | {"__class__": partial(type, owner)}


def _returns_nothing(hook: object) -> bool:
    while isinstance(hook, partial | types.MethodType):
        hook = hook.func if isinstance(hook, partial) else hook.__func__
    function = hook if isinstance(hook, types.FunctionType) else type(hook).__call__
    return isinstance(function, types.FunctionType) and returns_nothing(function.__code__)


def _measure_of(value: Any) -> Read | None:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return value.tobytes if value.nbytes <= _MAX_BYTES else None
    if issubclass(kind, set) and len(value) <= _MAX_ITEMS:
        return value.copy
    return partial(len, value) if issubclass(kind, dict | list | tuple | deque | set) else None


def _state(owner: object) -> Mapping[str, object]:
    return getattr(owner, "__dict__", {})


def _is_users(owner: type | types.ModuleType) -> bool:
    return not is_library(str(owner.__module__ if isinstance(owner, type) else owner.__name__))


def _is_installed(scope: Mapping[str, object]) -> bool:
    """Whether these are the globals of an installed package, which would lead to all its code."""
    file = str(scope.get("__file__"))
    return "-packages" in file or file.startswith(_STANDARD_LIBRARY)


def _is_array(kind: type) -> bool:
    return hasattr(kind, "__dlpack__")


def _gives_callable(read: Read) -> bool:
    try:
        return callable(read())
    except ValueError:  # a variable that has no value yet
        return False


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _PLAIN) and one == other)
