"""The matchers that an engine keeps, so that later calls neither compile nor replay."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from ..._grammars.matcher import Compilation, Matcher

Key = tuple[bytes, bytes]  # a grammar, and the tokens that a matcher has taken

_BYTES = 128 << 20


@dataclass
class _Share:
    """What is kept of one compilation."""

    grammar: bytes  # its keys all hold this one copy
    size: int = 0  # as last counted, without its matchers
    keys: set[Key] = field(default_factory=set)


class KnownMatchers:
    """Forgets the least recently used matchers once they take `_BYTES`. Any thread may use it.

    A compilation counts once, for as long as any of its matchers is kept.
    """

    def __init__(self) -> None:
        self.size = 0
        self._matchers: OrderedDict[Key, tuple[Matcher, int]] = OrderedDict()  # with their sizes
        self._shares: dict[Compilation, _Share] = {}
        self._lock = threading.Lock()

    def copy_of(self, key: Key) -> Matcher | None:
        with self._lock:
            if (entry := self._matchers.get(key)) is None:
                return None
            self._matchers.move_to_end(key)
        matcher, _ = entry
        return None if matcher.compilation.is_broken else matcher.copy()

    def put(self, key: Key, matcher: Matcher, mask_bytes: int) -> None:
        """Keep a matcher, which nobody may advance from now on."""
        compilation = matcher.compilation
        if _is_spent(compilation):
            return
        # llguidance gives each matcher a copy of the source, and its last mask.
        size = 4096 + len(key[0]) + mask_bytes + compilation.footprint.per_token * matcher.length
        with self._lock:
            if key in self._matchers:
                self._forget(key)
            share = self._shares.get(compilation) or _Share(key[0])
            self._shares[compilation], key = share, (share.grammar, key[1])
            share.keys.add(key)
            self._matchers[key] = matcher, size
            self.size += size
            if (start := (share.grammar, b"")) in share.keys:
                self._matchers.move_to_end(start)  # any other can be replayed from this one
            self._count(compilation)

    def recount(self, compilation: Compilation) -> None:
        """Take note that a compilation has grown."""
        with self._lock:
            if compilation in self._shares:
                self._count(compilation)

    def _count(self, compilation: Compilation) -> None:
        share, footprint = self._shares[compilation], compilation.footprint
        # Even the largest has to fit, or every call would compile it again.
        size = min(footprint.compiled + len(share.grammar), _BYTES // 2) + footprint.grown
        self.size += size - share.size
        share.size = size
        for key in list(share.keys) if _is_spent(compilation) else ():
            self._forget(key)
        while self.size > _BYTES:
            self._forget(next(iter(self._matchers)))

    def _forget(self, key: Key) -> None:
        matcher, size = self._matchers.pop(key)
        share = self._shares[matcher.compilation]
        share.keys.remove(key)
        self.size -= size
        if not share.keys:
            self.size -= self._shares.pop(matcher.compilation).size


def _is_spent(compilation: Compilation) -> bool:
    """Whether later calls should compile afresh, before its lexer crowds out all others."""
    return compilation.is_broken or compilation.footprint.grown > _BYTES // 2
