"""Puts what earlier calls have generated into a generation's query, so that it goes on from it."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from .._seam.ops import Generate
from .._seam.tokens import TOKEN_BYTES, unpack
from .validation import TokenIds, check_batch, pack_ids


def pack_each(so_far: Iterable[TokenIds] | None, count: int, limit: int) -> list[bytes]:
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
    """The op as it would be after it had generated `so_far`, and whether that ends in a stop."""
    ids = unpack(so_far).tolist()
    stops = set(unpack(op.stop_ids).tolist())
    if not stops.isdisjoint(ids[:-1]):
        raise ValueError("so_far goes on after one of stop_ids; move that part to the prompt")
    has_ended, tail = ids[-1] in stops, b""
    if op.stop_strings:
        text = b"".join([vocab[token] for token in ids])
        before_last = text[: -len(vocab[ids[-1]])]
        if any(stop in before_last for stop in op.stop_strings):
            raise ValueError("so_far goes on after a stop string; move that part to the prompt")
        has_ended = has_ended or any(stop in text for stop in op.stop_strings)
        tail = text[-max(map(len, op.stop_strings)) :]
    count = len(so_far) // TOKEN_BYTES
    seed = op.seed and (op.seed[0], count, op.seed[2])
    return replace(op, seed=seed, tail=tail, so_far=count), has_ended
