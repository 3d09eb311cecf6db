"""Checks what a client sends. An error inside vLLM would end the engine for everyone.

A failed check fails every call in the batch, so the client must refuse the same values first.
"""

import math

import numpy as np

from .._calls.draws import MAX_BIAS, MAX_STOP_BYTES, MAX_STOP_STRINGS
from .._inputs import FIRST_INPUT_ID, up_to_last_input
from .._reduce.ops import Analyze, Chosen, Drawing, Generate, Hidden, Op, Score, ScoreWithMass, Top
from .._schedule.engine import AnyBatch, ModelInfo
from .._tokens import PREFIX_UNIT, TOKEN_BYTES, unpack
from .._wire import NO_BLOB, Decoder, Packet, WireBatch

_UNIT_BYTES = PREFIX_UNIT * TOKEN_BYTES
_MAX_KEPT_BYTES = 1 << 30  # of one client's blobs; ours keep far fewer


class ProtocolError(Exception):
    """A client has broken the protocol, so its connection is closed."""


class Intake:
    """Keeps one client's blobs, and turns its batches into ones that are safe to run."""

    def __init__(self, width: int, info: ModelInfo) -> None:
        self._width, self._info = width, info
        self._readable = min(width, info.num_embeddings)
        self._decoder = Decoder(_MAX_KEPT_BYTES)
        self._sound_prefixes = {NO_BLOB}  # by id
        self._prefixes_with_inputs: set[int] = set()
        self._sound_bias: bytes | None = None  # the last one, which the next op likely has too

    def keep(self, packet: Packet) -> None:
        """Take in a packet's blobs. Call `forget` after its batches."""
        try:
            self._decoder.keep(packet)
        except ValueError as error:
            raise ProtocolError(str(error)) from None

    def forget(self, packet: Packet) -> None:
        self._decoder.forget(packet)
        self._sound_prefixes.difference_update(packet.forgotten)
        self._prefixes_with_inputs.difference_update(packet.forgotten)

    def has_inputs(self, wire: WireBatch) -> bool:
        """Whether a checked batch has ids of images or soft prompts, which their store checks."""
        in_suffixes = up_to_last_input(b"".join(wire.suffixes))
        return bool(in_suffixes) or not self._prefixes_with_inputs.isdisjoint(wire.prefix_ids)

    def check(self, wire: WireBatch) -> AnyBatch:
        """The whole batch, or else `ValueError`. Its grammars, adapter and inputs are unchecked."""
        batch = self._decoder.decode(wire)
        for prefix_id in set(wire.prefix_ids) - self._sound_prefixes:
            prefix = self._decoder.blobs[prefix_id]
            if len(prefix) % _UNIT_BYTES or not _are_ids(_text_in(prefix), self._readable):
                raise ProtocolError("a prefix is malformed, or has a token id that is out of range")
            self._sound_prefixes.add(prefix_id)
            if up_to_last_input(prefix):
                self._prefixes_with_inputs.add(prefix_id)
        self._check_ids(_text_in(b"".join(wire.suffixes)), "the context", self._readable)
        self._check_masks(batch.masks)
        if batch.seeds and not 0 <= min(batch.seeds) <= max(batch.seeds) < 1 << 63:
            raise ValueError("a seed is out of range")
        for op in {id(op): op for op in batch.ops}.values():  # a hash would read all its strings
            self._check_op(op)
        for op, tokens in zip(batch.ops, batch.contexts, strict=True):
            size = len(tokens.suffix)
            if size > _UNIT_BYTES or size % TOKEN_BYTES or (tokens.prefix and not size):
                raise ValueError("the context is malformed")
            self._check_length(op, tokens.length)
            if isinstance(op, Generate) and op.so_far:
                so_far = tokens.slice(tokens.length - op.so_far, tokens.length)
                if up_to_last_input(so_far):
                    raise ValueError("so_far holds an id of an image or a soft prompt")
        return batch

    def _check_length(self, op: Op[object], length: int) -> None:
        longest = self._info.max_context_length
        # A generation that has ended is only matched against its grammar. The model never reads it.
        if length > longest and not (isinstance(op, Generate) and not op.max_tokens):
            raise ValueError(f"the context has more than {longest} tokens")
        if max(op.span, 1) > length + self._info.allows_empty_context:
            raise ValueError("the context is empty")
        if isinstance(op, Generate):
            if not 0 <= op.max_tokens <= max(longest - length + 1, 0):
                raise ValueError("max_tokens is out of range")
            if not 0 <= op.so_far <= length:
                raise ValueError("so_far is longer than the context")

    def _check_op(self, op: Op[object]) -> None:
        if isinstance(op, Score | Analyze):
            self._check_ids(op.targets, "the continuation", self._readable)
        if isinstance(op, ScoreWithMass):
            self._check_masks([op.mask])
        if isinstance(op, Analyze | Top) and not isinstance(op, Top) <= op.k <= self._width:
            raise ValueError(f"k is out of range: {op.k}")
        if isinstance(op, Chosen):
            self._check_ids(op.ids, "candidates", self._width)
        if isinstance(op, Hidden) and self._info.hidden_size is None:
            raise ValueError("this model has no hidden states to give")
        if isinstance(op, Drawing):
            self._check_drawing(op)
        if isinstance(op, Generate):
            self._check_stops(op)

    def _check_drawing(self, op: Drawing[object]) -> None:
        if op.bias and op.bias is not self._sound_bias:
            self._check_bias(op.bias)
        if not (
            0 <= op.temperature < math.inf
            and 0 <= op.top_k < self._width
            and 0 < op.top_p <= 1
            and 0 <= op.min_p <= 1
        ):
            raise ValueError("temperature, top_k, top_p or min_p is out of range")

    def _check_masks(self, masks: list[bytes | None]) -> None:
        if not set(map(len, filter(None, masks))) <= {-(-self._width // 8)}:
            raise ValueError("the mask has the wrong size")

    def _check_bias(self, bias: bytes) -> None:
        half = len(bias) // 2
        if len(bias) % (2 * TOKEN_BYTES) or not 0 < half <= self._width * TOKEN_BYTES:
            raise ValueError("logit_bias is malformed")
        self._check_ids(bias[:half], "logit_bias", self._width)
        if not (np.frombuffer(bias, np.float32, offset=half) <= np.float32(MAX_BIAS)).all():
            raise ValueError("logit_bias is out of range")
        self._sound_bias = bias

    def _check_stops(self, op: Generate) -> None:
        self._check_ids(op.stop_ids, "stop_ids", self._width)
        ids, strings = unpack(op.stop_ids), op.stop_strings
        if len(ids) > 1 and (ids[1:] <= ids[:-1]).any():
            raise ValueError("stop_ids are not sorted")
        size = max(sum(map(len, strings)), len(op.tail))
        if len(strings) > MAX_STOP_STRINGS or size > MAX_STOP_BYTES or not all(strings):
            raise ValueError("stop has too many strings or bytes, or an empty string")

    def _check_ids(self, packed: bytes, name: str, limit: int) -> None:
        if not _are_ids(packed, limit):
            raise ValueError(f"a token id in {name} is out of range: 0 to {limit - 1}")


def _text_in(packed: bytes) -> bytes:
    """A context's ids without those of inputs."""
    if len(packed) % TOKEN_BYTES or not up_to_last_input(packed):
        return packed
    return (ids := unpack(packed))[ids < FIRST_INPUT_ID].tobytes()


def _are_ids(packed: bytes, limit: int) -> bool:
    if len(packed) % TOKEN_BYTES:
        return False
    return not packed or bool(np.frombuffer(packed, np.uint32).max() < limit)
