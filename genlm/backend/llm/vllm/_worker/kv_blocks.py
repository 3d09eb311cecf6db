"""Zeroes and copies a worker's KV blocks before a step.

vLLM's own copy is used only where it is a single kernel. Its other form takes a temporary of any
size, and before 0.34 leaves out the end of a hybrid's attention blocks.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..._reduce.transfer import upload
from .._internals.worker import ModelRunner, SchedulerOutput, has_block_copies, take_block_copies

_TEMPORARY_BYTES = 1 << 27
_LARGE_PAGE = 1 << 16  # bytes; a CPU copies such pages faster one by one than through a temporary
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class KvBlocks:
    """All of a worker's KV memory."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    @torch.inference_mode()
    def prepare(self, step: SchedulerOutput, blocks_to_zero: list[int]) -> None:
        """Zero these blocks, and then make the step's copies unless they are left to vLLM."""
        copies = take_block_copies(step) if has_block_copies(step) and self._copies_here else []
        for table in self._tables if blocks_to_zero or copies else ():
            if blocks_to_zero:
                table.zero(blocks_to_zero)
            if copies:
                table.copy(copies)

    # These wait for their first use, so that reuse by block can run on a layout that we can't read.

    @functools.cached_property
    def _tables(self) -> list["PageTable"]:
        return page_tables(*self._runner.kv_caches())

    @functools.cached_property
    def _copies_here(self) -> bool:
        return not self._runner.should_copy_blocks_itself()


class PageTable:
    """Pages of one size as the rows of one matrix, so that one kernel reaches all their layers.

    A page is one run of a block's bytes, usually one layer's. Block 0 has a page at each of the
    `starts`, and each further block's is `stride` bytes later.
    """

    def __init__(self, memory: torch.Tensor, starts: Sequence[int], stride: int, size: int) -> None:
        first = min(starts)
        spacing = math.gcd(stride, *(start - first for start in starts))
        word = math.gcd(8, first, spacing, size)
        words = memory[first : len(memory) // word * word].view(_WORDS[word])
        self._rows = words.unfold(0, size // word, spacing // word)
        self._first_rows = (np.array(starts) - first) // spacing
        self._rows_per_block = stride // spacing
        self._size = size

    def zero(self, blocks: Sequence[int]) -> None:
        self._rows.index_fill_(0, upload(self._rows_of(np.array(blocks)), self._rows.device), 0)

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """Make (source, target) copies. No block may be both."""
        rows, pairs = self._rows, self._rows_of(np.array(copies).T)
        if rows.device.type == "cpu" and self._size >= _LARGE_PAGE:
            for source, target in pairs.T.tolist():
                rows[target].copy_(rows[source])
            return
        at_once = max(1, _TEMPORARY_BYTES // self._size)
        for sources, targets in upload(pairs, rows.device).split(at_once, dim=1):
            rows[targets] = rows[sources]

    def _rows_of(self, blocks: NDArray[np.int64]) -> NDArray[np.int64]:
        """The rows of the blocks' pages, along the last axis."""
        rows = blocks[..., None] * self._rows_per_block + self._first_rows
        return np.ascontiguousarray(rows.reshape(*blocks.shape[:-1], -1))


def page_tables(caches: Iterable[torch.Tensor], blocks: int) -> list[PageTable]:
    """Tables that cover all KV memory, given each layer's view of its `blocks` blocks."""
    memories: dict[int, torch.Tensor] = {}  # by address, as are the first items of the keys below
    sizes: dict[tuple[int, int, int], int] = defaultdict(int)
    for cache in caches:
        storage = cache.untyped_storage()
        memories[storage.data_ptr()] = cache.new_empty(0, dtype=torch.uint8).set_(storage)
        for start, stride, size in _pages(cache, blocks):
            # Groups of layers overlay each other, and a recurrent layer's page is the shorter.
            place = storage.data_ptr(), stride, start
            sizes[place] = max(sizes[place], size)
    starts = defaultdict(list)
    for (address, stride, start), size in sizes.items():
        starts[address, stride, size].append(start)
    return [
        PageTable(memories[address], some, stride, size)
        for (address, stride, size), some in starts.items()
    ]


def _pages(cache: torch.Tensor, blocks: int) -> Iterator[tuple[int, int, int]]:
    """In bytes: where each page of a layer's block 0 starts, the stride of blocks, and its size."""
    if not cache.numel():
        return
    item, parts = cache.element_size(), len(cache) // blocks  # a kernel may split each block
    stride = parts * cache.stride(0)
    axes = list(zip((parts, *cache.shape[1:]), cache.stride(), strict=True))
    size = 1 + sum((count - 1) * step for count, step in axes if step < stride)
    # In some layouts each head has all of its blocks together, and so a page of its own.
    outer = [range(0, count * step, step) for count, step in axes if step >= stride]
    for offsets in itertools.product(*outer):
        yield (int(cache.storage_offset()) + sum(offsets)) * item, stride * item, size * item
