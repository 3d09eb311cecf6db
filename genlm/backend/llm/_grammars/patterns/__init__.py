"""Regular expressions in Python's syntax: as expressions for masks, and as judges of texts."""

import functools
from typing import Any

import regex

from .. import expressions as ex
from ..expressions import Expr
from .backtracking import for_regex_package
from .syntax import parse
from .translation import Translation, caseless

__all__ = ["MATCH_SECONDS", "Pattern", "caseless"]

MATCH_SECONDS = 1.0


class Pattern:
    r"""A pattern, which means what it does in Python's `re`. A malformed one raises `ValueError`.

    Where Python rejects a pattern, what other dialects add is understood too, such as `\p{L}`.

    Args:
        text: The pattern.
        flags: Those of `re`.
        is_in_schema: `$` then matches only at the very end, as JSON Schema has it, and the name of
            a special token is plain text.
    """

    def __init__(self, text: str, flags: int = 0, *, is_in_schema: bool = False) -> None:
        self.text = text
        self._tree = parse(text, flags, is_in_schema)

    @property
    def is_plain(self) -> bool:
        """Whether `whole_texts` says all about it, whatever stands around its match."""
        return not (self._tree.looks_around or self._tree.looks_at_lines) and self.whole_texts()[1]

    def matched_texts(self) -> Expr:
        """A regular expression for at least all that it can match inside a longer text."""
        return Translation(self._tree).anywhere(self._tree.items, self._tree.flags)

    def whole_texts(self) -> tuple[Expr, bool]:
        """A regular expression for the texts that `fullmatch` takes, and whether it is exact.

        If it is not exact, it holds too much.
        """
        translation = Translation(self._tree)
        return translation.of_pattern(ex.EMPTY, at_start=True), translation.is_exact

    def searched_texts(self) -> tuple[Expr, bool]:
        """As `whole_texts`, for the texts in which `search` finds it."""
        translation = Translation(self._tree)
        first, later = (translation.of_pattern(ex.ANYTHING, each) for each in (True, False))
        if first is later:
            return ex.seq(ex.ANYTHING, first), translation.is_exact
        return ex.alt(first, ex.seq(ex.repeat(ex.ANY_CHAR, 1), later)), translation.is_exact

    def fullmatch(self, text: str) -> bool:
        """As in `re`, but this raises `ValueError` after `MATCH_SECONDS`."""
        return bool(self._run("fullmatch", text))

    def search(self, text: str) -> bool:
        """As in `re`, but this raises `ValueError` after `MATCH_SECONDS`."""
        return bool(self._run("search", text))

    def match_end(self, text: str, start: int) -> int | None:
        """Where its match from `start` ends, if it has one. The time limit holds here too."""
        match = self._run("match", text, start)
        return match and match.end()

    def _run(self, method: str, text: str, start: int = 0) -> Any:
        try:
            return getattr(self._compiled, method)(text, start, timeout=MATCH_SECONDS)
        except TimeoutError:
            raise ValueError(
                f"the pattern {self.text!r:.80} takes over {MATCH_SECONDS:g} s to judge the text "
                f"{text!r:.80}; write it so that it backtracks less"
            ) from None

    @functools.cached_property
    def _compiled(self) -> "regex.Pattern[str]":
        return regex.compile(for_regex_package(self._tree), regex.V0, cache_pattern=False)
