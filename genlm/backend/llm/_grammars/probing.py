"""Finds forced bytes from masks, in the grammars where llguidance's own search would panic.

That happens where only a special token may follow a lexeme that has not been ended. The lexer ends
one as soon as it sees that nothing can extend it, but under `&` or `~` it may not see that.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from . import expressions as ex
from .cursor import Compilation, Cursor
from .expressions import Expr
from .lexing.places import Graph

NOTE = "\n// probe"  # ends the source of such a grammar

_FIRST_ID = re.compile(r"<\[(\d{1,9})")
_MAX_FORCED = 300  # bytes that are found at once
_OPAQUE = ex.And, ex.Not, ex.Shortest, ex.Native


def needs_probing(root: Expr) -> bool:
    """Whether a grammar, which is in lexemes, is one of those."""
    if not any(isinstance(each, ex.Token) for each in ex.walk(root)):
        return False
    graph = Graph(root)
    is_before_token = graph.gather([isinstance(p.terminal, ex.Token) for p in graph.places])
    terminals = {place.terminal for place in graph.places if is_before_token[place.end]}
    return any(
        not _is_endless(item) and any(isinstance(each, _OPAQUE) for each in ex.walk(item))
        for terminal in terminals
        for item in terminal.parts
    )


def _is_endless(expr: Expr) -> bool:
    """Whether it ends in free text, which can always go on. That is how a model's thoughts are."""
    match expr, expr.parts:
        case ex.Seq(), (*_, last):
            return _is_endless(last)
        case ex.And(), (first, second):
            lacking, other = (first, second) if isinstance(first, ex.Not) else (second, first)
            is_free = isinstance(other, ex.Seq) and other.parts[0] is ex.ANYTHING
            return is_free and isinstance(lacking, ex.Not) and _is_endless(lacking)
        case ex.Not(), (ex.Seq(parts=(ex.ANYTHING, ex.Literal(), ex.ANYTHING)),):
            return True
    return expr is ex.ANYTHING


class ProbingCursor(Cursor):
    """A cursor that never has llguidance force bytes."""

    def __init__(self, compilation: Compilation, lark: str, budgets: int) -> None:
        super().__init__(compilation)
        index = compilation.index
        ids = {int(each) for each in _FIRST_ID.findall(lark)}
        # One of these is allowed wherever a token is by its id, and not by its bytes.
        self._named = [i for i in ids if i < index.trie.vocab_size]
        self._named += [index.unnamed, *index.marks[:budgets]]
        self._forced: bytes | None = None

    def take(self, token: int) -> bool:
        self._forced = None
        return super().take(token)

    def take_allowed(self, tokens: Sequence[int]) -> None:
        self._forced = None
        super().take_allowed(tokens)

    def forced_bytes(self) -> bytes:
        """This may stop short of the end. The first call at a position releases the GIL."""
        if self._forced is None:
            self._forced = self._probe()
        return self._forced

    def mask(self) -> bytes:
        return self._computed_mask()

    def _probe(self) -> bytes:
        index, forced, at = self._compilation.index, b"", self
        while len(forced) < _MAX_FORCED and not at.is_complete:
            mask = at.mask()
            first = index.byte_ids[0]
            next_bytes = int.from_bytes(mask[first >> 3 :], "little") >> (first & 7)
            if any(mask[i >> 3] >> (i & 7) & 1 for i in self._named):
                bits = int.from_bytes(mask, "little")
                is_alone = bits.bit_count() == 1
                return forced + (b"\xff[%d]" % (bits.bit_length() - 1) if is_alone else b"")
            if next_bytes.bit_count() != 1:
                break
            forced += bytes([next_bytes.bit_length() - 1])
            at = self.copy() if at is self else at
            at.take_allowed([index.byte_ids[forced[-1]]])
        return forced
