"""Constraints on the text that a model generates."""

from __future__ import annotations

import functools
import itertools
import json
import numbers
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NoReturn

from ._grammars import expressions as ex
from ._grammars.free_text import free_text
from ._grammars.gbnf import parse_gbnf
from ._grammars.language import Language
from ._grammars.lark import parse_lark
from ._grammars.named_tokens import NamedTokens
from ._grammars.patterns import Pattern
from ._grammars.schemas import schema_rule
from ._grammars.time_limit import time_limit
from ._grammars.trial import MAX_BYTES

_SHORT_CHAIN = 8  # a longer one is likely still growing, so each step is not compiled

_Recipe = tuple[Any, ...]  # the name of what made a grammar, and the arguments


class Grammar:
    """A set of texts, for the `grammar` argument of `generate`.

    Make one with `json`, `regex`, `choice`, `lark`, `gbnf`, `text` or `token`. `first + second` is
    one after the other, and `one | other` is either. Each raises `ValueError` if the grammar is
    malformed, holds no text, or is too large or too slow to compile. A chain of more than
    8 parts is compiled at its first use.

    It is immutable, hashable and picklable, and works with any model.

    Special tokens, and added ones of the form `<name>`, are allowed only where a grammar names
    them. `token` names one, as do `<name>` and `<[id]>` in Lark and GBNF. In a pattern, a Lark or
    GBNF string, or `until`, a name stands for the token if the model has it, and is otherwise plain
    text. In JSON and in a `choice` it is always plain text.
    """

    __slots__ = ("__weakref__", "_hash", "_language", "_recipe")
    _hash: int
    _language: Language
    _recipe: _Recipe

    def __init__(self) -> None:
        raise TypeError("make a Grammar with Grammar.json, .regex, .lark or another of its methods")

    @classmethod
    def json(
        cls,
        schema: Mapping[str, Any] | str | bool | type,
        *,
        separators: tuple[str, str] | None = None,
    ) -> Grammar:
        r"""JSON texts that a schema accepts, with their keys in the schema's order.

        Args:
            schema: A JSON schema as a dict or as text, or a pydantic model class.
            separators: What stands between items and after keys, as for `json.dumps`: `(", ",
                ": ")`, say. More tokens are then forced. By default there may be whitespace, up
                to a bound that leaves room for indented JSON.

        How a schema is read:
            - Without `$schema`, the draft is 2020-12. Keywords of other drafts count too, such as
              `dependencies`. Up to draft 7, keywords beside a `$ref` are ignored.
            - A `$ref` leads to a place in the same schema, or to a metaschema. Nothing is fetched.
            - `pattern` is Python's `re.search`, so `\d` and `\w` take in Unicode. But `$` matches
              only at the very end.
            - The formats of draft 2020-12 are enforced, without leap seconds or the year 0. Any
              other `format` has no effect.
            - An unknown keyword has no effect, unless it looks misspelt and so is refused. For
              OpenAPI's `nullable`, write `"type": ["string", "null"]`.
            - Keys that the schema does not name may repeat.

        Numbers:
            - They are judged as exact decimals, so 0.07 is a multiple of 0.01. Those between an
              exclusive bound and the next float may be left out.
            - Under `multipleOf` a number has no exponent, and under a bound only one like that of
              `2.5e-07`. Where a bound excludes 0, a number closer to it than `1e-30` needs one.
            - Nothing limits the digits after the point, so a greedy model may write them up to
              `max_tokens`.

        Whitespace:
            By default a gap may have 20 blanks, and then one or two line breaks and an indent of up
            to 128. An `"x-guidance"` object at the top of the schema can change that:

            - `whitespace_flexible`: `false` allows no whitespace but that of the separators.
            - `whitespace_pattern`: a pattern for each gap, which may also be empty.
            - `item_separator`, `key_separator`: patterns for the comma and the colon.
            - `json_allowed_escapes`: the characters that may follow a backslash in a string.
        """
        if isinstance(separators, list):
            separators = tuple(separators)
        return _made("json", _hashable_schema(schema), separators)

    @classmethod
    def regex(cls, pattern: str) -> Grammar:
        r"""The texts that a pattern matches as a whole, as by Python's `re.fullmatch`.

        It also takes `\p{L}`, `(?<name>...)`, `\x{41}` and `\z`. The name of a special token stands
        for that token. Masks follow anchors and most look-aheads. Look-behinds, `\b`,
        back-references and possessive repeats are judged only on the finished text, which may then
        be `"dead"`.
        """
        return _made("regex", _check_text(pattern, "the pattern"))

    @classmethod
    def choice(cls, strings: Iterable[str]) -> Grammar:
        """Just these texts."""
        if isinstance(strings, str | bytes) or not isinstance(strings, Iterable):
            raise TypeError(f"choice takes a list of strings, not {type(strings).__name__}")
        texts = [_check_text(each, "a choice") for each in itertools.islice(strings, MAX_BYTES + 2)]
        if not texts:
            raise ValueError("choice needs at least one string")
        _check_text("|".join(texts), "the choice")
        return _made("choice", tuple(texts))

    @classmethod
    def lark(cls, text: str) -> Grammar:
        """The texts of a context-free grammar in the syntax of Python's lark.

        It takes templates and `%import common`, and llguidance's `%json`, `%regex`, `%lark`, `&`,
        `~`, `lazy`, `suffix`, `max_tokens` and rules with a parameter. In a terminal, `^` and `$`
        mean its own ends. A lazy repeat that ends a terminal may go on, so `"<" /.*?/ ">"` reads up
        to the first `>`.

        Differences from lark:
            It holds every text that lark's Earley parser takes, and a terminal may also end short
            of its longest match. There are four exceptions:

            - With recursion or `%ignore`, a terminal such as a name may have to take its longest
              match, as in lark. So `nameFROM` is one name.
            - An ignored comment, once opened, is a comment. So under `%ignore SQL_COMMENT`, `a--1`
              is no subtraction.
            - A case-insensitive keyword may need a gap before it if it starts with a letter that
              Python only folds to ASCII, such as the Kelvin sign.
            - A terminal with `max_tokens` or `%regex` goes on for as long as it can.

        Speed:
            Masks are slower where terminals overlap. Require whitespace after each keyword, and
            give each terminal a clear end: `/"[^"]*"/` is far faster than `/".*"/`.
        """
        return _made("lark", _check_text(text, "the grammar"))

    @classmethod
    def gbnf(cls, text: str) -> Grammar:
        """The texts of a context-free grammar in GBNF, as llama.cpp takes it.

        It holds every text that the rules derive. `!<name>` is taken only before `*` or `+`, as
        free text.
        """
        return _made("gbnf", _check_text(text, "the grammar"))

    @classmethod
    def text(cls, until: str | None = None, max_tokens: int | None = None) -> Grammar:
        """Free text, such as a model's reasoning. It holds no special token.

        Without `until`, put something distinct after it. Before more free text, it may have ended
        anywhere, so masks get slower with every token.

        Args:
            until: What ends it, and is part of it. If the model has a special token of that name,
                it is that token.
            max_tokens: The most tokens that may hold some of the text before `until`. After them
                `until` is forced, or if there is none, whatever follows in the grammar.
        """
        if until is not None and not _check_text(until, "until"):
            raise ValueError("until is empty, so it would end the text at once")
        return _made("text", until, None if max_tokens is None else _check_budget(max_tokens))

    @classmethod
    def token(cls, name: str) -> Grammar:
        """One added or special token, such as `"[TOOL_CALLS]"`.

        A call raises `ValueError` if its model has none of that name.
        """
        if not _check_text(name, "a token's name"):
            raise ValueError("a token's name cannot be empty")
        return _made("token", name)

    def accepts(self, text: str) -> bool:
        """Whether this is one of the grammar's texts. A token is written by its name.

        It needs no model, and so knows nothing of a budget in tokens.
        """
        if not isinstance(text, str):
            raise TypeError(f"accepts takes a string, not {type(text).__name__}")
        return self._language.accepts(text)

    def __add__(self, other: Grammar) -> Grammar:
        return self._joined("+", other) if isinstance(other, Grammar) else NotImplemented

    def __or__(self, other: Grammar) -> Grammar:
        return self._joined("|", other) if isinstance(other, Grammar) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grammar) and self._recipe == other._recipe

    def __hash__(self) -> int:
        return self._hash

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Grammar cannot be changed")

    def __reduce__(self) -> tuple[object, _Recipe]:
        return _made, self._recipe

    def __repr__(self) -> str:
        text = self._describe()
        return f"<Grammar {text if len(text) <= 80 else text[:77] + '...'}>"

    @property
    def _has_verdict(self) -> bool:
        return self._language.verdict is not None

    def _objection(self, text: str) -> str | None:
        """What is wrong with a finished text that the masks have allowed, if anything."""
        verdict = self._language.verdict
        return None if verdict is None else verdict.objection(text)

    def _source_for(self, tokens: NamedTokens) -> bytes:
        return self._language.source_for(tokens)

    def _joined(self, sign: str, other: Grammar) -> Grammar:
        # A long chain stays flat, so that nothing has to recurse through it.
        sides = (each._recipe[1:] if each._recipe[0] == sign else [each] for each in (self, other))
        return _made(sign, *itertools.chain(*sides))

    def _describe(self) -> str:
        kind, *arguments = self._recipe
        if kind in "+|":
            return f" {kind} ".join(
                f"({each._describe()})" if each._recipe[0] in "+|" else each._describe()
                for each in arguments
            )[:81]
        if kind == "json":
            return str(getattr(arguments[0], "__name__", arguments[0]))[:81]
        return f"{kind}({', '.join(f'{each!r:.81}' for each in arguments if each is not None)})"


