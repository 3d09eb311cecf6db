"""Turns callers' contexts into batches, or says what is wrong with them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from .._batch import Batch
from .._reduce.ops import Op
from .._schedule.engine import ModelInfo
from .._tokens import TOKEN_BYTES, Tokens
from .adapters import AdapterRegistry
from .contexts import ContextPacker
from .inputs import InputStore
from .validation import MAX_BATCH_SIZE, TokenIds, check_batch, check_int, count_ids

T = TypeVar("T")

Pairs = Iterable[tuple[TokenIds, TokenIds]]

MAX_BATCH_TOKENS = 1 << 28  # far above real use, so that an endless generator is refused


class BatchBuilder:
    """Makes batches that are within one model's limits. Used from every caller's thread."""

    def __init__(
        self, width: int, info: ModelInfo, adapters: AdapterRegistry, inputs: InputStore
    ) -> None:
        self._adapters, self._inputs = adapters, inputs
        self._on_input = inputs.note_use if info.embedding_size else None
        self._readable = min(width, info.num_embeddings)  # the ids that may stand in a context
        self._placeholders = info.placeholder_ids
        self.forget_prefixes()
        self._max_length = info.max_context_length
        self._allow_empty = info.allows_empty_context

    def one(self, token_ids: TokenIds, lora_name: str | None, op: Op[T]) -> Batch[Op[T]]:
        tokens = self._packer.pack(token_ids, self._length(token_ids))
        batch = Batch([tokens], [op], [None], [0], self._adapters.find(lora_name))
        if self._inputs.is_used:
            self._attach_inputs(batch)
        return batch

    def many(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None, op: Op[T]
    ) -> Batch[Op[T]]:
        adapter = self._adapters.find(lora_name)
        contexts, size = [], 0
        for ids in check_batch(token_ids_list, "the batch"):
            length = self._length(ids)
            _check_size(size := size + length)
            contexts.append(self._packer.pack(ids, length))
        batch = Batch.of(contexts, [op] * len(contexts), adapter)
        if self._inputs.is_used:
            self._attach_inputs(batch)
        return batch

    def pairs(
        self,
        pairs: Pairs,
        lora_name: str | None,
        make_op: Callable[[bytes], Op[T]],
        stride: int | None,
    ) -> tuple[Batch[Op[T]], list[list[range | None]]]:
        """Make the batch that scores each (context, continuation) pair.

        A pair is one query. If it is too long for the model, it is cut into *windows* that start
        `stride` tokens apart, with a query for each. `make_op` gets the tokens that a query scores.
        Also returns each pair's windows, as ranges of its tokens, or `[None]` if it is not cut.
        """
        adapter, limit = self._adapters.find(lora_name), self._max_length
        if stride is not None:
            stride = check_int(stride, "stride", 1, limit)
        contexts: list[Tokens] = []
        ops: list[Op[T]] = []
        windows: list[list[range | None]] = []
        size = count = 0
        for context, continuation in map(_pair, check_batch(pairs, "pairs")):
            head = self._packer.pack(context, self._length(context, may_be_long=bool(stride)))
            length = head.length + count_ids(continuation, "the continuation") - 1
            if length > limit and not stride:
                name = "the context of the continuation's last token"
                raise self._too_long(length, name, "; for a longer text, give a stride")
            targets = self._packer.pack_text(continuation, "the continuation")
            tokens = head.extended(targets[:-TOKEN_BYTES])
            _check_size(size := size + tokens.length)
            if length <= limit or not stride or not targets:
                contexts.append(tokens)
                ops.append(make_op(targets))
                windows.append([None])
                continue
            # The first window that predicts any of the continuation, and those after it.
            skipped = max(0, -((limit - head.length) // stride))
            starts = range(skipped * stride, length - limit + stride, stride)
            if (count := count + len(starts)) > MAX_BATCH_SIZE:
                raise ValueError(f"that is more than {MAX_BATCH_SIZE:,} windows; raise the stride")
            own = [range(start, min(start + limit, length)) for start in starts]
            edges = [0, *((window.stop - head.length + 1) * TOKEN_BYTES for window in own)]
            contexts += [tokens] * len(own)
            ops += [make_op(targets[low:high]) for low, high in itertools.pairwise(edges)]
            windows.append([*own])
        batch = Batch.of(contexts, ops, adapter)
        if self._inputs.is_used:
            self._attach_inputs(batch, list(itertools.chain(*windows)))
        return batch, windows

    def forget_prefixes(self) -> None:
        self._packer = ContextPacker(self._readable, self._placeholders, self._on_input)

    def _attach_inputs(self, batch: Batch[Op[T]], windows: Sequence[range | None] = ()) -> None:
        self._packer.check_suffixes(batch.contexts)
        self._inputs.attach(batch, windows)

    def _length(self, ids: TokenIds, may_be_long: bool = False) -> int:
        """Count a context's tokens, and refuse a context that is empty or too long."""
        length = len(ids) if type(ids) is list else count_ids(ids, "the context")
        if length > self._max_length and not may_be_long:
            raise self._too_long(length, "the context")
        if not length and not self._allow_empty:
            raise ValueError(
                "the context is empty; give at least one token, such as the BOS token "
                "(lm.tokenizer.bos_token_id), which is never added for you"
            )
        return length

    def _too_long(self, length: int, name: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"{name} has {length} tokens, more than max_context_length ({self._max_length}), "
            "which comes from that option, the model's max_position_embeddings or vLLM's "
            f"max_model_len{remedy}"
        )


def _check_size(tokens: int) -> None:
    if tokens > MAX_BATCH_TOKENS:
        raise ValueError(f"the batch has more than {MAX_BATCH_TOKENS:,} tokens; split it")


def _pair(item: object) -> tuple[TokenIds, TokenIds]:
    if not isinstance(item, Sequence) or len(item) != 2:
        raise TypeError("each item of pairs must be a (context, continuation) pair")
    return item[0], item[1]
