"""Constraints on the text that a model generates."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import llguidance

from ._grammars.lark import prepare_lark
from ._grammars.old_patterns import one_of, with_python_classes
from ._grammars.old_schemas import prepare_schema
from ._grammars.trial import MAX_BYTES, check_source


class Grammar:
    """A set of texts, for the `grammar` argument of `generate`.

    It is immutable, hashable and picklable, and works with any model. Make one with `json`,
    `regex`, `lark` or `choice`. Each raises `ValueError` if the grammar is malformed, too large or
    too slow to compile, or asks for something that would not be enforced.
    """

    __slots__ = ("_source",)
    _source: bytes  # in llguidance's JSON form

    def __init__(self) -> None:
        raise TypeError("make a Grammar with Grammar.json, .regex, .lark or .choice")

    @classmethod
    def json(
        cls,
        schema: Mapping[str, Any] | str | bool | type,
        *,
        separators: tuple[str, str] | None = None,
    ) -> Grammar:
        """JSON texts that a schema accepts, with their keys in the schema's order.

        Args:
            schema: A JSON schema as a dict or as text, or a pydantic model class.
            separators: What stands between items and after keys, as for `json.dumps`: `(", ",
                ": ")`, say. More tokens are then forced. By default any whitespace is allowed.
        """
        try:
            prepared = prepare_schema(_read_schema(schema))
        except RecursionError as error:
            raise ValueError("the schema is nested too deeply") from error
        if separators is not None:
            prepared = _with_separators(prepared, separators)
        return cls._checked({"json_schema": prepared})

    @classmethod
    def regex(cls, pattern: str) -> Grammar:
        r"""The texts that a regular expression matches as a whole.

        The syntax is that of Rust's `regex` crate, which is Python's without look-arounds and
        back-references. `\d`, `\w` and `\s` take in Unicode, as they do in Python.
        """
        return cls._from_pattern(with_python_classes(_check_text(pattern, "the pattern")))

    @classmethod
    def lark(cls, text: str) -> Grammar:
        """The texts of a context-free grammar, written in llguidance's dialect of Lark."""
        try:
            return cls._checked({"lark_grammar": prepare_lark(_check_text(text, "the grammar"))})
        except RecursionError as error:
            raise ValueError("a schema in the grammar is nested too deeply") from error

    @classmethod
    def choice(cls, strings: Iterable[str]) -> Grammar:
        """Just these texts."""
        if isinstance(strings, str | bytes) or not isinstance(strings, Iterable):
            raise TypeError(f"choice takes a list of strings, not {type(strings).__name__}")
        texts = [_check_text(each, "a choice") for each in itertools.islice(strings, MAX_BYTES + 2)]
        if not texts:
            raise ValueError("choice needs at least one string")
        return cls._from_pattern(one_of(texts))

    @classmethod
    def _from_pattern(cls, pattern: str) -> Grammar:
        return cls._checked({"lark_grammar": f"start: /{llguidance.regex_to_lark(pattern, '')}/"})

    @classmethod
    def _checked(cls, grammar: dict[str, Any]) -> Grammar:
        source = json.dumps({"grammars": [grammar]}, ensure_ascii=False).encode()
        check_source(source)
        return _from_source(source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grammar) and self._source == other._source

    def __hash__(self) -> int:
        return hash(self._source)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Grammar cannot be changed")

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return _from_source, (self._source,)

    def __repr__(self) -> str:
        ((_, content),) = json.loads(self._source)["grammars"][0].items()
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return f"<Grammar {text if len(text) <= 80 else text[:77] + '...'}>"


def _from_source(source: bytes) -> Grammar:
    grammar = object.__new__(Grammar)
    object.__setattr__(grammar, "_source", source)
    return grammar


def _check_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if len(text) > MAX_BYTES:
        raise ValueError(f"{name} is too large: {len(text):,} characters, over {MAX_BYTES:,}")
    text.encode()  # a lone surrogate raises a `ValueError` that names it
    return text


def _read_schema(schema: object) -> Any:
    """A schema in any form, as a copy made of JSON's own types."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, Mapping):
        schema = dict(schema)
    elif not isinstance(schema, str | bool):
        raise TypeError(
            "the schema must be a dict, JSON text or a pydantic model class, "
            f"not {type(schema).__name__}"
        )
    try:
        content = json.loads(schema) if isinstance(schema, str) else schema
        return json.loads(json.dumps(content, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from error


def _with_separators(schema: Any, separators: object) -> Any:
    match separators:
        case [str(item), str(key)] if (item.strip(" \t\r\n"), key.strip(" \t\r\n")) == (",", ":"):
            schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
            options = {"whitespace_flexible": False, "item_separator": item, "key_separator": key}
            return schema | {"x-guidance": {**schema.get("x-guidance", {}), **options}}
    raise ValueError(
        f"separators must be a comma and a colon, with any whitespace, not {separators!r}"
    )
