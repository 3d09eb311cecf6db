"""Reads the text of a Lark or GBNF grammar piece by piece."""

import re

from .time_limit import check_time


class Scanner:
    """A position in a text. Before each piece, whatever matches `gap` is skipped."""

    def __init__(self, text: str, gap: re.Pattern[str], kind: str) -> None:
        self.text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self.position = 0
        self._gap, self._kind = gap, kind

    @property
    def is_at_end(self) -> bool:
        self._skip()
        return self.position == len(self.text)

    def sees(self, pattern: str) -> re.Match[str] | None:
        check_time()
        self._skip()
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

    def error(self, problem: str, position: int | None = None) -> ValueError:
        line = self.text.count("\n", 0, self.position if position is None else position) + 1
        return ValueError(f"line {line} of the {self._kind} grammar: {problem}")

    def _skip(self) -> None:
        if gap := self._gap.match(self.text, self.position):
            self.position = gap.end()