@functools.lru_cache(maxsize=16)  # a loop may make the same grammar for each call
def _made(kind: str, *arguments: Any) -> Grammar:
    with time_limit():
        if kind == "lark":
            language = Language(*parse_lark(*arguments))
        elif kind in "+|":
            parts = [each._language for each in arguments]
            root = (ex.seq if kind == "+" else ex.alt)(*(part.root for part in parts))
            forces_spelling = all(part.forces_spelling for part in parts)
            language = Language(root, forces_spelling, is_deferred=len(parts) > _SHORT_CHAIN)
        else:
            language = Language(_EXPRESSIONS[kind](*arguments))
    grammar = object.__new__(Grammar)
    object.__setattr__(grammar, "_language", language)
    object.__setattr__(grammar, "_recipe", (kind, *arguments))
    object.__setattr__(grammar, "_hash", hash(grammar._recipe))
    return grammar


def _regex(text: str) -> ex.Expr:
    pattern = Pattern(text.removeprefix("\ufeff"))  # with which Windows may start a file
    texts, is_exact = pattern.whole_texts()
    objection = f"the text does not match the pattern {text!r:.80}"
    if is_exact:
        return texts
    return ex.Rule("pattern", texts, lambda text: None if pattern.fullmatch(text) else objection)


_EXPRESSIONS: dict[str, Callable[..., ex.Expr]] = {
    "json": schema_rule,
    "regex": _regex,
    "choice": lambda texts: ex.alt(*map(ex.literal, texts)),
    "gbnf": parse_gbnf,
    "text": free_text,
    "token": ex.token,
}


def _check_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if len(text) > MAX_BYTES:
        raise ValueError(f"{name} is too large: {len(text):,} characters, over {MAX_BYTES:,}")
    text.encode()  # a lone surrogate raises a `ValueError` that names it
    return text


def _check_budget(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"max_tokens must be an integer, not {type(count).__name__}")
    if int(count) < 0:
        raise ValueError(f"max_tokens must be at least 0, not {count}")
    return min(int(count), sys.maxsize)


def _hashable_schema(schema: object) -> Hashable:
    """A pydantic model class as it is, and any other schema as JSON text."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        return schema
    if not isinstance(schema, Mapping | str | bool):
        raise TypeError(
            "the schema must be a dict, JSON text or a pydantic model class, "
            f"not {type(schema).__name__}"
        )
    if not isinstance(schema, str):
        try:
            content = dict(schema) if isinstance(schema, Mapping) else schema
            schema = json.dumps(content, allow_nan=False)
        except RecursionError:
            raise ValueError("the schema is nested too deeply") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"the schema is not valid JSON: {error}") from error
    return _check_text(schema, "the schema")
