"""The expression for `Grammar.text`, and what an engine is told of its budget."""

import contextlib
import functools
import operator
import sys

from . import characters
from . import expressions as ex
from .budgets.header import MAX_BUDGETS, Budget, mark_name, write_header
from .expressions import Expr

# Sets of last bytes are integers, with one more bit for the empty text.
_EMPTY = 1 << 256
_CONTINUING = (1 << 0xC0) - (1 << 0x80)  # what a character past ASCII ends with
_FEW_STARTS = 32  # characters; each one in a free text opens another reading of it

_Paths = dict[int, Expr]  # what may stand here since each free text, or since the start for 0


def free_text(until: str | None, max_tokens: int | None = None) -> Expr:
    """Any text, up to and including the first `until`."""
    texts = ex.ANYTHING
    if until is not None:
        texts = ex.shortest(ex.seq(texts, ex.literal(until, names_tokens=True)))
    return texts if max_tokens is None else ex.budgeted(texts, until or "", max_tokens)


def without_budgets(root: Expr) -> Expr:
    if not _holding_budgets(root):
        return root
    return ex.rewrite(root, lambda expr: expr.parts[0] if isinstance(expr, ex.Budgeted) else expr)


def with_marks(root: Expr) -> tuple[str, Expr]:
    """The header of a grammar's source, and the grammar with a mark for each text with a budget."""
    if (faster := _with_endless_budgets(root)) is not root:
        with contextlib.suppress(ValueError):  # the limits on budgets are only for the user's own
            return _marked(faster)
    return _marked(root)


def _with_endless_budgets(root: Expr) -> Expr:
    """Give a budget to free text that runs into a rule, as in `text() + json(...)`.

    llguidance could only parse such text a character at a time, with masks 100 times as slow.
    """
    if isinstance(root, ex.Alt) and not root.is_regular:
        parts = [_with_endless_budgets(p) if isinstance(p, ex.Seq) else p for p in root.parts]
        return ex.with_parts(root, parts)
    if not isinstance(root, ex.Seq) or root.is_regular:
        return root
    parts = list(root.parts)
    for at in (at for at, part in enumerate(root.parts) if part is ex.ANYTHING):
        rest = root.parts[at + 1 :]
        if isinstance(next((p for p in rest if not p.is_regular), None), ex.Rule | ex.Alt):
            starts = ex.settled(following := ex.seq(*rest), 0, _first_of)[following]
            if (starts & characters.ASCII).bit_count() <= _FEW_STARTS:
                parts[at] = ex.budgeted(ex.ANYTHING, "", sys.maxsize)
    return ex.with_parts(root, parts)


def _marked(root: Expr) -> tuple[str, Expr]:
    if not (holders := _holding_budgets(root)):
        return "", root
    for each in ex.walk(root):
        if isinstance(each, ex.Token) and each.ids.startswith(("*", "^")):
            raise ValueError(
                f"<[{each.ids}]> cannot stand in a grammar with Grammar.text(max_tokens=...); "
                "give the ids that it allows as ranges, such as <[0-99,200-299]>"
            )
    marker = _Marker(holders)
    root, _ = marker.visit(root, {0: ex.EMPTY})
    return write_header(marker.budgets), root


def _holding_budgets(root: Expr) -> set[Expr]:
    """The expressions that have a budget, or a part with one. Only `+` and `|` make those."""
    holders: set[Expr] = set()
    for expr in ex.walk(root):
        if isinstance(expr, ex.Budgeted) or not holders.isdisjoint(expr.parts):
            holders.add(expr)
    return holders


class _Marker:
    """Gives each use of a free text its own mark, so that one mark is always followed alike."""

    def __init__(self, holders: set[Expr]) -> None:
        self.budgets: list[Budget] = []
        self._holders = holders

    def visit(self, expr: Expr, paths: _Paths) -> tuple[Expr, _Paths]:
        """An expression with marks, and the paths after it."""
        if expr not in self._holders:
            return expr, {number: ex.seq(path, expr) for number, path in paths.items()}
        if isinstance(expr, ex.Budgeted):
            return self._mark(expr, paths)
        parts = []
        joined: _Paths = {}
        for part in expr.parts:
            marked, after = self.visit(part, paths)
            parts.append(marked)
            if isinstance(expr, ex.Seq):
                joined = paths = after
            else:
                joined |= {n: ex.alt(path, joined.get(n, ex.NOTHING)) for n, path in after.items()}
        return ex.with_parts(expr, parts), joined

    def _mark(self, expr: ex.Budgeted, paths: _Paths) -> tuple[Expr, _Paths]:
        if len(self.budgets) == MAX_BUDGETS:
            raise ValueError(
                f"a grammar may have at most {MAX_BUDGETS} texts with max_tokens; "
                "leave it out of some, or generate the parts in calls of their own"
            )
        (texts,), head, rest = expr.parts, "", ex.EMPTY
        if not texts.is_regular:  # `until` has a special token, so llguidance matches `until`
            token = next(part for part in texts.parts if isinstance(part, ex.Token))
            head = expr.until.partition(token.name)[0]
            rest = ex.seq(ex.literal(head), *texts.parts[texts.parts.index(token) :])
        after = {number: _last_bytes(path) for number, path in paths.items()}
        is_closed = bool(expr.until) and texts.is_regular
        self.budgets.append(
            Budget(expr.max_tokens, expr.until.encode(), is_closed, head.encode(), after)
        )
        name = mark_name(number := len(self.budgets))
        return ex.seq(ex.token(name, name), rest), {number: rest}


def _last_bytes(root: Expr) -> bytes:
    """At least the bytes that an expression's texts may end with, unless a `Token` ends them."""
    found = ex.settled(root, 0, _last_of)
    return bytes(byte for byte in range(256) if found[root] >> byte & 1)


def _first_of(expr: Expr, inner: list[int]) -> int:
    """As `_last_of`, for first bytes. Only the bits of ASCII and of the empty text are of use."""
    if isinstance(expr, ex.Literal):
        return 1 << expr.text.encode()[0]
    return _last_of(expr, inner[::-1])


def _last_of(expr: Expr, inner: list[int]) -> int:
    match expr:
        case ex.Chars(members):
            return members & characters.ASCII | (_CONTINUING if members >> 128 else 0)
        case ex.Literal(text):
            return 1 << text.encode()[-1]
        case ex.Seq():
            return functools.reduce(lambda a, b: b ^ _EMPTY | a if b & _EMPTY else b, inner, _EMPTY)
        case ex.Repeat(0):
            return inner[0] | _EMPTY
        case ex.And():
            return functools.reduce(operator.and_, inner)
        case ex.Not():
            return characters.ASCII | _CONTINUING | _EMPTY
    return functools.reduce(operator.or_, inner, 0)
