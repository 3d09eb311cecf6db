"""Turns the definitions of a Lark grammar into an expression."""

import re
from collections.abc import Mapping

from .. import characters
from .. import expressions as ex
from ..expressions import Expr
from ..inlining import with_regular_rules_inlined
from ..patterns import Pattern, caseless
from ..scanner import Scanner
from ..schemas import schema_rule
from ..time_limit import check_time
from ..verdict import TerminalJudge
from . import terminals
from .syntax import Definition, Definitions, Node, Parser

_FLAGS = {"i": re.I, "m": re.M, "s": re.S, "u": re.U, "x": re.X}
_NO_TERMINALS = {"token": "a special token", "ids": "a special token", "note": "a parameter"}
_NOT_REGULAR = (
    "a pattern with a look-around, a back-reference or a possessive repeat can be part only of an "
    "ordinary terminal; write this one with & and ~ instead"
)

_Scope = Mapping[str, Expr]  # a template's arguments


class _NotRegularError(ValueError):
    """A terminal has a pattern that no mask can express."""


def parse_lark(text: str) -> tuple[Expr, bool]:
    """The grammar, and whether forced text is to have only the tokenizer's own spelling."""
    parser = Parser(text)
    options: dict[str, object] = {}
    root = _grammar(parser.definitions(), parser.scanner, options)
    for name, value in options.items():
        if value and name not in ("no_forcing", "allow_initial_skip"):
            raise ValueError(f"the option {name!r} of %llguidance is not supported")
    return root, not options.get("no_forcing")


def _grammar(definitions: Definitions, scanner: Scanner, options: dict[str, object]) -> Expr:
    if "start" not in definitions.by_name:
        raise ValueError("the Lark grammar has no rule named 'start'")
    options |= definitions.options
    builder = _Builder(definitions, scanner, options)
    if definitions.ignored or builder.is_recursive:
        return builder.root
    # Such a grammar is just a long pattern, so any terminal can end anywhere at no cost.
    bare = ex.rewrite(builder.root, lambda expr: builder.plain.get(expr, expr))
    return with_regular_rules_inlined(bare)


