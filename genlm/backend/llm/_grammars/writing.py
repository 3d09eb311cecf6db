"""Writes a grammar whose text is all in lexemes as Lark, in llguidance's dialect."""

import json
from collections import Counter

from . import characters
from . import expressions as ex
from .expressions import Expr
from .time_limit import check_time

_MAX_DEPTH = 8  # of brackets in one line. llguidance takes 30.
_MAX_STRETCH = 100
_MAX_COUNT = 2**31 - 2
_ANY_TOKEN = "256"  # stands for a token whose id is not yet known


def as_lark(root: Expr) -> str:
    return _Writer(root).text


def _stops(root: Expr) -> dict[Expr | None, list[Expr]]:
    """Parts that divide every chain into short stretches, the farthest first.

    They are listed under the innermost part around them that a cycle leads back to, or under None.
    That part must have been begun before them, or the way back would lead on through the grammar.
    """
    heights: dict[Expr, int] = {}
    returned_to: set[Expr] = set()
    stops: list[Expr] = []
    inner: dict[Expr | None, list[Expr]] = {}
    has_long_chain = False
    has_parameters = any(isinstance(each, ex.Rule) and each.has_parameter for each in ex.walk(root))
    seen, stack = {root}, [(root, iter(ex.children(root)), 0)]
    while stack:
        expr, children, earlier = stack[-1]
        if (child := next(children, None)) is None:
            stack.pop()
            heights[expr] = 1 + max((heights.get(c, 0) for c in ex.children(expr)), default=0)
            can_stop = not expr.has_parameter if isinstance(expr, ex.Rule) else expr.is_regular
            is_cycle = expr in returned_to and (can_stop or not has_parameters)
            has_long_chain |= len(stack) > _MAX_STRETCH or heights[expr] > _MAX_STRETCH
            if is_cycle:
                inner[expr], stops[earlier:] = stops[earlier:], []
            if is_cycle or (can_stop and heights[expr] > _MAX_STRETCH):
                heights[expr] = 0
                stops.append(expr)
        elif child not in seen:
            seen.add(child)
            stack.append((child, iter(ex.children(child)), len(stops)))
        elif child not in heights:
            returned_to.add(child)
    return inner | {None: stops} if has_long_chain else {}


class _Writer:
    """Gives a line of its own to each rule and lexeme, and to each part that is shared or deep."""

    def __init__(self, root: Expr) -> None:
        self._uses = Counter(child for expr in ex.walk(root) for child in ex.children(expr))
        self._names: dict[Expr, str] = {}
        self._named: list[Expr] = []
        self._stops = _stops(root)
        lines = [f"start: {self._unused(None)}{self._options(root, 0)}"]
        for expr in self._named:  # which grows meanwhile
            lines.append(self._line(expr))
        self.text = "\n".join(lines)

    def _unused(self, expr: Expr | None) -> str:
        """llguidance compiles by recursion from `start`. An option that no text takes makes it
        meet the parts of a long chain from the far end, a short stretch at a time.
        """
        stops = " ".join(map(self._name, self._stops.get(expr, ())))
        return rf"/[^\s\S]/ {stops} | " if stops else ""

    def _line(self, expr: Expr) -> str:
        name = self._names[expr]
        if isinstance(expr, ex.Rule):
            # A body that a cycle leads back to must be compiled once, under its own name.
            if expr.body in self._stops and not expr.has_parameter:
                return f"{name}: {self._unused(expr)}{self._name(expr.body)}"
            if not expr.has_parameter:
                return f"{name}: {self._unused(expr)}{self._options(expr.body, 0)}"
            return f"{name}::_ : {self._options(expr.body, 0, is_inline=True)}"
        if isinstance(expr, ex.Lexeme):
            budget = f"[max_tokens={expr.max_tokens}]" if expr.max_tokens else ""
            return f"{name}{budget}: {self._atom(expr.parts[0], 0)}"
        return f"{name}: {self._unused(expr)}{self._options(expr, 0)}"

    def _options(self, expr: Expr, depth: int, is_inline: bool = False) -> str:
        if isinstance(expr, ex.Alt):
            return " | ".join(self._option(each, depth, is_inline) for each in expr.parts)
        return self._inside(expr, depth, is_inline)

    def _option(self, expr: Expr, depth: int, is_inline: bool) -> str:
        write = self._inside if isinstance(expr, ex.Annotated) else self._atom
        return write(expr, depth, is_inline)

    def _inside(self, expr: Expr, depth: int, is_inline: bool) -> str:
        """An expression without brackets around it."""
        if isinstance(expr, ex.Chars):
            return f"/{characters.as_class(expr.members)}/"
        if not expr.parts or isinstance(expr, ex.Lexeme):
            return self._atom(expr, depth, is_inline)
        if isinstance(expr, ex.Native):
            return expr.source
        if isinstance(expr, ex.Shortest):
            whole = self._name(expr.parts[0])
            return f"{whole} & ~({whole} /(?s:.+)/)"
        if isinstance(expr, ex.And) and not all(isinstance(part, ex.Not) for part in expr.parts):
            # A bare `~` is safe here, and llguidance's quick masks inside strings need it.
            return " & ".join(
                f"~{self._atom(part.parts[0], depth, is_inline)}"
                if isinstance(part, ex.Not)
                else self._atom(part, depth, is_inline)
                for part in expr.parts
            )
        atoms = [self._atom(part, depth, is_inline) for part in expr.parts]
        match expr:
            case ex.Repeat(least, most):
                if max(least, most or 0) > _MAX_COUNT:
                    raise ValueError(f"a repeat's bound is over {_MAX_COUNT:,}")
                count = "" if most is None else most
                signs = {(0, None): "*", (1, None): "+", (0, 1): "?"}
                return atoms[0] + signs.get((least, most), f"{{{least},{count}}}")
            case ex.And():
                return " & ".join(atoms)
            case ex.Not():  # `~` alone would hold bytes that are no text, such as special tokens'
                return f"/(?s:.*)/ & ~{atoms[0]}"
            case ex.Annotated(note):
                return atoms[0] + note
        return " ".join(atoms)

    def _atom(self, expr: Expr, depth: int, is_inline: bool = False) -> str:
        check_time()
        match expr:
            case ex.Literal(text):
                return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
            case ex.Token(_, ids):
                return ids if ids.startswith("<") else f"<[{ids or _ANY_TOKEN}]>"
            case ex.Rule() | ex.Lexeme():
                return self._name(expr)
        if expr is ex.EMPTY:
            return '""'
        if is_inline or (self._uses[expr] == 1 and depth < _MAX_DEPTH):
            return f"({self._options(expr, depth + 1, is_inline)})"
        return self._name(expr)

    def _name(self, expr: Expr) -> str:
        if expr not in self._names:
            is_terminal = expr.is_regular or (isinstance(expr, ex.Lexeme) and not expr.max_tokens)
            self._names[expr] = f"{'T' if is_terminal else 'r'}{len(self._named)}"
            self._named.append(expr)
        return self._names[expr]
