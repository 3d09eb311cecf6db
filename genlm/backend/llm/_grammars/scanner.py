"""Reads the text of a Lark or GBNF grammar piece by piece."""

import re

from .time_limit import check_time

_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Scanner:
    """A position in a text. Before each piece, whatever matches `gap` is skipped."""

    def __init__(self, text: str, gap: re.Pattern[str], kind: str) -> None:
        self.text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self.position = 0
        self._gap, self._kind = gap, kind

    def sees(self, pattern: str) -> re.Match[str] | None:
        check_time()
        if gap := self._gap.match(self.text, self.position):
            self.position = gap.end()
        return re.compile(pattern).match(self.text, self.position)

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := self.sees(pattern):
            self.position = match.end()
        return match

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        found = self.text[self.position : self.position + 30].partition("\n")[0]
        raise self.error(f"expected {what}, not {repr(found) if found else 'the end of the line'}")

    def bounds(self, repeat: re.Match[str]) -> tuple[int, int | None]:
        """Those of a repeat, which is a sign or has groups for the least, a comma and the most."""
        if repeat[0] in _SIGNS:
            return _SIGNS[repeat[0]]
        least = int(repeat[1] or 0)
        most = int(repeat[3]) if repeat[3] else None if repeat[2] else least
        if most is not None and most < least:
            raise self.error(f"the repeat {repeat[0]} ends before it starts")
        return least, most

    def error(self, problem: str, position: int | None = None) -> ValueError:
        line = self.text.count("\n", 0, self.position if position is None else position) + 1
        return ValueError(f"line {line} of the {self._kind} grammar: {problem}")
