"""Sets of characters, as integers in which bit `n` stands for code point `n`.

So `&`, `|` and `~` work on them, and a set that holds the last code point is negative. No text has
a surrogate. Their bits repeat that of U+D7FF, which keeps a set of only those empty.
"""

import functools
import re
import sys
from collections.abc import Iterable

import numpy as np
import regex

CharSet = int

ALL: CharSet = -1
ASCII: CharSet = (1 << 128) - 1
_FEW = 16
_BEFORE_SURROGATES, _AFTER_SURROGATES = 0xD7FF, 0xE000


def between(first: int, last: int) -> CharSet:
    """The code points from `first` to `last`, both included."""
    if _BEFORE_SURROGATES < first < _AFTER_SURROGATES:
        first = _AFTER_SURROGATES
    if _BEFORE_SURROGATES <= last < _AFTER_SURROGATES:
        last = _AFTER_SURROGATES - 1
    if first > last:
        return 0
    return (0 if last >= sys.maxunicode else 1 << last + 1) - (1 << first)


def of(characters: Iterable[str]) -> CharSet:
    members = 0
    for code in map(ord, characters):
        members |= between(code, code)
    return members


def are_many(members: CharSet) -> bool:
    """Whether a set is like the letters, of which most tokens are made, and not like the digits."""
    return (members & ASCII).bit_count() > _FEW


def ranges(members: CharSet) -> list[tuple[int, int]]:
    """The first and last code point of each run in a set."""
    edges = f"{members ^ members << 1:b}"[::-1]  # a bit for each place where a run starts or ends
    places = [match.start() for match in re.finditer("1", edges)] + [sys.maxunicode + 1]
    return [
        (first, _BEFORE_SURROGATES if end == _AFTER_SURROGATES else end - 1)
        for first, end in zip(places[::2], places[1::2], strict=False)
    ]


@functools.lru_cache(maxsize=256)
def as_class(members: CharSet) -> str:
    """A set as a pattern, which Python and Rust read alike."""
    runs = [_escape(a) if a == b else f"{_escape(a)}-{_escape(b)}" for a, b in ranges(members)]
    return f"[{''.join(runs)}]" if runs else r"[^\x00-\U0010ffff]"


@functools.lru_cache(maxsize=64)
def in_category(escape: str, is_ascii: bool) -> CharSet:
    r"""What `\d`, `\w` or `\s` matches in Python's `re`."""
    return _matched_by(re.compile(escape + "+", re.ASCII if is_ascii else 0))


@functools.lru_cache(maxsize=64)
def with_property(name: str) -> CharSet:
    r"""What `\p{name}` matches."""
    try:
        return _matched_by(regex.compile(rf"\p{{{name}}}+"))
    except regex.error:
        raise ValueError(f"there is no Unicode property {name!r}") from None


@functools.lru_cache(maxsize=1024)
def in_any_case(members: CharSet, is_ascii: bool = False) -> CharSet:
    """What a set matches under `re.IGNORECASE`."""
    flags = re.IGNORECASE | (re.ASCII if is_ascii else 0)
    return members | of(re.findall(as_class(members), _cased_characters(), flags))


def _escape(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return (
        rf"\x{code:02x}" if code < 256 else rf"\u{code:04x}" if code < 65536 else rf"\U{code:08x}"
    )


def _matched_by(runs: "re.Pattern[str] | regex.Pattern[str]") -> CharSet:
    everything = np.arange(sys.maxunicode + 1, dtype="<u4").tobytes()
    members = 0
    for run in runs.finditer(everything.decode("utf-32-le", "surrogatepass")):
        members |= between(run.start(), run.end() - 1)
    return members


@functools.cache
def _cased_characters() -> str:
    first_two_planes = map(chr, range(0x20000))
    return "".join(c for c in first_two_planes if c.lower() != c or c.upper() != c)
