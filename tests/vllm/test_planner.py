"""The planner and its block tree, against a model of what the worker does with their steps."""

from hypothesis import given, settings
from hypothesis import strategies as st

from genlm.backend.llm._remote.wire import Header, Ticket
from genlm.backend.llm._seam.jobs import pack, unpack
from genlm.backend.llm.vllm._core.block_tree import BlockTree
from genlm.backend.llm.vllm._core.planner import Planner


class Machine:
    """A KV slot holds the adapter and the whole prefix that it was computed from."""

    def __init__(self, blocks=50, block_size=4, max_seqs=8, max_tokens=100, max_adapters=1):
        self.size = block_size
        self.limits = max_seqs, max_tokens, max_adapters
        self.planner = Planner(BlockTree(range(1, blocks + 1), block_size), *self.limits)
        self.memory = {block: [None] * block_size for block in range(1, blocks + 1)}

    def run(self, *jobs):
        """Jobs are (adapter, ids, first). Returns each step's (tokens computed, copies)."""
        tickets = [Ticket(pack(ids), adapter, first, [], Header(0)) for adapter, ids, first in jobs]
        unread = {id(t): set(range(t.first, t.length)) for t in tickets}
        self.planner.add(tickets)
        steps = []
        while self.planner:
            pieces, copies = self.planner.plan()
            assert pieces
            assert len(steps) < 2 * sum(ticket.length for ticket in tickets), "no progress"
            self.execute(pieces, copies)
            for ticket, placed in pieces:
                unread[id(ticket)] -= set(range(placed.start, placed.stop))
            steps.append((sum(p.stop - p.start for _, p in pieces), len(copies)))
            assert self.planner.tree.lost_blocks() == 0
        assert not any(unread.values())
        return steps

    def extend(self, *contexts):
        return self.run(*[(0, ids, len(ids) - 1) for ids in contexts])

    def execute(self, pieces, copies):
        max_seqs, max_tokens, max_adapters = self.limits
        assert len(pieces) <= max_seqs
        assert sum(p.stop - p.start for _, p in pieces) <= max_tokens
        assert len({t.adapter_id for t, _ in pieces} - {0}) <= max_adapters
        targets = [target for _, target in copies]
        assert len(set(targets)) == len(targets)
        assert not set(targets) & {source for source, _ in copies}
        for source, target in copies:
            self.memory[target] = self.memory[source].copy()
        for ticket, placed in pieces:
            assert len(placed.block_ids) == -(-placed.stop // self.size)
            for position, block, value in self.slots(ticket, placed):
                if position >= placed.start:
                    block[position % self.size] = value
        for ticket, placed in pieces:
            for position, block, value in self.slots(ticket, placed):
                assert block[position % self.size] == value

    def slots(self, ticket, placed):
        ids = unpack(ticket.tokens).tolist()
        for position in range(placed.stop):
            block = self.memory[placed.block_ids[position // self.size]]
            yield position, block, (ticket.adapter_id, ids[: position + 1])


# The ids share bytes, so that a match in the middle of a token would show.
TOKENS = st.lists(st.sampled_from([1, 257, 65537]), max_size=14)
MOVES = st.tuples(
    st.integers(0, 50), st.integers(0, 12), TOKENS, st.integers(0, 2), st.integers(0, 9)
)


@settings(max_examples=300)
@given(
    waves=st.lists(st.lists(MOVES, min_size=1, max_size=7), min_size=2, max_size=8),
    blocks=st.integers(1, 14),
    block_size=st.sampled_from([1, 4, 12]),
    max_seqs=st.integers(1, 6),
    max_tokens=st.sampled_from([1, 3, 7, 100]),
)
def test_every_token_attends_to_its_own_prefix(waves, blocks, block_size, max_seqs, max_tokens):
    machine = Machine(blocks, block_size, max_seqs, max_tokens)
    known = [[1]]
    for wave in waves:
        jobs = []
        for parent, cut, tail, adapter, inner in wave:
            base = known[-1 - parent % len(known)]
            ids = (base[: max(1, len(base) - max(0, cut - 6))] + tail)[: blocks * block_size]
            known.append(ids)
            jobs.append((adapter, ids, max(0, len(ids) - 1 - max(0, inner - 5) ** 2)))
        machine.run(*jobs)


@given(st.lists(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 2)), min_size=1, max_size=8)))
def test_with_room_an_extension_computes_one_token(generations):
    machine, known = Machine(blocks=2000), [[5, 5]]
    machine.extend(*known)
    for generation in generations:
        children = [[*known[-1 - parent % len(known)], token] for parent, token in generation]
        assert [computed for computed, _ in machine.extend(*children)] == [len(children)]
        known += children


def test_a_fork_advances_when_there_is_no_room_to_copy():
    machine = Machine(blocks=1, max_tokens=1)
    machine.extend([1, 2, 3])
    assert machine.extend([1, 2, 4]) == [(1, 0)] * 3


def test_only_forks_are_copied():
    machine = Machine()
    machine.extend([1, 2])
    assert machine.extend([1, 2, 3]) == [(1, 0)]
    assert machine.extend([1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 6]) == [(3, 2)]
    assert machine.extend([1, 2, 3, 4, 7], [1, 2, 3, 4, 8]) == [(2, 0)]  # at a block's edge
    assert machine.extend([1, 2]) == [(1, 0)]


def test_a_fork_waits_for_its_source_only_when_that_saves_work():
    long, short = list(range(12)), [20, 21]
    assert Machine(block_size=16).extend([*long, 1], [*long, 2]) == [(13, 0), (1, 1)]
    assert Machine(block_size=16).extend([*short, 1], [*short, 2]) == [(6, 0)]


def test_the_least_recently_used_goes_first():
    machine = Machine(blocks=3)
    machine.extend([1, 1]), machine.extend([2, 2]), machine.extend([3, 3])
    machine.extend([1, 1, 1]), machine.extend([4, 4])
    assert machine.extend([1, 1, 1, 1], [3, 3, 3]) == [(2, 0)]
    assert machine.extend([2, 2, 2]) == [(3, 0)]
    machine.planner.tree.clear()
    assert machine.extend([2, 2, 2]) == [(3, 0)]


def test_the_audit_notices_a_lost_block():
    machine = Machine()
    machine.extend([1, 2, 3, 4, 5])
    machine.planner.tree._idle.popitem()
    assert machine.planner.tree.lost_blocks() == 1
