"""Reads the keywords of any draft into `Schema`s, and refuses malformed ones."""

import graphlib
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

from ..patterns import Pattern
from ..time_limit import check_time
from .formats import format_named
from .misspellings import meant_keyword
from .references import LATEST, RECURSIVE, Located, References
from .schema import ANY, NONE, Schema, of_kind
from .values import KINDS, NUMBERS, Number, identity, is_json, is_number, kind_of

OPTIONS = "x-guidance"
NUMBER_TEXT = "x-genlm-number-text"  # how the schema of a pydantic model says `numberText`

_Scope = tuple[tuple[str, Located], ...]  # the outermost dynamic anchor of each name so far
_TYPES = {kind: frozenset({kind}) for kind in KINDS - {"fraction"}}
_TYPES |= {"number": NUMBERS, "any": KINDS}
_MAX_COUNT = 1 << 62
# The draft that brought each keyword, and its value's type. Earlier, anything else is a note.
_NEWER: dict[str, tuple[int, Any]] = {
    **dict.fromkeys(("contains", "propertyNames"), (6, dict | bool)),
    **dict.fromkeys(("if", "then", "else"), (7, dict | bool)),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), (LATEST, dict)),
}


def read_schema(references: References) -> Schema:
    """The root of a document. What it never leads to is not read."""
    document = _Document(references)
    root = document.schema(references.root, ())
    while document.unread:
        check_time()
        _Reader(document, *document.unread.pop()).read()
    _refuse_endless(list(document.schemas.values()))
    return root


class _Document:
    def __init__(self, references: References) -> None:
        self.references = references
        self.schemas: dict[tuple[Located, _Scope], Schema] = {}
        self.patterns: dict[str, Pattern] = {}
        self.unread: list[tuple[Schema, Located, _Scope]] = []

    def schema(self, located: Located, scope: _Scope) -> Schema:
        """A schema, which is filled in later."""
        if isinstance(located.content, bool):
            return ANY if located.content else NONE
        if not isinstance(located.content, dict):
            raise ValueError(
                f"the schema at {located.place} must be an object or a boolean, "
                f"not {located.content!r:.60}"
            )
        if anchors := located.resource.dynamic_anchors:
            scope = tuple(sorted((anchors | dict(scope)).items(), key=lambda pair: pair[0]))
        if (located, scope) not in self.schemas:
            self.schemas[located, scope] = Schema(located.place)
            self.unread.append((self.schemas[located, scope], located, scope))
        return self.schemas[located, scope]


