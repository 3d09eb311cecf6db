"""Parses the text of a Lark grammar into definitions whose names are not yet looked up."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..scanner import Scanner

# A line that starts with `|`, or follows a backslash, continues the one before it.
_GAP = re.compile(r"(?:[^\S\n]+|(?://|#).*|\\ *\n|\n(?:\s+|(?://|#).*)*+(?=\|))*+")
_NAME = r"[A-Za-z_](?:\w|-(?!>))*+"
_STRING = r'"((?:[^"\\\n]|\\.)*+)"(i?)'
_REGEX = r"(?s)/((?:[^/\\]|\\.)++)/([imslux]*+)"
_COUNT = r"\d{1,10}+"
_SIGN_OR_RANGE = rf"[*+?]|~ *({_COUNT})(?: *(\.\.) *({_COUNT}))?"
_BRACES = rf"\{{ *({_COUNT})? *(?:(,) *({_COUNT})? *)?\}}"
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ESCAPES = dict(zip('nrtfb"\\/', '\n\r\t\f\b"\\/', strict=True))
_REFUSALS = {
    "temperature": "a rule's temperature would be ignored; give it to the call instead",
    "stop": "a rule's stop would have to take tokens back; use suffix or lazy instead",
}


class Node(NamedTuple):
    """A piece of a definition. `kind` says what `value` is."""

    kind: str
    position: int
    value: Any = None
    parts: tuple[Node, ...] = ()


@dataclass
class Definition:
    """A rule, a template or a terminal."""

    body: Node
    arguments: list[str] = field(default_factory=list)
    has_parameter: bool = False
    is_lazy: bool = False
    suffix: Node | None = None
    max_tokens: int | None = None


@dataclass
class Definitions:
    by_name: dict[str, Definition] = field(default_factory=dict)
    ignored: list[Node] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


class Parser:
    def __init__(self, text: str) -> None:
        self.scanner = Scanner(text, _GAP, "Lark")

    def definitions(self, end: str = r"\Z") -> Definitions:
        scanner, found = self.scanner, Definitions()
        while not scanner.take(end):
            if scanner.take(r"\n"):
                continue
            if scanner.sees(r"[\w-]++\s*+::="):
                raise scanner.error("this looks like GBNF, which Grammar.gbnf takes")
            self._statement(found)
            scanner.expect(rf"\n|(?={end})", "the end of the line")
        return found

    def _statement(self, found: Definitions) -> None:
        scanner = self.scanner
        if scanner.take(r"%ignore\b"):
            found.ignored.append(self._options())
        elif scanner.take(r"%import\b"):
            self._import(found)
        elif scanner.take(r"%llguidance\s*(?=\{)"):
            found.options |= self._json()
        elif scanner.take(r"%declare\b"):
            raise scanner.error("a terminal from %declare has no text; define it instead")
        else:
            manner = scanner.take(r"%(override|extend)\b")
            name, definition = self._definition()
            if (name in found.by_name) != bool(manner):
                problem = "has no earlier definition" if manner else "is defined twice"
                raise scanner.error(f"{name!r} {problem}")
            if manner and manner[1] == "extend":
                bodies = found.by_name[name].body, definition.body
                definition.body = Node("options", scanner.position, None, bodies)
            found.by_name[name] = definition

    def _import(self, found: Definitions) -> None:
        scanner = self.scanner
        scanner.expect(r"common\b", "'common', as nothing else can be imported")
        if scanner.take(r"\("):
            listed = scanner.expect(r"([\w\s,]++)\)", "names and ')'")[1]
            names = {name: name for name in re.findall(r"\w+", listed)}
        else:
            name = scanner.expect(rf"\.({_NAME})", "a dot and a name")[1]
            names = {scanner.expect(_NAME, "a name")[0] if scanner.take("->") else name: name}
        for alias, name in names.items():
            found.by_name.setdefault(alias, Definition(Node("common", scanner.position, name)))

    def _definition(self) -> tuple[str, Definition]:
        scanner = self.scanner
        name = scanner.expect(rf"[!?]{{0,2}}({_NAME})", "a definition, such as 'name: ...'")[1]
        definition = Definition(Node("sequence", scanner.position))
        definition.has_parameter = bool(scanner.take("::_"))
        if match := scanner.take(r"\{([\w\s,]++)\}"):
            definition.arguments = re.findall(r"\w+", match[1])
        if scanner.take(r"\["):
            while not scanner.take(r"\]"):
                self._attribute(definition)
                scanner.take(",")
        scanner.take(r"\.[+-]?\d+")  # a priority only chooses among parses
        scanner.expect(":", "':'")
        definition.body = self._options()
        return name, definition

    def _attribute(self, definition: Definition) -> None:
        scanner = self.scanner
        name = scanner.expect(r"\w+", "an option or ']'")[0]
        if name in _REFUSALS:
            raise scanner.error(_REFUSALS[name])
        if name == "lazy":
            definition.is_lazy = True
        elif name == "max_tokens":
            definition.max_tokens = int(scanner.expect(r"= *([1-9]\d{0,8})\b", "a count")[1])
        elif name == "suffix":
            scanner.expect("=", "'='")
            definition.suffix = self._atom()
        elif name in ("capture", "stop_capture"):
            scanner.take(rf"= *{_STRING}")
        else:
            raise scanner.error(f"unknown option {name!r}")

    def _options(self) -> Node:
        position, options = self.scanner.position, [self._option()]
        while self.scanner.take(r"\|"):
            options.append(self._option())
        return Node("options", position, None, tuple(options)) if options[1:] else options[0]

    def _option(self) -> Node:
        scanner = self.scanner
        position, sequences = scanner.position, [self._sequence()]
        while scanner.take("&"):
            sequences.append(self._sequence())
        option = Node("and", position, None, tuple(sequences)) if sequences[1:] else sequences[0]
        scanner.take(rf"-> *{_NAME}")
        if scanner.take(r"%if\b"):
            return Node("note", position, f" %if {self._formula()}", (option,))
        return option

    def _sequence(self) -> Node:
        scanner = self.scanner
        position, items = scanner.position, []
        while not scanner.sees(r"[|&)\]},\n]|->|%if\b|\Z"):
            item = self._atom()
            if repeat := scanner.take(_SIGN_OR_RANGE) or scanner.take(_BRACES):
                item = Node("repeat", position, scanner.bounds(repeat), (item,))
            items.append(item)
        return items[0] if len(items) == 1 else Node("sequence", position, None, tuple(items))

    def _atom(self) -> Node:
        scanner = self.scanner
        position = scanner.position
        if match := scanner.take(_STRING):
            text = self._decode(match[1])
            if not scanner.take(r"\.\."):
                return Node("caseless" if match[2] else "string", position, text)
            last = self._decode(scanner.expect(_STRING, "a string")[1])
            if len(text) != 1 or len(last) != 1 or last < text:
                raise scanner.error("a range goes from one character to a later one")
            return Node("range", position, (ord(text), ord(last)))
        if match := scanner.take(_REGEX):
            return Node("regex", position, match.groups())
        if match := scanner.take(r"[(\[]"):
            closer = ")" if match[0] == "(" else "]"
            inner = self._options()
            scanner.expect(re.escape(closer), repr(closer))
            return inner if closer == ")" else Node("repeat", position, (0, 1), (inner,))
        if scanner.take("~"):
            return Node("not", position, None, (self._atom(),))
        if match := scanner.take(r"<\[(\*|\^?\d[\d,\- ]*+)\]>|<[^<>\s]++>"):
            return Node("ids" if match[1] else "token", position, match[1] or match[0])
        if match := scanner.take(r"%(json|regex)\s*(?=\{)"):
            return Node("%" + match[1], position, self._json())
        if scanner.take(r"%lark\s*\{"):
            return Node("%lark", position, self.definitions(r"\}"))
        return self._reference(position)

    def _reference(self, position: int) -> Node:
        scanner = self.scanner
        name = scanner.expect(_NAME, "a name, a closed string, a pattern or '('")[0]
        arguments: list[Node] = []
        if scanner.take(r"\{(?! *[\d,])"):
            while not arguments or scanner.take(","):
                arguments.append(self._atom())
            scanner.expect(r"\}", "'}'")
        node = Node("name", position, name, tuple(arguments))
        if scanner.take("::"):
            return Node("note", position, f"::{self._formula()}", (node,))
        return node

    def _formula(self) -> str:
        """A condition on a rule's parameter, or a new value for it. llguidance checks it."""
        scanner = self.scanner
        pieces = [scanner.expect(r"\w+", "a number or a function")[0]]
        depth = 0
        while depth or (len(pieces) == 1 and scanner.text.startswith("(", scanner.position)):
            pieces.append(scanner.expect(r"[()]|[\w\[\]:,]+", "')'")[0])
            depth += {"(": 1, ")": -1}.get(pieces[-1], 0)
        return "".join(pieces)

    def _json(self) -> Any:
        scanner = self.scanner
        try:
            value, scanner.position = json.JSONDecoder().raw_decode(scanner.text, scanner.position)
        except ValueError as error:
            raise scanner.error(f"this is not valid JSON: {error}") from None
        return value

    def _decode(self, string: str) -> str:
        def decode(match: re.Match[str]) -> str:
            if len(match[0]) == 2:
                return _ESCAPES.get(match[0][1], match[0])
            if (code := int(match[0][2:], 16)) > sys.maxunicode:
                raise self.scanner.error(f"{match[0]} is no character")
            return chr(code)

        try:  # which joins the halves of a character that is escaped as in JSON
            return _ESCAPE.sub(decode, string).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self.scanner.error("a string holds half of a surrogate pair") from None
