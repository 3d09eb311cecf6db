"""Reads from a function's bytecode which names it uses, and whether it only looks at its input."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import NamedTuple

import torch

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_APPENDS = ("append", "extend")
_READERS = {*dir(torch.Tensor), *_APPENDS, "get", "items", "logits", "last_hidden_state"}
_WRITERS = ("setattr", "delattr", "getattr", "exec", "eval", "setitem", "copyto")


class Names(NamedTuple):
    """The names that some code reads."""

    variables: set[str]  # globals and free variables
    attributes: set[str]
    tallies: set[str]  # of either kind, where it only appends to them or adds 1


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """The names that a function reads, with the functions that it defines."""
    names = Names(set(), set(), set())
    for each in with_inner(code):
        # A string may be given to `getattr`.
        names.attributes.update(text for text in each.co_consts if isinstance(text, str))
        steps = _steps(each)
        for step, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
            is_attribute = step.opname in _ATTRIBUTE_LOADS
            if not (is_attribute or _is_outside(step, code)):
                continue
            if second.argval in _APPENDS or (second.argval == 1 and third.argrepr == "+="):
                names.tallies.add(step.argval)
            else:
                (names.attributes if is_attribute else names.variables).add(step.argval)
    return names


def returns_nothing(code: types.CodeType) -> bool:
    return all(
        (before.opname, before.argval) == ("LOAD_CONST", None) and not step.is_jump_target
        if step.opname == "RETURN_VALUE"
        else step.opname != "RETURN_CONST" or step.argval is None
        for before, step in itertools.pairwise(_steps(code))
    )


@functools.lru_cache(maxsize=1024)
def may_change_arguments(code: types.CodeType) -> bool:
    """False only if a function writes to nothing but `self`, globals and free variables."""
    for each in with_inner(code):
        keywords = (item for item in each.co_consts if isinstance(item, tuple))
        if any("inplace" in names or "out" in names for names in keywords):
            return True
        steps = _steps(each)
        # An expression such as `self.seen[name]` starts in the source where its first name does.
        outside = {_start(s) for s in steps if _is_outside(s, code) or s.argval == "self"} - {None}
        for step in steps:
            is_attribute = step.opname in _ATTRIBUTE_LOADS
            if (is_attribute or step.opname == "LOAD_GLOBAL") and (
                step.argval.endswith("_") or step.argval in _WRITERS
            ):
                return True
            is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            is_unknown = is_attribute and step.argval not in _READERS
            if (is_in_place or is_unknown or step.opname in _STORES) and (
                _start(step) not in outside
            ):
                return True
    return False


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _is_outside(step: dis.Instruction, function: types.CodeType) -> bool:
    """Whether a step loads a global, or a variable from the function's closure."""
    is_free = step.opname == "LOAD_DEREF" and step.argval in function.co_freevars
    return is_free or step.opname == "LOAD_GLOBAL"


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions that it defines."""
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from with_inner(each)
