"""Gives the names of tokens in a grammar the meaning that they have for one model."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import characters
from . import expressions as ex
from .expressions import Expr
from .vocabulary import special_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN_NAME = re.compile(r"[<\[][^<>\[\]]*\Z")
_MAX_OPTIONS = 64


@dataclass(frozen=True, eq=False)
class NamedTokens:
    """A model's added and special tokens."""

    ids: Mapping[str, int]
    special: Collection[str]  # the names of those that stand for no text

    @staticmethod
    def of(
        tokenizer: PreTrainedTokenizerBase, vocab: Sequence[bytes], readable: int
    ) -> NamedTokens:
        special = special_ids(tokenizer, vocab, readable)
        added = tokenizer.added_tokens_decoder  # with mistral-common, not a dict
        others = [i for i in added if i < readable] if isinstance(added, Mapping) else []
        names = {i: bytes(vocab[i]).decode(errors="replace") for i in (*others, *special)}
        return NamedTokens({name: i for i, name in names.items()}, [names[i] for i in special])


def with_tokens(root: Expr, tokens: NamedTokens) -> Expr:
    """Look up each `Token`, and make one of each special token's name in text that may name it.

    The result is `root` itself if there is neither.
    """
    everything = list(ex.walk(root))
    texts = [each.text for each in everything if isinstance(each, ex.Literal) and each.names_tokens]
    texts += [text for each in everything for *_, some in _split_names(each) for text in some]
    joined = "\0".join(texts)
    names = [name for name in tokens.special if name and name in joined]
    if not names and not any(isinstance(each, ex.Token) and not each.ids for each in everything):
        return root
    return ex.rewrite(root, _Namer(names, tokens).change)


class _Namer:
    def __init__(self, names: list[str], tokens: NamedTokens) -> None:
        self._tokens = tokens
        longest_first = sorted(names, key=len, reverse=True)
        self._names = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._done: dict[Expr, Expr] = {}

    def change(self, expr: Expr) -> Expr:
        if isinstance(expr, ex.Token):
            return expr if expr.ids else self._token(expr.name)
        if isinstance(expr, ex.Lexeme):
            item = self._in_regular(expr.parts[0])
            if item.is_regular:
                return expr
            if expr.is_whole:
                raise self._refusal(item)
            return item
        return self._in_regular(expr) if expr.is_regular else self._with_whole_names(expr)

    def _in_regular(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._replace(expr)
        return self._done[expr]

    def _replace(self, expr: Expr) -> Expr:
        if isinstance(expr, ex.Literal) and expr.names_tokens:
            pieces = enumerate(self._names.split(expr.text))
            return ex.seq(*(self._token(p) if i % 2 else ex.literal(p, True) for i, p in pieces))
        if isinstance(expr, ex.Not | ex.Native):
            return expr
        if (joined := self._with_whole_names(expr)) is not expr:
            return self._in_regular(joined)
        parts = [self._in_regular(part) for part in expr.parts]
        if all(part.is_regular for part in parts):
            return expr
        if isinstance(expr, ex.Shortest):
            # It ends at the token. Before that, it still may not spell the same end in letters.
            items = parts[0].parts if isinstance(parts[0], ex.Seq) else parts
            count = next(index for index, each in enumerate(items) if not each.is_regular)
            unended = ex.not_(ex.seq(expr.parts[0], ex.ANYTHING))
            return ex.seq(ex.and_(ex.seq(*items[:count]), unended), *items[count:])
        if isinstance(expr, ex.And):
            raise self._refusal(ex.seq(*parts))
        return ex.with_parts(expr, parts)

    def _with_whole_names(self, expr: Expr) -> Expr:
        """Multiply out a sequence such as `</(think|answer)>`, if that brings a name together."""
        for index, end, texts in _split_names(expr):
            if any(map(self._names.search, texts)):
                whole = ex.alt(*(ex.literal(text, True) for text in texts))
                return self._with_whole_names(ex.seq(*expr.parts[:index], whole, *expr.parts[end:]))
        return expr

    def _token(self, name: str) -> Expr:
        if name not in self._tokens.ids:
            alike = difflib.get_close_matches(name, self._tokens.ids, 3, 0.5)
            hint = f"; it has {', '.join(map(repr, alike))}" if alike else ""
            raise ValueError(
                f"the grammar names an unknown special token: the model has no {name!r}{hint}"
            )
        return ex.token(name, str(self._tokens.ids[name]))

    def _refusal(self, expr: Expr) -> ValueError:
        name = next(each.name for each in ex.walk(expr) if isinstance(each, ex.Token))
        return ValueError(
            f"{name!r} is one of the model's special tokens, which cannot stand after a "
            "look-ahead, under &, or in a terminal with max_tokens; make the parts on their own, "
            f"and join them with + and Grammar.token({name!r})"
        )


def _split_names(expr: Expr) -> Iterator[tuple[int, int, list[str]]]:
    """The spans of a sequence in which a name may stand in pieces, each with all its texts."""
    for index, first in enumerate(expr.parts if isinstance(expr, ex.Seq) else ()):
        if not (isinstance(first, ex.Literal) and first.names_tokens):
            continue
        texts, end = [first.text], index + 1
        while end < len(expr.parts) and any(_OPEN_NAME.search(text[-100:]) for text in texts):
            options = _texts(expr.parts[end])
            if not options or len(texts) * len(options) > _MAX_OPTIONS:
                break
            texts, end = [text + option for text in texts for option in options], end + 1
        if end > index + 1:
            yield index, end, texts


def _texts(expr: Expr) -> list[str] | None:
    """The texts of a small choice, or None if the expression is anything else."""
    match expr:
        case ex.Literal(text, True):
            return [text]
        case ex.Chars(members) if members > 0 and members.bit_count() <= _MAX_OPTIONS:
            return [chr(c) for a, b in characters.ranges(members) for c in range(a, b + 1)]
        case ex.Repeat(0, 1):
            inner = _texts(expr.parts[0])
            return inner and ["", *inner]
        case ex.Alt() | ex.Seq() if expr.size <= _MAX_OPTIONS:
            parts = [_texts(part) or [] for part in expr.parts]
            if not all(parts) or math.prod(map(len, parts)) > _MAX_OPTIONS**2:
                return None
            if isinstance(expr, ex.Alt):
                return [text for texts in parts for text in texts]
            return list(map("".join, itertools.product(*parts)))
    return None
