"""Checks what a client sends. An error inside vLLM would end the engine for everyone."""

import math

import numpy as np
from msgspec.structs import replace

from .._calls.draws import MAX_BIAS, MAX_STOP_BYTES, MAX_STOP_STRINGS
from .._reduce.ops import (
    ROW,
    Analyze,
    CallersOp,
    Chosen,
    Drawing,
    Generate,
    Hidden,
    Row,
    Score,
    ScoreWithMass,
    Top,
)
from .._schedule.engine import ModelInfo
from .._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens, unpack
from .._wire.blobs import BlobChanges, BlobStore
from .._wire.prefixes import NO_PREFIX, PrefixChanges
from .protocol import WireQuery

_UNIT_BYTES = PREFIX_UNIT * TOKEN_BYTES
_MAX_KEPT_BYTES = 1 << 30  # of one client's prefixes and blobs; ours keep far fewer
_ENTRY_BYTES = 256  # what each of those counts for, besides its content


class ProtocolError(Exception):
    """A client has broken the protocol, so its connection is closed."""


class Intake:
    """Keeps one client's prefixes and blobs, and turns its queries into ones that are safe to run."""

    def __init__(self, width: int, info: ModelInfo) -> None:
        self._width, self._info = width, info
        self._readable = min(width, info.num_embeddings)
        self._prefixes = {NO_PREFIX: b""}
        self._blobs = BlobStore()
        self._kept_bytes = 0
        self._sound_bias: bytes | None = None  # the last one, which the next query likely has too

    def keep(self, prefixes: PrefixChanges, blobs: BlobChanges) -> None:
        """Take in what comes with some queries. Call `forget` after those."""
        for blob_id, blob in blobs.items():
            self._replace(self._blobs, blob_id, blob)
        for prefix_id, base_id, added in prefixes.new:
            if (
                prefix_id in self._prefixes
                or base_id not in self._prefixes
                or len(added) % _UNIT_BYTES
            ):
                raise ProtocolError("a prefix is malformed")
            if not _are_ids(added, self._readable):
                raise ProtocolError("a prefix has a token id that is out of range")
            self._replace(self._prefixes, prefix_id, self._prefixes[base_id] + added)

    def forget(self, prefixes: PrefixChanges) -> None:
        for prefix_id in prefixes.forgotten:
            if prefix_id != NO_PREFIX:
                self._replace(self._prefixes, prefix_id, None)

    def has_sound_suffixes(self, queries: list[WireQuery]) -> bool:
        """Whether all ids are in range. One call for a wave costs little more than for a query."""
        return _are_ids(b"".join([query.suffix for query in queries]), self._readable) and not any(
            len(query.suffix) % TOKEN_BYTES for query in queries
        )

    def check(self, query: WireQuery, has_sound_suffix: bool) -> tuple[Tokens, CallersOp]:
        """A query's context and its whole op, or else `ValueError`. Grammars are not checked."""
        prefix, suffix, op = self._prefixes.get(query.prefix_id), query.suffix, query.op
        if prefix is None or len(suffix) > _UNIT_BYTES or (prefix and not suffix):
            raise ValueError("the context is malformed")
        if not has_sound_suffix:
            self._check_ids(suffix, "the context", self._readable)
        length = (len(prefix) + len(suffix)) // TOKEN_BYTES
        if type(op) is Row:
            op = ROW  # the queue knows it by identity
        elif isinstance(op, Drawing):
            op = self._check_drawing(query, op, length)
        else:
            self._check_reduction(op)
            if type(op) is ScoreWithMass:
                op = replace(op, mask=self._find_mask(query))
        # A generation that has ended is only matched against its grammar. The model never reads it.
        has_ended = isinstance(op, Generate) and not op.max_tokens
        if length > self._info.max_context_length and not has_ended:
            raise ValueError(f"the context has more than {self._info.max_context_length} tokens")
        if max(op.span, 1) > length + self._info.allows_empty_context:
            raise ValueError("the context is empty")
        return Tokens(prefix, suffix, length), op

    def _replace(self, kept: dict[int, bytes], key: int, value: bytes | None) -> None:
        if (old := kept.pop(key, None)) is not None:
            self._kept_bytes -= len(old) + _ENTRY_BYTES
        if value is not None:
            kept[key] = value
            self._kept_bytes += len(value) + _ENTRY_BYTES
            if self._kept_bytes > _MAX_KEPT_BYTES:
                raise ProtocolError(f"it keeps over {_MAX_KEPT_BYTES >> 20} MiB on the server")

    def _check_reduction(self, op: CallersOp) -> None:
        if isinstance(op, Score | Analyze):
            self._check_ids(op.targets, "the continuation", self._readable)
        if isinstance(op, Analyze | Top) and not isinstance(op, Top) <= op.k <= self._width:
            raise ValueError(f"k is out of range: {op.k}")
        if isinstance(op, Chosen):
            self._check_ids(op.ids, "candidates", self._width)
        if isinstance(op, Hidden) and self._info.hidden_size is None:
            raise ValueError("this model has no hidden states to give")

    def _check_drawing(self, query: WireQuery, op: Drawing[object], length: int) -> CallersOp:
        mask, bias = self._find_mask(query), self._find_blob(query.bias_id)
        grammar = self._find_blob(query.grammar_id) or b""
        if bias is not None and bias is not self._sound_bias:
            self._check_bias(bias)
        if not (
            0 <= op.temperature < math.inf
            and 0 <= op.top_k < self._width
            and 0 < op.top_p <= 1
            and 0 <= op.min_p <= 1
            and (op.seed is None or (min(op.seed) >= 0 and max(op.seed[1:]) < 1 << 62))
        ):
            raise ValueError("temperature, top_k, top_p, min_p or the seed is out of range")
        if not isinstance(op, Generate):
            return replace(query.op, mask=mask, bias=bias)
        self._check_generation(op, length)
        return replace(op, mask=mask, bias=bias, grammar=grammar)

    def _find_blob(self, blob_id: int | None) -> bytes | None:
        try:
            return self._blobs.find(blob_id)
        except KeyError:
            raise ValueError("a mask, bias or grammar was never sent") from None

    def _find_mask(self, query: WireQuery) -> bytes | None:
        mask = self._find_blob(query.mask_id)
        if mask is not None and len(mask) != -(-self._width // 8):
            raise ValueError("the mask has the wrong size")
        return mask

    def _check_bias(self, bias: bytes) -> None:
        half = len(bias) // 2
        if len(bias) % (2 * TOKEN_BYTES) or not 0 < half <= self._width * TOKEN_BYTES:
            raise ValueError("logit_bias is malformed")
        self._check_ids(bias[:half], "logit_bias", self._width)
        if not (np.frombuffer(bias, np.float32, offset=half) <= np.float32(MAX_BIAS)).all():
            raise ValueError("logit_bias is out of range")
        self._sound_bias = bias

    def _check_generation(self, op: Generate, length: int) -> None:
        self._check_ids(op.stop_ids, "stop_ids", self._width)
        ids, strings = unpack(op.stop_ids), op.stop_strings
        if len(ids) > 1 and (ids[1:] <= ids[:-1]).any():
            raise ValueError("stop_ids are not sorted")
        size = max(sum(map(len, strings)), len(op.tail))
        if len(strings) > MAX_STOP_STRINGS or size > MAX_STOP_BYTES or not all(strings):
            raise ValueError("stop has too many strings or bytes, or an empty string")
        if not 0 <= op.max_tokens <= max(self._info.max_context_length - length + 1, 0):
            raise ValueError("max_tokens is out of range")
        if not 0 <= op.so_far <= length:
            raise ValueError("so_far is longer than the context")

    def _check_ids(self, packed: bytes, name: str, limit: int) -> None:
        if not _are_ids(packed, limit):
            raise ValueError(f"a token id in {name} is out of range: 0 to {limit - 1}")


def _are_ids(packed: bytes, limit: int) -> bool:
    if len(packed) % TOKEN_BYTES:
        return False
    return not packed or bool(np.frombuffer(packed, np.uint32).max() < limit)
