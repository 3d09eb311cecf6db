"""What a `Grammar` holds: its expression, its sources for engines, and its verdict."""

import functools
import json
import weakref
from collections.abc import Iterator

from . import expressions as ex
from . import probing
from .expressions import Expr
from .free_text import with_marks, without_budgets
from .lengths import without_endless_rules
from .lexing import in_lexemes
from .matcher import Matcher, MatcherError
from .named_tokens import NamedTokens, with_tokens
from .time_limit import time_limit
from .trial import check_source
from .verdict import Verdict
from .vocabulary import Index, TokenizerFacts
from .writing import as_lark

_BYTE_TOKENS = 256


class Language:
    """Making one compiles it, and raises `ValueError` if that fails. Any thread may use it.

    With `is_deferred`, that is left to its first use.
    """

    def __init__(self, root: Expr, forces_spelling: bool = True, is_deferred: bool = False) -> None:
        self.forces_spelling = forces_spelling
        with time_limit():
            self.root = without_endless_rules(root)
        self._source = b""  # of `root` as it is
        if not is_deferred:
            self._compile_for(self.root, None)
        has_judge = any(isinstance(each, ex.Rule) and each.judge for each in ex.walk(self.root))
        self.verdict = Verdict(self.root) if has_judge else None
        self._sources = weakref.WeakKeyDictionary[NamedTokens, bytes]()
        self._start: Matcher | None = None  # for `accepts`, which only copies it

    def source_for(self, tokens: NamedTokens) -> bytes:
        """The grammar as the engine of a model with these tokens should get it."""
        if (source := self._sources.get(tokens)) is None:
            source = self._sources[tokens] = self._compile_for(self.root, tokens)
        return source

    def accepts(self, text: str) -> bool:
        try:
            is_allowed = self._masks_allow(text.encode())
        except MatcherError as error:
            raise ValueError(f"the grammar cannot be used on this text: {error}") from error
        return is_allowed and (self.verdict is None or self.verdict.objection(text) is None)

    def _compile_for(self, root: Expr, tokens: NamedTokens | None) -> bytes:
        with time_limit():
            root = root if tokens is None else with_tokens(root, tokens)
            if root is self.root and self._source:
                return self._source
            source = self._compile(root)
        check_source(source)
        if root is self.root:
            self._source = source
        return source

    def _compile(self, root: Expr) -> bytes:
        options = "" if self.forces_spelling else '%llguidance {"no_forcing": true}\n'
        header, root = with_marks(root)
        note = probing.NOTE if probing.needs_probing(root := in_lexemes(root)) else ""
        grammar = {"lark_grammar": header + options + as_lark(root) + note}
        return json.dumps({"grammars": [grammar]}, ensure_ascii=False).encode()

    def _masks_allow(self, text: bytes) -> bool:
        """Match bytes. Where the name of a `Token` stands, it may be that token or plain text."""
        index, names, source = self._for_bytes
        if self._start is None or self._start.compilation.is_broken:
            self._start = Matcher(index, source)
        reached = {0: [self._start.copy()]}
        while reached:
            matchers = reached.pop(position := min(reached))
            if position == len(text):
                return any(matcher.is_complete for matcher in matchers)
            steps = list(_tokens_at(text, position, names))
            for matcher in matchers:
                for token, end in steps:
                    taker = matcher if token < _BYTE_TOKENS else matcher.copy()
                    if taker.take(token):
                        reached.setdefault(end, []).append(taker)
        return False

    @functools.cached_property
    def _for_bytes(self) -> tuple[Index, list[bytes], bytes]:
        """A vocabulary of the bytes and then the grammar's own tokens, and the source for it."""
        names = sorted({each.name for each in ex.walk(self.root) if isinstance(each, ex.Token)})
        if "" in names:
            raise ValueError("a grammar that gives a token by its id has no texts without a model")
        ids = {name: _BYTE_TOKENS + number for number, name in enumerate(names)}
        encoded = [name.encode() for name in names]
        source = self._compile_for(without_budgets(self.root), NamedTokens(ids, ()))
        return _byte_index(*encoded), encoded, source


def _tokens_at(text: bytes, start: int, names: list[bytes]) -> Iterator[tuple[int, int]]:
    """Each token that may stand at a position, and where it ends. The single byte comes last."""
    for number, name in enumerate(names):
        if text.startswith(name, start):
            yield _BYTE_TOKENS + number, start + len(name)
    yield text[start], start + 1


@functools.lru_cache(maxsize=16)
def _byte_index(*names: bytes) -> Index:
    vocab = [*(bytes([byte]) for byte in range(_BYTE_TOKENS)), *names]
    special_ids = list(range(_BYTE_TOKENS, len(vocab)))
    return Index(vocab, TokenizerFacts(special_ids, len(vocab), None))
