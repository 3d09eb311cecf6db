"""Chooses what each step computes, when KV is reused by token.

To the worker every piece of a job is a new request that ends with its step. So nothing is ever
preempted, and no request occupies a seat or a block while its caller thinks.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from ..._remote.wire import Ticket
from .block_tree import BlockTree, Placement


@dataclass(slots=True)
class _Task:
    ticket: Ticket
    first: int  # the first position that still has to be computed for its logits
    may_wait: bool = True


class Planner:
    def __init__(self, tree: BlockTree, max_seqs: int, max_tokens: int, max_adapters: int) -> None:
        self.tree = tree
        self._max_seqs = max_seqs
        self._max_tokens = max_tokens
        self._max_adapters = max_adapters
        self._tasks: deque[_Task] = deque()

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, tickets: Iterable[Ticket]) -> None:
        self._tasks.extend(_Task(ticket, ticket.first) for ticket in tickets)

    def plan(self) -> tuple[list[tuple[Ticket, Placement]], list[tuple[int, int]]]:
        """The next step's pieces, oldest job first, and the block copies that precede them."""
        pieces: list[tuple[Ticket, Placement]] = []
        unfinished: list[_Task] = []
        adapters: set[int] = set()
        budget = self._max_tokens
        while self._tasks and budget and len(pieces) < self._max_seqs:
            task = self._tasks.popleft()
            ticket, adapter_id = task.ticket, task.ticket.adapter_id
            if adapter_id and adapter_id not in adapters and len(adapters) == self._max_adapters:
                unfinished.append(task)
                continue
            placed = self.tree.place(adapter_id, ticket.tokens, task.first, budget, task.may_wait)
            if placed is None:
                task.may_wait = False
                unfinished.append(task)
                if self.tree.exhausted:
                    break
                continue
            pieces.append((ticket, placed))
            budget -= placed.stop - placed.start
            if adapter_id:
                adapters.add(adapter_id)
            if placed.stop < ticket.length:
                task.first = max(task.first, placed.stop)
                unfinished.append(task)
        self._tasks.extendleft(reversed(unfinished))
        return pieces, self.tree.end_step()
