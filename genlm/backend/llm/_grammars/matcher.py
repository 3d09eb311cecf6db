"""Follows one text through a grammar, token by token."""

import json
import re

import llguidance

from . import probing
from .budgets.cursor import BudgetCursor
from .budgets.header import read_header
from .cursor import Compilation, Cursor, MatcherError, special_at_start
from .limits import LIMITS
from .spelling import CONTEXT, Spelling
from .vocabulary import SPECIAL, Index

__all__ = ["Compilation", "Matcher", "MatcherError"]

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
        self._doubted: Spelling | None = None  # its tokens past the sure ones may follow the run
        self._owed: tuple[int, ...] = ()  # the cursor takes a run's tokens together, at its end
        self._find_run()

    @property
    def forced(self) -> int | None:
        """The next token, if it is part of a forced text."""
        return self._run[-1] if self._run else None

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return self._caught_up().is_complete

    @property
    def must_end(self) -> bool:
        return self._caught_up().must_end

    def copy(self) -> "Matcher":
        duplicate = object.__new__(Matcher)
        vars(duplicate).update(vars(self), _cursor=self._cursor.copy(), _run=self._run.copy())
        return duplicate

    def take(self, token: int) -> bool:
        """Advance by a token. Forced text may come in any tokens.

        Returns False if the grammar rejects it, and the matcher is then of no more use.
        """
        run = self._run
        if is_forced := bool(run) and run.pop() == token:
            self._owed += (token,)
        elif not self._caught_up().take(token):
            return False
        self.length += 1
        text = self._index.texts[token]
        self._before = text and (self._before + text)[-CONTEXT:]
        if is_forced and run:
            return True
        if isinstance(cursor := self._caught_up(), BudgetCursor):
            self._cursor = cursor.plainest()
        if is_forced and self._doubted is not None:
            self._settle(self._doubted)
        else:
            self._find_run()
        return True

    def mask(self) -> bytes:
        """The tokens that may come next in any spelling, as bits. Releases the GIL.

        The bytes past the vocabulary's mean nothing. At a dead end there are no tokens, and the
        matcher is of no more use.
        """
        return self._caught_up().mask()

    def counters(self) -> str:
        """llguidance's counts of its work, for `Footprint.update`."""
        return self._cursor.counters()

    def _caught_up(self) -> Cursor | BudgetCursor:
        if self._owed:
            tokens, self._owed = self._owed, ()
            self._cursor.take_allowed(tokens)
        return self._cursor

    def _find_run(self) -> None:
        self._run, self._doubted = [], None
        if not (self._may_force and (forced := self._cursor.forced_bytes())):
            return
        if SPECIAL in forced:
            if (token := special_at_start(forced)) is not None:
                self._run = [token]
                return
            if not (forced := forced.partition(bytes([SPECIAL]))[0]):
                return
        tokens, doubts, sure = spelling = self._index.speller.spell(self._before, forced)
        if not doubts:
            self._run = [*reversed(tokens)]
        elif sure[0]:  # each doubt is tried from the cursor, which is faster from close by
            self._run, self._doubted = [*reversed(tokens[: sure[0]])], spelling
        else:
            self._settle(spelling)

    def _settle(self, spelling: Spelling) -> None:
        """Find how the run goes on, after the tokens that are sure whatever follows."""
        tokens, doubts, sure = spelling
        rest = tokens[sure[0] :]
        text = b"".join([self._index.texts[token] for token in rest])
        doubt = self._cursor.first_allowed(text, rest, doubts)
        self._run = [*reversed(rest if doubt is None else tokens[sure[0] : sure[doubt]])]
        self._doubted = None
        if sure[0] and not self._run and self._cursor.forced_bytes() != text:
            self._find_run()  # only the start of the forced text was spelled
