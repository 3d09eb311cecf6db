"""Finds the tokens that the tokenizer is sure to give a forced text, whatever stands around it.

The tokenizer's spelling of a text can depend on what follows in two ways. Its last token may reach
past the text's end, and what precedes that token is then spelled as if the text ended there. And it
may look ahead as it splits a text into words. Each case is tried, and the tokens on which all agree
are sure.
"""

import bisect
import codecs
import functools
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from .encoders import Encode

CONTEXT = 256  # how many bytes before a forced text may matter
_WINDOW = 256  # how many bytes of a forced text are spelled at once
_ANCHOR = "\x02"  # joins with nothing, and takes the space that some tokenizers put before a text
# Finds the last place where every tokenizer starts a word, or else counts nothing across it.
_WORD_START = regex.compile(r"(?r)(?<=[\p{L}\p{N}])(?!['\u2019])[\p{P}\p{S}\s]|(?<=[\p{P}\p{S}]) ")
_WIDE = bytes(range(0xC2, 0xF5))  # the first bytes of the characters past ASCII
_CONTINUING = bytes(range(0x80, 0xC0))  # their other bytes
_BLANK = b" \t\n\r\f\v\x1c\x1d\x1e\x1f\xc2\xe1\xe2\xe3"  # those of whitespace
_OTHER = bytes(byte for byte in range(128) if not (chr(byte).isalnum() or byte in b" \r\n"))
# Texts that stand for what may follow, each with the first bytes of what it stands for.
_SAMPLES = {
    b"a": string.ascii_lowercase.encode() + _WIDE,
    b"A": string.ascii_uppercase.encode() + _WIDE,
    b"0": string.digits.encode() + _WIDE,
    b".": _OTHER + _WIDE,
    b" ": _BLANK,
    b"\n": b"\r\n",
}
_AFTER_DIGIT = {b"00": _SAMPLES[b"0"]}  # digits may be grouped from the right
_AFTER_APOSTROPHE = {end: end[:1] + end[:1].upper() for end in b"s t d m ll re ve l e".split()}


class Spelling(NamedTuple):
    """A forced text, or the start of one, in tokens."""

    tokens: Sequence[int]  # if the whole text ended with it
    doubts: bytes  # the next bytes that might change those, the worst first
    sure: Sequence[int]  # for each doubt, how many tokens stay as they are


