"""Turns callers' contexts into queries, or says what is wrong with them."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from .._seam.engine import ModelInfo
from .._seam.jobs import Query
from .._seam.ops import Op
from .._seam.tokens import TOKEN_BYTES
from .adapters import AdapterRegistry
from .contexts import ContextPacker
from .validation import TokenIds, check_batch, count_ids, pack_counted

T = TypeVar("T")

Pairs = Iterable[tuple[TokenIds, TokenIds]]

MAX_BATCH_TOKENS = 1 << 28  # far above real use, so that an endless generator is refused


class QueryBuilder:
    """Makes queries that are within one model's limits. Used from every caller's thread."""

    def __init__(self, width: int, info: ModelInfo, adapters: AdapterRegistry) -> None:
        self._adapters = adapters
        self._readable = min(width, info.num_embeddings)  # the ids that may stand in a context
        self._packer = ContextPacker(self._readable)
        self._max_length = info.max_context_length
        self._allow_empty = info.allows_empty_context

    def query(self, token_ids: TokenIds, lora_name: str | None, op: Op[T]) -> Query[T]:
        tokens = self._packer.pack(token_ids, self._length(token_ids))
        return Query(tokens, self._adapters.find(lora_name), op)

    def batch(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None, op: Op[T]
    ) -> list[Query[T]]:
        adapter = self._adapters.find(lora_name)
        contexts = check_batch(token_ids_list, "the batch")
        pack = self._packer.pack_in_batch
        queries = _collect(Query(pack(ids, self._length(ids)), adapter, op) for ids in contexts)
        self._packer.check_tips([query.tokens for query in queries])
        return queries

    def pairs(
        self, pairs: Pairs, lora_name: str | None, make_op: Callable[[bytes], Op[T]]
    ) -> list[Query[T]]:
        """For each (context, continuation), the op that is made from the continuation's tokens."""

        def build(context: TokenIds, continuation: TokenIds) -> Query[T]:
            head = self._packer.pack(context, self._length(context))
            length = head.length + count_ids(continuation, "the continuation") - 1
            if length > self._max_length:
                raise self._too_long(length, "the context of the continuation's last token")
            targets = pack_counted(continuation, "the continuation", self._readable)
            return Query(head.extended(targets[:-TOKEN_BYTES]), adapter, make_op(targets))

        adapter = self._adapters.find(lora_name)
        return _collect(build(*_pair(pair)) for pair in check_batch(pairs, "pairs"))

    def forget_stems(self) -> None:
        self._packer = ContextPacker(self._readable)

    def _length(self, ids: TokenIds) -> int:
        length = count_ids(ids, "the context")
        if length > self._max_length:
            raise self._too_long(length, "the context")
        if not length and not self._allow_empty:
            raise ValueError(
                "the context is empty; give at least one token, such as the BOS token "
                "(lm.tokenizer.bos_token_id), which is never added for you"
            )
        return length

    def _too_long(self, length: int, name: str) -> ValueError:
        return ValueError(
            f"{name} has {length} tokens, more than max_context_length ({self._max_length}), "
            "which comes from the model's max_position_embeddings or vLLM's max_model_len"
        )


def _collect(queries: Iterable[Query[T]]) -> list[Query[T]]:
    batch, size = [], 0
    for query in queries:
        batch.append(query)
        size += query.tokens.length
        if size > MAX_BATCH_TOKENS:
            raise ValueError(f"the batch has more than {MAX_BATCH_TOKENS:,} tokens; split it")
    return batch


def _pair(item: object) -> tuple[TokenIds, TokenIds]:
    if not isinstance(item, Sequence) or len(item) != 2:
        raise TypeError("each item of pairs must be a (context, continuation) pair")
    return item[0], item[1]
