"""Follows one text through a grammar, token by token."""

import copy
import json
import re

import llguidance

from . import probing
from .budgets.cursor import BudgetCursor
from .budgets.header import read_header
from .cursor import NO_TOKEN_FITS, Compilation, Cursor, MatcherError, special_at_start, tidy
from .limits import LIMITS
from .spelling import CONTEXT
from .vocabulary import SPECIAL, Index

__all__ = ["NO_TOKEN_FITS", "Compilation", "Matcher", "MatcherError", "tidy"]

_LIMITS = llguidance.LLParserLimits(**LIMITS)  # type: ignore[arg-type]
_NO_FORCING = re.compile(r'^%llguidance\s*\{[^}]*"no_forcing"\s*:\s*true', re.MULTILINE)


class Matcher:
    """A position in a grammar. One thread at a time may use it. Methods may raise `MatcherError`.

    Where the grammar leaves no choice of text, the tokens that the tokenizer is sure to give that
    text are forced. Such a run is found once, at its start, and `forced` then gives it out. So what
    is allowed depends on the tokens so far alone, and not on where calls began and ended.
    """

    def __init__(self, index: Index, source: bytes) -> None:
        try:
            (grammar,) = json.loads(source)["grammars"]
            lark: str = grammar["lark_grammar"]
            budgets = read_header(lark)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise MatcherError(f"its source is malformed: {error}") from error
        self.compilation = Compilation(index, lark, _LIMITS)
        self.length = 0  # how many tokens it has taken
        self._index = index
        start = Cursor(self.compilation)
        if lark.endswith(probing.NOTE):
            start = probing.ProbingCursor(self.compilation, lark, len(budgets))
        self._cursor = BudgetCursor(index, budgets, start) if budgets else start
        self._may_force = not _NO_FORCING.search(lark)
        self._before = b""  # the end of the text, since the last special token
        self._run: list[int] = []  # the forced tokens that are left, last first
        self._find_run()

    @property
    def forced(self) -> int | None:
        """The next token, if it is part of a forced text."""
        return self._run[-1] if self._run else None

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return self._cursor.is_complete

    @property
    def must_end(self) -> bool:
        return self._cursor.must_end

    def copy(self) -> "Matcher":
        duplicate = copy.copy(self)
        duplicate._cursor, duplicate._run = self._cursor.copy(), self._run.copy()
        return duplicate

    def take(self, token: int) -> bool:
        """Advance by a token. Forced text may come in any tokens.

        Returns False if the grammar rejects it, and the matcher is then of no more use.
        """
        if not self._cursor.take(token):
            return False
        if isinstance(self._cursor, BudgetCursor):
            self._cursor = self._cursor.plainest()
        self.length += 1
        text = self._index.texts[token]
        self._before = text and (self._before + text)[-CONTEXT:]
        if not (self._run and self._run.pop() == token and self._run):
            self._find_run()
        return True

    def mask(self) -> bytes:
        """The tokens that may come next in any spelling, as bits. Releases the GIL.

        The bytes past the vocabulary's mean nothing. At a dead end there are no tokens, and the
        matcher is of no more use.
        """
        return self._cursor.mask()

    def counters(self) -> str:
        """llguidance's counts of its work, for `Footprint.update`."""
        return self._cursor.counters()

    def _find_run(self) -> None:
        self._run = []
        if not (self._may_force and (forced := self._cursor.forced_bytes())):
            return
        if (token := special_at_start(forced)) is not None:
            self._run = [token]
            return
        if not (forced := forced.partition(bytes([SPECIAL]))[0]):
            return
        text, tokens, doubts, sure = self._index.speller.spell(self._before, forced)
        doubt = self._cursor.first_allowed(text, tokens, doubts) if doubts else None
        self._run = list(reversed(tokens if doubt is None else tokens[: sure[doubt]]))
