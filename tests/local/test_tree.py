"""The prefix tree and the packing of passes, over a pool that records what each slot holds."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend.llm._local.inputs import HeldInputs
from genlm.backend.llm._local.kv.packed import PackedStrategy
from genlm.backend.llm._local.kv.tree import KVTree
from genlm.backend.llm._local.network import visibility
from genlm.backend.llm._reduce.ops import ROW, Score, Warm
from genlm.backend.llm._schedule.backlog import Backlog
from genlm.backend.llm._schedule.engine import ModelInfo
from genlm.backend.llm._schedule.jobs import merge_jobs
from genlm.backend.llm._tokens import pack, unpack

from ..support.batches import job_of
from ..support.prefixes import python_calls


class Recorder:
    """A token's logits spell out its adapter and everything that it attends to."""

    info = ModelInfo("recorder", 100, num_embeddings=1 << 21)  # so that a chunk is four rows
    inputs = HeldInputs()
    lazy_bytes = 0
    stable_length = 100

    def __init__(self):
        self.pool = {}
        self.largest_pass = 0

    def run_packed(self, packed, rows):
        self.size = packed.pool_size
        assert packed.slots.max() < self.size
        self.largest_pass = max(self.largest_pass, len(packed.tokens))
        slots, depths, mask = visibility(packed.branches)
        seen = []
        for i, slot in enumerate(packed.slots):
            before = slots[mask[i]][np.argsort(depths[mask[i]])]
            assert before[-1] == slot and len(before) == packed.positions[i] + 1
            prefix = self.pool[before[-2]] if len(before) > 1 else (packed.adapter_ids[i],)
            assert all(self.pool[s] == prefix[: n + 2] for n, s in enumerate(before[:-1]))
            self.pool[slot] = (*prefix, packed.tokens[i])
            seen.append(padded(self.pool[slot]))
        return (torch.tensor(seen)[chunk] for chunk in rows)

    def pool_bytes(self):
        return self.size

    def release_pool(self):
        self.pool.clear()


def padded(values):
    return [*map(float, values), *[-1.0] * (13 - len(values))]


def query(context, adapter_id=0, op=ROW):
    if op == "score":
        op = Score(pack(context[len(context) // 2 :]))
    return context, op, adapter_id


def answer(path, queries, step_size=1000):
    jobs = merge_jobs(
        [job_of(ids, op, i, adapter, i % 2) for i, (ids, op, adapter) in enumerate(queries)]
    )
    backlog, unread = Backlog(), sum(job.length - job.first for job in jobs)
    backlog.add(jobs)
    while backlog:
        pieces, order = [], backlog.in_fair_order(lambda job: job.length - path.cached(job))
        for logits, chunk in path.forward(order, pieces, step_size):
            assert logits.tolist() == [
                padded([job.adapter_id, *unpack(job.tokens.packed())[: position + 1]])
                for job, start, end, _ in chunk
                for position in range(start, end)
            ]
            unread -= len(logits)
        backlog.advance(pieces)
    assert unread == 0
    path.audit()
    return backlog.work


contexts = st.lists(st.integers(0, 2), min_size=1, max_size=12)
queries = st.builds(query, contexts, st.integers(0, 1), st.sampled_from([ROW, Warm(), "score"]))
events = st.lists(st.lists(queries, min_size=1, max_size=8) | st.integers(0, 1), max_size=12)


@given(events, st.integers(12, 60), st.integers(1, 40))
def test_every_token_sees_exactly_its_ancestors(events, capacity, step_size):
    network = Recorder()
    path = PackedStrategy(network, capacity)
    for event in events:
        if isinstance(event, int):
            path.drop(event)
        else:
            answer(path, event, step_size)
            if len(event) == 3:
                ids, op, adapter_id = event[0]
                path.discard(job_of(ids, op, 0, adapter_id))
    path.audit()
    assert network.largest_pass <= step_size and path.peak_bytes <= capacity


@given(st.lists(contexts, min_size=1, max_size=12))
def test_a_batch_computes_each_distinct_prefix_once(batch):
    work = answer(PackedStrategy(Recorder(), 1000), [query(context) for context in batch])
    prefixes = {tuple(context[: n + 1]) for context in batch for n in range(len(context))}
    assert (work.forward_steps, work.tokens_computed) == (1, len(prefixes))


def test_the_least_recently_used_context_goes_first():
    path = PackedStrategy(Recorder(), 30)
    costs = [answer(path, [query([n] * 10)]).tokens_computed for n in (0, 1, 2, 0, 3, 0, 2, 1)]
    assert costs == [10, 10, 10, 1, 10, 1, 1, 10]


def test_favoured_contexts_outlast_others_but_take_only_half():
    path = PackedStrategy(Recorder(), 30)
    for n in (0, 1):
        answer(path, [query([n] * 10, op=Warm())])
    for n in range(2, 8):
        answer(path, [query([n] * 10)])
    assert [answer(path, [query([n] * 10)]).tokens_computed for n in (1, 0)] == [1, 10]


def test_only_the_first_context_of_a_step_pays_for_the_forks_behind_it():
    def calls_for_others(forks):
        tree = KVTree(10_000)
        for ids in [[*[1] * n, 2] for n in range(forks)] + [[*[1] * forks, n] for n in range(9)]:
            tree.begin_step()
            node, slots = tree.match(0, pack(ids))
            tree.append(node, pack(ids[len(slots) :]))
        tree.begin_step()
        first, *others = (pack([*[1] * forks, n]) for n in range(9))
        tree.match(0, first)
        return python_calls(lambda: [(tree.cached(0, c), tree.match(0, c)) for c in others])

    assert calls_for_others(200) == calls_for_others(600)