class _Reader:
    """Fills in one schema. Keywords of other drafts count too, where they can mean one thing."""

    def __init__(self, document: _Document, into: Schema, located: Located, scope: _Scope) -> None:
        self._document, self._into, self._located, self._scope = document, into, located, scope
        self._draft = located.resource.draft
        self._written: dict[str, Any] = {
            name: value
            for name, value in located.content.items()
            if name not in _NEWER
            or self._draft >= _NEWER[name][0]
            or isinstance(value, _NEWER[name][1])
        }

    def read(self) -> None:
        if self._draft <= 7 and isinstance(self._written.get("$ref"), str):
            self._reference("$ref", self._written["$ref"])
            return
        for name, value in self._written.items():
            if read := _READERS.get(name):
                if value is not None or name == "const":
                    read(self, name, value)
            elif keyword := meant_keyword(name, self._written):
                self._refuse(
                    name,
                    f"is not enforced: write {keyword!r}, or start its name with 'x-' if it is "
                    "a note",
                )

    def _refuse(self, name: str, problem: str) -> NoReturn:
        raise ValueError(f"the schema's {name!r} at {self._into.place} {problem}")

    def _expect(self, name: str, is_right: bool, what: str) -> None:
        if not is_right:
            value = self._written[name]
            shown = str(value) if isinstance(value, Decimal) else repr(value)
            self._refuse(name, f"must be {what}, not {shown:.60}")

    def _sub(self, *steps: str | int) -> Schema:
        located = self._document.references.child(self._located, *steps)
        return self._document.schema(located, self._scope)

    def _subs(self, name: str) -> list[Schema]:
        value = self._written[name]
        self._expect(name, isinstance(value, list), "a list of schemas")
        return [self._sub(name, index) for index in range(len(value))]

    def _map(self, name: str) -> dict[str, Any]:
        value = self._written[name]
        self._expect(name, isinstance(value, dict) or value == [], "an object")  # PHP writes []
        return dict(value)

    def _set(self, keyword: str, value: Any) -> None:
        if keyword in self._into:
            self._also(Schema(self._into.place, {keyword: value}))
        else:
            self._into[keyword] = value

    def _also(self, *schemas: Schema) -> None:
        self._into.setdefault("allOf", []).extend(schemas)

    def _compiled(self, name: str, text: str) -> Pattern:
        if text not in (patterns := self._document.patterns):
            try:
                patterns[text] = Pattern(text, is_in_schema=True)
            except ValueError as error:
                self._refuse(name, f"is malformed: {error}")
        return patterns[text]

    def _names(self, name: str, value: Any) -> list[str]:
        names = [value] if isinstance(value, str) else value
        is_right = isinstance(names, list) and all(isinstance(each, str) for each in names)
        self._expect(name, is_right, "a list of names")
        return list(names)

    def _reference(self, name: str, value: Any) -> None:
        self._expect(name, isinstance(value, str), "a string")
        target = self._document.references.find(value, self._located)
        anchor = RECURSIVE if name == "$recursiveRef" else value.partition("#")[2]
        is_dynamic = name == "$recursiveRef" or (name == "$dynamicRef" and anchor)
        if is_dynamic and target.resource.dynamic_anchors.get(anchor) is target:
            target = dict(self._scope).get(anchor, target)
        self._also(self._document.schema(target, self._scope))

    def _one(self, name: str, value: Any) -> None:
        if name not in ("then", "else") or self._written.get("if") is not None:
            self._set(name, self._sub(name))

    def _several(self, name: str, value: Any) -> None:
        schemas = [self._sub(name)] if isinstance(value, dict) else self._subs(name)
        if name in ("anyOf", "oneOf"):
            self._set(name, schemas)
        else:
            self._also(*schemas)

    def _type(self, name: str, value: Any) -> None:
        kinds: frozenset[str] = frozenset()
        options = []  # draft 3 has schemas among the types
        for index, each in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(each, dict):
                options.append(self._sub(name, index) if each is not value else self._sub(name))
            else:
                is_type = isinstance(each, str) and each.lower() in _TYPES
                self._expect(name, is_type, f"among {', '.join(sorted(_TYPES.keys() - {'any'}))}")
                kinds |= _TYPES[each.lower()]
        place = self._into.place
        own: dict[str, Any] = {"type": kinds}
        if options:
            own = {"anyOf": [Schema(place, own), *options]}
        if name == "disallow":
            own = {"not": Schema(place, own)}
        self._set(*own.popitem())

    def _draft_3(self, name: str, value: Any) -> None:
        if self._draft <= 3:
            (self._type if name == "disallow" else self._several)(name, value)

    def _values(self, name: str, value: Any) -> None:
        self._expect(name, is_json(value), "valid JSON")
        self._expect(name, name == "const" or isinstance(value, list), "a list")
        self._set("enum", {identity(each): each for each in (value if name == "enum" else [value])})

    def _bound(self, name: str, value: Any) -> None:
        if name.startswith("exclusive") and isinstance(value, bool):
            return
        self._expect(name, is_number(value), "a number")
        if self._written.get(exclusive := f"exclusive{name.title()}") is True:
            name = exclusive
        if Decimal(value).is_finite():
            self._set(name, value)
        elif (value > 0) == name.endswith("inimum"):
            self._also(Schema(self._into.place, {"type": KINDS - NUMBERS}))

    def _multiple(self, name: str, value: Number) -> None:
        self._expect(name, is_number(value) and is_json(value) and value > 0, "a number above 0")
        self._set("multipleOf", value)

    def _count(self, name: str, value: Number) -> None:
        is_count = is_number(value) and kind_of(value) == "integer" and value >= 0
        self._expect(name, is_count, "a whole number")
        self._set(name, int(min(value, _MAX_COUNT)))

    def _pattern(self, name: str, value: Any) -> None:
        self._expect(name, isinstance(value, str), "a string")
        self._set(name, self._compiled(name, value))

    def _format(self, name: str, value: Any) -> None:
        if isinstance(value, str) and (known := format_named(value, self._draft)):
            self._set(name, known)

    def _number_text(self, name: str, value: Any) -> None:
        self._set("numberText", self._sub(name))

    def _items(self, name: str, value: Any) -> None:
        is_tuple = isinstance(self._written.get("items"), list)
        if name == "prefixItems" or (name == "items" and is_tuple):
            self._set("prefixItems", self._subs(name))
        elif name == "items" or is_tuple:
            self._set("items", self._sub(name))

    def _unique(self, name: str, value: Any) -> None:
        self._expect(name, isinstance(value, bool), "true or false")
        if value:
            self._set(name, value)

    def _properties(self, name: str, value: Any) -> None:
        written = self._map(name)
        for note in "$comment", "description", "title":  # of the object, put one level too deep
            if isinstance(written.get(note), str):
                del written[note]
        self._set(name, {key: self._sub(name, key) for key in written})
        for key, each in written.items():
            if isinstance(each, dict) and each.get("required") is True:  # as in draft 3
                self._into.setdefault("required", []).append(key)

    def _pattern_properties(self, name: str, value: Any) -> None:
        self._set(name, {self._compiled(name, p): self._sub(name, p) for p in self._map(name)})

    def _required(self, name: str, value: Any) -> None:
        self._expect(name, value not in ("true", "false"), "a list of names, or a boolean")
        if not isinstance(value, bool):
            self._into.setdefault(name, []).extend(self._names(name, value))

    def _dependencies(self, name: str, value: Any) -> None:
        schemas = {
            key: self._sub(name, key)
            if isinstance(each, dict | bool)
            else of_kind(self._into.place, "object", {"required": self._names(name, each)})
            for key, each in self._map(name).items()
        }
        self._set("dependentSchemas", schemas)

    def _options(self, name: str, value: Any) -> None:
        if self._located is not self._document.references.root:
            self._refuse(name, "counts only at the top of a schema")


