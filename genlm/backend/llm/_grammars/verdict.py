"""Judges a finished text, in a grammar some of whose rules have a judge.

To find which piece of the text such a rule stands for, the text is parsed again. It passes if it
has one parse in which every judge is content.
"""

from collections import defaultdict
from collections.abc import Iterable

from . import expressions as ex
from .automata import Automata
from .expressions import Expr
from .patterns import Pattern

_MAX_STATES = 50_000  # that are kept between texts

_Start = tuple[Expr, int]  # an expression, and where in the text it begins
_Item = tuple[Expr, int, int]  # the same, and how many of its parts have been read


class TerminalJudge:
    """Judges a terminal that looks at the text around it. As in lark, it has one match at most."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern

    def __call__(self, text: str, start: int = 0, end: int | None = None) -> str | None:
        if self._pattern.match_end(text, start) == (len(text) if end is None else end):
            return None
        return f"{text[start:end]!r:.60} does not match {self._pattern.text!r:.80} where it stands"


class Verdict:
    """Any thread may use it."""

    def __init__(self, root: Expr) -> None:
        self._root = root
        self._automata = Automata()

    def objection(self, text: str) -> str | None:
        """What is wrong with a text that the masks allow, if anything."""
        root = self._root
        if isinstance(root, ex.Rule) and root.judge is not None:
            return root.judge(text)
        if len(self._automata) > _MAX_STATES:
            self._automata = Automata()
        parse = _Parse(root, text, self._automata)
        if len(text) in parse.ends[root, 0]:
            return None
        return parse.objections[max(parse.objections)] if parse.objections else _NO_PARSE


_NO_PARSE = "the text is not one of the grammar's"


class _Parse:
    """Earley's algorithm, on expressions."""

    def __init__(self, root: Expr, text: str, automata: Automata) -> None:
        self.ends: dict[_Start, set[int]] = {}
        self.objections: dict[int, str] = {}  # by where the rejected piece ends
        self._text, self._automata = text, automata
        self._waiting: defaultdict[_Start, list[_Item]] = defaultdict(list)
        self._seen: set[tuple[_Item, int]] = set()
        self._left: list[tuple[_Item, int]] = []
        self._begin(root, 0)
        while self._left:
            if (entry := self._left.pop()) not in self._seen:
                self._seen.add(entry)
                self._go_on(*entry)

    def _begin(self, expr: Expr, start: int) -> None:
        if (expr, start) in self.ends:
            return
        if expr.is_regular:
            self.ends[expr, start] = set(self._automata.ends(expr, self._text, start))
        elif isinstance(expr, ex.Token):
            self.ends[expr, start] = set(self._token_ends(expr.name, start))
        else:
            self.ends[expr, start] = set()
            self._left.append(((expr, start, 0), start))

    def _token_ends(self, name: str, start: int) -> Iterable[int]:
        if not name:  # it is given by id, so its text is not known
            return range(start, len(self._text) + 1)
        return [start + len(name)] if self._text.startswith(name, start) else []

    def _go_on(self, item: _Item, position: int) -> None:
        expr, start, count = item
        following = count + 1
        if isinstance(expr, ex.Seq):
            parts, is_done = expr.parts[count : count + 1], count == len(expr.parts)
        elif isinstance(expr, ex.Repeat):
            parts, is_done = () if count == expr.most else expr.parts, count >= expr.least
            if expr.most is None:
                following = min(following, expr.least)
        else:
            parts, is_done = () if count else ex.children(expr), bool(count)
        for part in parts:
            self._begin(part, position)
            self._waiting[part, position].append(after := (expr, start, following))
            # A repeat gains nothing by empty parts once it has enough, and may have room for many.
            is_idle = isinstance(expr, ex.Repeat) and is_done
            ends = self.ends[part, position]
            self._left += [(after, end) for end in ends if end > position or not is_idle]
        if is_done and position not in self.ends[expr, start]:
            self._end(expr, start, position)

    def _end(self, expr: Expr, start: int, end: int) -> None:
        judge = expr.judge if isinstance(expr, ex.Rule) else None
        if isinstance(judge, TerminalJudge):
            objection = judge(self._text, start, end)
        else:
            objection = judge(self._text[start:end]) if judge else None
        if objection:
            self.objections[end] = objection
            return
        self.ends[expr, start].add(end)
        self._left += [(item, end) for item in self._waiting[expr, start]]
