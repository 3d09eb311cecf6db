"""Puts what earlier calls have generated into a generation's query, so that it goes on from it."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from .._reduce.ops import Generate
from .._tokens import TOKEN_BYTES, unpack
from .validation import TokenIds, check_batch, pack_ids


def pack_so_far(so_far: Iterable[TokenIds] | None, count: int, limit: int) -> list[bytes]:
    """The packed `so_far` of each of `count` prompts."""
    if so_far is None:
        return [b""] * count
    packed = []
    for ids in check_batch(so_far, "so_far"):
        packed.append(b"" if ids is None else pack_ids(ids, "so_far", limit))
        if len(packed) > count:
            break
    if len(packed) != count:
        found = f"{'at least ' if len(packed) > count else ''}{len(packed)}"
        raise ValueError(f"so_far has {found} entries for {count} prompts; give one list for each")
    return packed


def continued(op: Generate, so_far: bytes, vocab: Sequence[bytes]) -> tuple[Generate, bool]:
    """The op as it would be after it had generated `so_far`, and whether that ends in a stop.

    Under a grammar a stop may be part of the text, so the engine decides if it has ended there.
    """
    ids = unpack(so_far).tolist()
    stops = set(unpack(op.stop_ids).tolist())
    if not op.grammar and not stops.isdisjoint(ids[:-1]):
        raise ValueError("so_far goes on after one of stop_ids; move that part to the prompt")
    has_ended, tail = ids[-1] in stops, b""
    if op.stop_strings:
        text = b"".join([vocab[token] for token in ids])
        last = len(text) - len(vocab[ids[-1]])
        if not op.grammar and any(text.find(stop, 0, last) >= 0 for stop in op.stop_strings):
            raise ValueError("so_far goes on after a stop string; move that part to the prompt")
        has_ended |= any(stop in text[max(last - len(stop) + 1, 0) :] for stop in op.stop_strings)
        tail = text[-max(map(len, op.stop_strings)) :]
    count = len(so_far) // TOKEN_BYTES
    most = 0 if has_ended and not op.grammar else op.max_tokens
    return replace(op, max_tokens=most, tail=tail, so_far=count), has_ended