_READERS: dict[str, Callable[[_Reader, str, Any], None]] = {
    name: read
    for read, names in {
        _Reader._reference: "$ref $dynamicRef $recursiveRef",
        _Reader._one: "not if then else contains propertyNames additionalProperties "
        "unevaluatedItems unevaluatedProperties",
        _Reader._several: "allOf anyOf oneOf",
        _Reader._type: "type",
        _Reader._draft_3: "disallow extends",
        _Reader._values: "enum const",
        _Reader._bound: "minimum maximum exclusiveMinimum exclusiveMaximum",
        _Reader._multiple: "multipleOf divisibleBy",
        _Reader._count: "minLength maxLength minItems maxItems minContains maxContains "
        "minProperties maxProperties",
        _Reader._pattern: "pattern",
        _Reader._format: "format",
        _Reader._number_text: NUMBER_TEXT,
        _Reader._items: "items prefixItems additionalItems",
        _Reader._unique: "uniqueItems",
        _Reader._properties: "properties",
        _Reader._pattern_properties: "patternProperties",
        _Reader._required: "required",
        _Reader._dependencies: "dependencies dependentRequired dependentSchemas",
        _Reader._options: OPTIONS,
    }.items()
    for name in names.split()
}


def _refuse_endless(schemas: list[Schema]) -> None:
    """Refuse a schema that a validator would apply to the same value again and again."""
    applied = {each: [*each.in_place(), each.get("not", ANY)] for each in schemas}
    try:
        graphlib.TopologicalSorter(applied).prepare()
    except graphlib.CycleError as error:
        raise ValueError(
            f"no text matches the schema at {error.args[1][0].place}: its '$ref' leads back to it "
            "without going into a property or an item"
        ) from None