class Speller:
    """Spells forced texts for one vocabulary. Any thread may use it."""

    def __init__(self, texts: Sequence[bytes], encode: Encode | None) -> None:
        self._texts, self._encode = texts, encode
        self._sorted = sorted(filter(None, texts))
        self._longest = max(map(len, texts))
        self._spell = functools.lru_cache(maxsize=4096)(self._spell_anew)

    def spell(self, before: bytes, forced: bytes) -> Spelling:
        """Spell the start of a forced text. A token ends where `before` does."""
        near = (before + forced[:1]).decode(errors="surrogateescape")
        if word := _WORD_START.search(near):
            before = near[word.start() :].encode(errors="surrogateescape")[:-1]
        elif len(before) >= CONTEXT and before.isdigit():
            return self._only_spelling(forced[:_WINDOW])  # how they are grouped is not known
        return self._spell(before.lstrip(_CONTINUING), forced[:_WINDOW])

    def _spell_anew(self, before: bytes, forced: bytes) -> Spelling:
        text = forced[: len(forced) - len(unfinished(before + forced))]
        if not text or (tokens := self._usual(before, text)) is None:
            return self._only_spelling(forced)
        sure: dict[int, int] = {}
        for other, next_bytes in self._other_spellings(before, text):
            pairs = enumerate(zip(tokens, [*other, None], strict=False))
            if (count := next((i for i, (a, b) in pairs if a != b), None)) is not None:
                sure.update({byte: count for byte in next_bytes if count < sure.get(byte, _WINDOW)})
        return Spelling(tokens, bytes(sorted(sure, key=sure.__getitem__)), sorted(sure.values()))

    def _other_spellings(self, before: bytes, text: bytes) -> Iterator[tuple[list[int], bytes]]:
        """The tokens that longer texts may start with, each with those texts' next bytes."""
        for cut in range(max(len(text) - self._longest, 0), len(text)):
            if next_bytes := self._extending(text[cut:]):
                for end in self._whole_characters(before, text, cut):
                    yield self._usual(before, text[:end]) or [], next_bytes
        whole = (before + text).decode()
        if blank := len(whole[len(whole.rstrip()) :].encode()):  # a later newline may split it anew
            yield self._usual(before, text[:-blank]) or [], _BLANK
        samples = _SAMPLES | (_AFTER_DIGIT if whole[-1].isnumeric() else {})
        samples |= _AFTER_APOSTROPHE if "'" in whole[-2:] else {}
        for sample, next_bytes in samples.items():
            if (tokens := self._usual(before, text + sample)) is not None:
                yield tokens, next_bytes

    def _whole_characters(self, before: bytes, text: bytes, cut: int) -> set[int]:
        """Where the last token to end between characters may end, given that one ends at `cut`."""
        found, left = set(), {cut}
        while left:
            left.remove(end := max(left))
            if not (end and unfinished(before + text[:end])):
                found.add(end)
                continue
            starts = range(max(end - self._longest, 0), end)
            left.update(start for start in starts if self._count(text[start:end]))
        return found

    def _usual(self, before: bytes, text: bytes) -> list[int] | None:
        """The tokenizer's tokens for a text, or None if they spell another or are not known.

        If it would end no token where `before` ends, the text is spelled on its own.
        """
        if self._encode is None or not text:
            return None
        for context in (before, b"") if before else (b"",):
            try:
                whole = (context + text).decode()
            except UnicodeDecodeError:
                return None
            for anchor in "", _ANCHOR:
                ids = self._encode(anchor + whole)
                pieces = [(0 <= i < len(self._texts) and self._texts[i]) or b"\xff" for i in ids]
                spelled = b"".join(pieces)
                if not anchor and len(spelled) > len(context + text) and spelled[:1] == b" ":
                    continue  # it has put a space in front
                start, size = len(ids), 0
                while start and size < len(text):
                    start -= 1
                    size += len(pieces[start])
                if size == len(text) and spelled.endswith(text):
                    return ids[start:]
                break
        return None

    def _only_spelling(self, forced: bytes) -> Spelling:
        """The first tokens of a text, for as long as no others could spell it."""
        tokens, start = [], 0
        while not self._extending(rest := forced[start:]):
            ends = range(1, min(len(rest), self._longest) + 1)
            fitting = [rest[:end] for end in ends for _ in range(self._count(rest[:end]))]
            if len(fitting) != 1:
                break
            tokens.append(self._ids[fitting[0]])
            start += len(fitting[0])
        return Spelling(tokens, b"", ())

    def _extending(self, start: bytes) -> bytes:
        """The bytes that follow `start` in the tokens that start with it."""
        tokens, found = self._sorted, bytearray()
        at = bisect.bisect_right(tokens, start)
        while at < len(tokens) and tokens[at].startswith(start):
            found.append(byte := tokens[at][len(start)])
            if byte == 0xFF:
                break
            at = bisect.bisect_left(tokens, start + bytes([byte + 1]), at)
        return bytes(found)

    def _count(self, text: bytes) -> int:
        """How many tokens are this text."""
        return bisect.bisect_right(self._sorted, text) - bisect.bisect_left(self._sorted, text)

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {text: i for i, text in enumerate(self._texts)}


def unfinished(text: bytes) -> bytes:
    """The bytes at a text's end that only start a character."""
    end = text[-3:].lstrip(_CONTINUING)
    return end[codecs.utf_8_decode(end, "replace", False)[1] :]
