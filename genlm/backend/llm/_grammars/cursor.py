"""Holds llguidance's state for one text. It allows every spelling, and forces no token."""

from __future__ import annotations

import json
import re
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Self

import llguidance

from .footprint import Footprint
from .vocabulary import Index

NO_TOKEN_FITS = "NoExtensionBias"  # llguidance reports a dead end as an error that starts so

_SPENT = "lexer error", "parser error"
_MAX_MESSAGE = 600
_NO_TOKEN = 2**32 - 2
_SPECIAL_TOKEN = re.compile(rb"\xff\[(\d+)\]")  # as llguidance writes one in forced bytes
_REFUEL = 64  # after this many tokens, as only a mask renews the lexer's allowance of work
# Each of llguidance's matchers has its own copy of the source. If that is large, only the latest
# cursors keep a matcher, and the others replay their tokens when they are used.
_LARGE, _ROOM = 1 << 14, 64 << 20  # in bytes: a source, and all the copies of one


class MatcherError(Exception):
    """llguidance has given up. The cause may be a limit that other texts have used up."""


def tidy(error: str) -> str:
    """One of llguidance's errors, cut to a size for people. It may quote a whole grammar."""
    error = error.partition("\n<state>\n")[0].replace("<non-verbose/>", "").strip()
    half = _MAX_MESSAGE // 2
    return error if len(error) <= _MAX_MESSAGE else f"{error[:half]} ... {error[-half:]}"


def special_at_start(forced: bytes) -> int | None:
    """The special token that some forced bytes start with."""
    found = _SPECIAL_TOKEN.match(forced)
    return int(found[1]) if found else None


class Compilation:
    """What the cursors in one grammar share: a lexer, which grows with use and has one lock."""

    is_broken = False  # a limit was reached, which may have left the lexer unusable
    debt = 0.0  # how slow it has been of late, in seconds; the engine keeps this
    draws = forced_runs = 0  # its draws so far, and how many of them led to forced tokens; likewise
    footprint: Footprint  # the engine sets this too

    def __init__(self, index: Index, lark: str, limits: llguidance.LLParserLimits) -> None:
        self.index = index
        # At the end, so that an error's line number is right.
        lark += '\n%llguidance {"no_forcing": true}\n'
        source = json.dumps({"grammars": [{"lark_grammar": lark}]}, ensure_ascii=False)
        self.start = llguidance.LLMatcher(index.trie, source, log_level=0, limits=limits)
        self.check(self.start)
        size = len(source.encode())
        # llguidance's count of tokens depends on when bytes were forced, which a replay changes.
        self.is_rationed = size > _LARGE and "max_tokens=" not in lark
        self._room = max(_ROOM // size, 4)
        self._holders: deque[weakref.ref[Cursor]] = deque()

    def check(self, inner: llguidance.LLMatcher) -> None:
        if inner.is_error():
            self.is_broken = True
            raise MatcherError(tidy(inner.get_error()))

    def make_room(self, cursor: Cursor) -> None:
        """Note that a cursor has got a matcher, and take one from another if there are too many."""
        self._holders.append(weakref.ref(cursor))
        if len(self._holders) > self._room and (oldest := self._holders.popleft()()):
            oldest.held = None  # a thread that is using it has a reference of its own


class Cursor:
    """A position in a compiled grammar. Methods may raise `MatcherError`."""

    def __init__(self, compilation: Compilation) -> None:
        self.held: llguidance.LLMatcher | None = None
        self._compilation = compilation
        self._taken: list[int] = []  # only if the compilation is rationed
        self._unmasked = 0  # how many tokens it has taken since the last mask

    @property
    def is_complete(self) -> bool:
        return self._inner().is_accepting()

    @property
    def must_end(self) -> bool:
        return self._inner().is_stopped()

    def copy(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), held=None, _taken=self._taken.copy())
        if (inner := self.held) is not None:
            duplicate._hold(inner.deep_copy())
        return duplicate

    def take(self, token: int) -> bool:
        """Advance by a token. Returns False if it is rejected, which ends the cursor's use."""
        if self._unmasked >= _REFUEL and not any(self.mask()):
            return False
        inner = self._inner()
        if not inner.try_consume_tokens([token]):
            self._compilation.check(inner)
            inner.consume_token(token)  # only this tells if the cause is a spent limit
            if inner.get_error().startswith(_SPENT):
                self._compilation.check(inner)
            return False
        self._compilation.check(inner)
        self._unmasked += 1
        if self._compilation.is_rationed:
            self._taken.append(token)
        return True

    def take_allowed(self, tokens: Sequence[int]) -> None:
        """Advance by tokens that are forced, or that `count_allowed` has passed."""
        if self._unmasked >= _REFUEL:
            self.mask()
        inner = self._inner()
        inner.consume_tokens(list(tokens))
        self._compilation.check(inner)
        self._unmasked += len(tokens)
        if self._compilation.is_rationed:
            self._taken += tokens

    def forced_bytes(self) -> bytes:
        """The bytes that must come next. A special token among them starts with `SPECIAL`."""
        inner = self._inner()
        if inner.is_stopped():
            return b""
        if not (forced := inner.compute_ff_bytes()):
            self._compilation.check(inner)
        return forced

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these tokens it could take in turn."""
        return self._inner().validate_tokens(tokens)

    def first_allowed(self, text: bytes, tokens: Sequence[int], next_bytes: bytes) -> int | None:
        """The index of the first of some bytes that may follow a text, which `tokens` spell."""
        validate, byte_ids = self._inner().validate_tokens, self._compilation.index.byte_ids
        count, longer = len(tokens), [*tokens, 0]
        for i, byte in enumerate(next_bytes):
            longer[count] = byte_ids[byte]
            if validate(longer) > count:
                return i
        return None

    def mask(self) -> bytes:
        """The tokens that it could take, as bits. Releases the GIL."""
        if (token := special_at_start(self.forced_bytes())) is None:
            return self._computed_mask()
        # Once it is forced, llguidance would look for the bytes that stand for it.
        return (1 << token).to_bytes(-(-self._compilation.index.trie.vocab_size // 8), "little")

    def counters(self) -> str:
        """llguidance's counts of work as of the last mask, which it gives only in an error."""
        spare = (self.held or self._compilation.start).deep_copy()
        spare.consume_token(_NO_TOKEN)
        return spare.get_error().partition("\n</state>")[0].rpartition("\nParser:")[2]

    def _computed_mask(self) -> bytes:
        index, inner, self._unmasked = self._compilation.index, self._inner(), 0
        mask = inner.compute_bitmask()
        if inner.get_error().startswith(NO_TOKEN_FITS):
            return bytes(len(mask))
        self._compilation.check(inner)
        if mask[index.unnamed >> 3] >> (index.unnamed & 7) & 1:
            # A negation has matched the bytes that llguidance gives special tokens.
            bits = bytearray(mask)
            for token in index.special_ids:
                if not inner.validate_tokens([token]):
                    bits[token >> 3] &= ~(1 << (token & 7))
            return bytes(bits)
        return mask

    def _inner(self) -> llguidance.LLMatcher:
        if (inner := self.held) is None:
            inner = self._compilation.start.deep_copy()
            if self._taken:
                inner.consume_tokens(self._taken)
                self._compilation.check(inner)
            self._hold(inner)
        return inner

    def _hold(self, inner: llguidance.LLMatcher) -> None:
        self.held = inner
        if self._compilation.is_rationed:
            self._compilation.make_room(self)
