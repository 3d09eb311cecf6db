"""Parses GBNF, the grammars of llama.cpp."""

import re
import sys

from . import characters
from . import expressions as ex
from .expressions import Expr
from .inlining import with_regular_rules_inlined
from .scanner import Scanner

_GAP = re.compile(r"(?:\s+|#.*)*+")
_NAME = r"[A-Za-z0-9_-]++"
_HEAD = rf"({_NAME})\s*+::="
_CHARACTER = re.compile(r"(?s)\\(?:x\w\w|u\w{4}|U\w{8}|.)|.")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def parse_gbnf(text: str) -> Expr:
    return _Parser(text).grammar()


class _Parser:
    """A rule ends where the next begins, so line breaks mean nothing."""

    def __init__(self, text: str) -> None:
        self._scanner = Scanner(text, _GAP, "GBNF")
        self._rules: dict[str, ex.Rule] = {}
        self._undefined: dict[str, int] = {}  # where each was first used

    def grammar(self) -> Expr:
        scanner = self._scanner
        if scanner.sees(r"%|[?!]?\w++\s*+:(?!:)"):
            raise scanner.error("this looks like Lark, which Grammar.lark takes")
        while not scanner.sees(r"\Z"):
            name = scanner.expect(_HEAD, "a rule, such as 'name ::= ...'")[1]
            rule = self._rule(name)
            if self._undefined.pop(name, None) is None:
                raise scanner.error(f"the rule {name!r} is defined twice")
            rule.body = self._options()
        for name, position in self._undefined.items():
            raise scanner.error(f"unknown name {name!r}", position)
        if "root" not in self._rules:
            raise ValueError("the GBNF grammar has no rule named 'root'")
        return with_regular_rules_inlined(self._rules["root"])

    def _rule(self, name: str) -> ex.Rule:
        if name not in self._rules:
            self._rules[name], self._undefined[name] = ex.Rule(name), self._scanner.position
        return self._rules[name]

    def _options(self) -> Expr:
        options = [self._sequence()]
        while self._scanner.take(r"\|"):
            options.append(self._sequence())
        return ex.alt(*options)

    def _sequence(self) -> Expr:
        scanner, items = self._scanner, []
        while not scanner.sees(rf"[|)]|\Z|{_HEAD}"):
            item = self._atom()
            while sign := scanner.take(r"[*+?]|\{\s*(\d{1,10})\s*(?:(,)\s*(\d{1,10})?\s*)?\}"):
                item = ex.repeat(item, *scanner.bounds(sign))
            items.append(item)
        return ex.seq(*items)

    def _atom(self) -> Expr:
        scanner = self._scanner
        if match := scanner.take(r'(?s)"((?:[^"\\]|\\.)*+)"'):
            return ex.literal("".join(map(self._decode, _CHARACTER.findall(match[1]))), True)
        if match := scanner.take(r"(?s)\[(\^?+)((?:[^\]\\]|\\.)*+)\]"):
            members = self._members(_CHARACTER.findall(match[2]))
            return ex.chars(~members if match[1] else members)
        if scanner.take(r"\."):
            return ex.ANY_CHAR
        if match := scanner.take(r"(!?)(<\[(\d{1,7})\]>|<[^<>\s]++>)"):
            is_negated, name, number = match.groups()
            if not is_negated:
                return ex.token("", number) if number else ex.token(name)
            if not scanner.sees(r"[*+]"):
                raise scanner.error(f"a negated token is taken only as {match[0]}* or {match[0]}+")
            return ex.ANY_CHAR  # text holds no special token
        if scanner.take(r"\("):
            inner = self._options()
            scanner.expect(r"\)", "')'")
            return inner
        return self._rule(scanner.expect(_NAME, "a name, a closed string, a class or '('")[0])

    def _members(self, pieces: list[str]) -> characters.CharSet:
        members = index = 0
        while index < len(pieces):
            is_range = pieces[index + 1 : index + 2] == ["-"] and index + 2 < len(pieces)
            first, last = (ord(self._decode(pieces[i])) for i in (index, index + 2 * is_range))
            if last < first:
                raise self._scanner.error(f"the range {chr(first)!r}-{chr(last)!r} is backwards")
            members |= characters.between(first, last)
            index += 1 + 2 * is_range
        return members

    def _decode(self, piece: str) -> str:
        if len(piece) == 1:
            return piece
        if re.fullmatch(r"[0-9a-fA-F]+", piece[2:]) and int(piece[2:], 16) <= sys.maxunicode:
            return chr(int(piece[2:], 16))
        if piece[1].isalnum() and piece[1] not in _ESCAPES:
            raise self._scanner.error(f"unknown escape {piece}")
        return _ESCAPES.get(piece[1], piece[1])
