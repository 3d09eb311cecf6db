"""The surprisal of each word of a text."""

import bisect
import functools
import itertools
import re
import weakref
from typing import NamedTuple

import numpy as np

from .llm import AsyncLM
from .llm._calls.blocking import blocking
from .llm._reduce.ops import ScoreWithMass

__all__ = ["Word", "word_surprisals", "word_surprisals_sync"]

_Span = tuple[int, int]  # of characters

_boundaries: weakref.WeakKeyDictionary[object, np.ndarray] = weakref.WeakKeyDictionary()


class Word(NamedTuple):
    """A run of characters that are not whitespace.

    Attributes:
        text: The word, which is `text[start:end]` of the whole text.
        start: The index of its first character.
        end: The index after its last.
        surprisal: In nats.
    """

    text: str
    start: int
    end: int
    surprisal: float


async def word_surprisals(
    lm: AsyncLM,
    text: str,
    correct: bool = True,
    stride: int | None = None,
    *,
    lora_name: str | None = None,
) -> list[Word]:
    """The surprisal of each word of a text, after the BOS token, or EOS if there is none.

    A word's surprisal is the sum over its tokens, which include the whitespace before it. A token
    that reaches into several words counts for the first, so a word with no token of its own has 0.

    Args:
        lm: The model.
        text: The text.
        correct: Count the probability that a word ends for that word, and not for the next, whose
            leading space carries it (Oh and Schuler 2024; Pimentel and Meister 2024). This adds
            the surprisal of a boundary after the word, and takes away that of the one before it. A
            boundary is an end token, or any token that begins with whitespace. Where no such token
            stands, as before a first word with no space or inside `".\\n"`, nothing is moved.
        stride: As for `AsyncLM.score`, for a text that is longer than the model's window.
        lora_name: The adapter.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    text.encode()  # a lone surrogate raises here, and less clearly in the tokenizer
    words = [match.span() for match in re.finditer(r"\S+", text)]
    ids, spans = _encode(lm, text)
    cuts = _token_cuts(words, spans)
    tokenizer, is_boundary = lm.tokenizer, _find_boundaries(lm)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise ValueError("the tokenizer has no BOS or EOS token for the first word to follow")

    # The last boundary needs one more row, whose target does not matter.
    targets = ids[: cuts[-1]] + [start] * bool(correct and words)
    op = functools.partial(
        ScoreWithMass, mask=np.packbits(is_boundary, bitorder="little").tobytes()
    )
    (scores,) = await lm._front.score([([start], targets)], lora_name, stride, make_op=op)
    surprisals, of_boundary = (-scores).cpu().T.tolist()

    def moved(cut: int) -> float:
        """The surprisal of the boundary before the token at `cut`, if a word ends just there."""
        has_ended = cut > 0 and _ends_in_whitespace(lm.byte_vocab[ids[cut - 1]])
        if not correct or has_ended or (cut < cuts[-1] and not is_boundary[ids[cut]]):
            return 0
        return float(of_boundary[cut])

    results = []
    for (left, right), (first, last) in zip(words, itertools.pairwise(cuts), strict=True):
        total = sum(surprisals[first:last], 0.0)
        if first < last and total < np.inf:
            total = max(total - moved(first), 0) + moved(last)  # rounding may take it below 0
        results.append(Word(text[left:right], left, right, total))
    return results


word_surprisals_sync = blocking(word_surprisals)


def _encode(lm: AsyncLM, text: str) -> tuple[list[int], list[_Span]]:
    """A text's tokens, and the characters that each has all or part of."""
    options = {"add_special_tokens": False, "verbose": False}
    if getattr(lm.tokenizer, "is_fast", False):
        encoding = lm.tokenizer(text, return_offsets_mapping=True, **options)
        ids, spans = encoding["input_ids"], encoding["offset_mapping"]
        return ids, [(int(left), int(right)) for left, right in spans]
    ids = lm.tokenizer.encode(text, **options)
    pieces, raw = [lm.byte_vocab[token] for token in ids], text.encode()
    if (spelled := b"".join(pieces)) not in (raw, b" " + raw):
        raise ValueError("this tokenizer changes the text and gives no offsets; use a fast one")
    # For each byte, and a space that the tokenizer has put first, the index of its character.
    owners = [-1] * (len(spelled) - len(raw))
    owners += (index for index, char in enumerate(text) for _ in char.encode())
    edges = itertools.pairwise([0, *itertools.accumulate(map(len, pieces))])
    return ids, [(max(owners[left], 0), owners[right - 1] + 1) for left, right in edges]


def _token_cuts(words: list[_Span], spans: list[_Span]) -> list[int]:
    """Word `i` has the tokens from `cuts[i]` to before `cuts[i + 1]`."""
    starts = [left for left, _ in spans]
    return [0, *(bisect.bisect_left(starts, right) for _, right in words)]


def _find_boundaries(lm: AsyncLM) -> np.ndarray:
    """For each token, whether it is an end token or begins with whitespace."""
    front = lm._front
    if (found := _boundaries.get(front)) is None:
        found = np.array(
            [
                token in front.end_ids or spelling.decode(errors="replace")[0].isspace()
                for token, spelling in enumerate(front.vocab)
            ]
        )
        _boundaries[front] = found
    return found


def _ends_in_whitespace(token: bytes) -> bool:
    return token.decode(errors="replace")[-1].isspace()