class _Builder:
    def __init__(self, found: Definitions, scanner: Scanner, options: dict[str, object]) -> None:
        self.plain: dict[Expr, Expr] = {}  # the lexemes that may be merged, and their texts
        self._definitions, self._scanner, self._options = found.by_name, scanner, options
        self._terminals: dict[str, Expr | None] = {}  # None while it is being made
        self._rules: dict[tuple[str | Expr, ...], ex.Rule] = {}
        self._unfinished: list[tuple[ex.Rule, Definition, _Scope]] = []
        self._current = ex.Rule("")  # the one whose body is being made
        self._calls: list[tuple[ex.Rule, ex.Rule]] = []
        self._gap = terminals.gap([self._ignored(node) for node in found.ignored])
        self.root = ex.seq(self._gap, self._named(Node("name", 0, "start"), {}))
        while self._unfinished:
            rule, definition, scope = self._unfinished.pop()
            self._current = rule
            rule.body = self._body(definition, scope)

    @property
    def is_recursive(self) -> bool:
        """Whether one of its own rules leads back to itself. A schema's may."""
        order = {expr: number for number, expr in enumerate(ex.walk(self.root))}
        return any(
            order[used] >= order[user]
            for user, used in self._calls
            if used in order and user in order
        )

    def _body(self, definition: Definition, scope: _Scope) -> Expr:
        if not (definition.is_lazy or definition.suffix or definition.max_tokens):
            return self._expr(definition.body, scope)
        item = self._regular(definition.body)
        if definition.suffix:
            item = ex.seq(item, self._regular(definition.suffix))
        if definition.is_lazy or definition.suffix:
            item = ex.shortest(item)
        return self._terminal(item, definition.max_tokens)

    def _expr(self, node: Node, scope: _Scope) -> Expr:
        """A piece of a rule."""
        check_time()
        match node.kind:
            case "sequence" if self._gap is ex.EMPTY:
                return ex.seq(*self._run_together([self._expr(p, scope) for p in node.parts]))
            case "options" | "sequence" | "repeat":
                return _combined(node, [self._expr(part, scope) for part in node.parts])
            case "note":
                return ex.annotated(self._expr(node.parts[0], scope), node.value)
            case "name" if not _is_terminal(node.value):
                return scope[node.value] if node.value in scope else self._named(node, scope)
            case "token":
                return ex.seq(ex.token(node.value), self._gap)
            case "ids":
                return ex.seq(ex.token("", node.value), self._gap)
            case "%json":
                return ex.seq(schema_rule(node.value), self._gap)
            case "%lark":
                return ex.seq(_grammar(node.value, self._scanner, self._options), self._gap)
        try:
            return self._terminal(self._regular(node))
        except _NotRegularError:
            return ex.seq(self._judged_terminal(node), self._gap)

    def _ignored(self, node: Node) -> Expr:
        try:
            return terminals.ending_early(self._regular(node))
        except _NotRegularError:
            return self._judged_terminal(node)

    def _judged_terminal(self, node: Node) -> Expr:
        """A terminal with a look-around or the like, which the verdict checks."""
        pattern = Pattern(self._as_pattern(node))
        texts = ex.lexeme(pattern.matched_texts())
        return ex.Rule("terminal", texts, TerminalJudge(pattern))

    def _as_pattern(self, node: Node) -> str:
        check_time()
        parts = [f"(?:{self._as_pattern(part)})" for part in node.parts]
        match node.kind:
            case "options":
                return "|".join(parts)
            case "sequence":
                return "".join(parts)
            case "repeat":
                least, most = node.value
                return f"{parts[0]}{{{least},{'' if most is None else most}}}"
            case "string":
                return re.escape(node.value)
            case "caseless":
                return f"(?i:{re.escape(node.value)})"
            case "range":
                return characters.as_class(characters.between(*node.value))
            case "regex":
                text, letters = node.value
                end = "\n" * ("x" in letters)  # of any comment
                return f"(?{letters.replace('l', '')}:{text}{end})" if letters else text
            case "common" if node.value in terminals.COMMON:
                return terminals.COMMON[node.value]
            case "name" if _is_terminal(node.value):
                return self._as_pattern(self._definition(node).body)
        raise self._scanner.error(_NOT_REGULAR, node.position)

    def _run_together(self, items: list[Expr]) -> list[Expr]:
        """Merge a terminal with the next one if it would swallow that, as in `/.*/ "END"`."""
        merged: list[Expr] = []
        for item in items:
            first, second = self.plain.get(merged[-1]) if merged else None, self.plain.get(item)
            if first and second and terminals.swallows(first, second):
                merged.pop()
                item = self._lexeme(terminals.ending_early(ex.seq(first, second)))
            merged.append(item)
        return merged

    def _named(self, node: Node, scope: _Scope) -> Expr:
        definition = self._definition(node)
        if len(node.parts) != len(definition.arguments):
            problem = f"{node.value!r} takes {len(definition.arguments)} arguments"
            raise self._scanner.error(problem, node.position)
        arguments = [self._expr(part, scope) for part in node.parts]
        if (rule := self._rules.get(key := (node.value, *arguments))) is None:
            rule = self._rules[key] = ex.Rule(node.value)
            rule.has_parameter = definition.has_parameter
            inner = dict(zip(definition.arguments, arguments, strict=True))
            self._unfinished.append((rule, definition, inner))
        self._calls.append((self._current, rule))
        return rule

    def _terminal(self, item: Expr, max_tokens: int | None = None) -> Expr:
        """A terminal as it stands in a rule, with the ignored text that may follow it."""
        if item is ex.EMPTY:
            return item
        return ex.seq(self._lexeme(terminals.ending_early(item), max_tokens), self._gap)

    def _lexeme(self, item: Expr, max_tokens: int | None = None) -> Expr:
        is_native = any(isinstance(each, ex.Native) for each in ex.walk(item))
        lexeme = ex.lexeme(item, is_longest=True, is_whole=is_native, max_tokens=max_tokens)
        if not (is_native or max_tokens):
            self.plain[lexeme] = item
        return lexeme

    def _regular(self, node: Node) -> Expr:
        """A piece of a terminal."""
        match node.kind:
            case "options" | "sequence" | "repeat" | "and" | "not":
                return _combined(node, [self._regular(part) for part in node.parts])
            case "string":
                return ex.literal(node.value, names_tokens=True)
            case "caseless":
                return caseless(node.value)
            case "range":
                return ex.chars(characters.between(*node.value))
            case "regex":
                return self._pattern(node, *node.value)
            case "common" if node.value in terminals.COMMON:
                return self._pattern(node, terminals.COMMON[node.value], "")
            case "common":
                raise self._scanner.error(f"common has no {node.value!r}", node.position)
            case "%regex":
                return terminals.substrings(node.value)
            case "name" if _is_terminal(node.value):
                return self._named_terminal(node)
        what = f"the rule {node.value!r}" if node.kind == "name" else _NO_TERMINALS.get(node.kind)
        raise self._scanner.error(f"a terminal cannot hold {what or node.kind}", node.position)

    def _named_terminal(self, node: Node) -> Expr:
        if (name := node.value) not in self._terminals:
            self._terminals[name] = None
            try:
                self._terminals[name] = self._regular(self._definition(node).body)
            except _NotRegularError:
                del self._terminals[name]
                raise
        if (item := self._terminals[name]) is None:
            problem = f"the terminal {name!r} refers to itself; give it a rule's lower-case name"
            raise self._scanner.error(problem, node.position)
        return item

    def _pattern(self, node: Node, text: str, letters: str) -> Expr:
        try:
            pattern = Pattern(text, sum(_FLAGS.get(letter, 0) for letter in set(letters)))
        except ValueError as error:
            raise self._scanner.error(str(error), node.position) from None
        if not pattern.is_plain:
            raise _NotRegularError(self._scanner.error(_NOT_REGULAR, node.position))
        return pattern.whole_texts()[0]

    def _definition(self, node: Node) -> Definition:
        if node.value not in self._definitions:
            raise self._scanner.error(f"unknown name {node.value!r}", node.position)
        return self._definitions[node.value]


def _combined(node: Node, parts: list[Expr]) -> Expr:
    if node.kind == "repeat":
        return ex.repeat(parts[0], *node.value)
    if node.kind == "not":
        return ex.not_(parts[0])
    return {"options": ex.alt, "sequence": ex.seq, "and": ex.and_}[node.kind](*parts)


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()
