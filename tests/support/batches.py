"""Builds the engines' own records, for the tests that cannot go through a model's calls."""

from genlm.backend.llm._batch import Adapter, Batch
from genlm.backend.llm._schedule.jobs import jobs_of
from genlm.backend.llm._served.protocol import Submit
from genlm.backend.llm._tokens import Tokens, pack
from genlm.backend.llm._wire import Packet, WireBatch, encode


def batch_of(contexts, op, adapter_id=0, first_id=0, caller=0):
    """The same op after each context. The ids count up."""
    batch = Batch.of(
        list(map(Tokens.from_ids, contexts)), [op] * len(contexts), Adapter(adapter_id)
    )
    batch.ids, batch.caller = list(range(first_id, first_id + len(contexts))), caller
    return batch


def job_of(ids, op, query_id=0, adapter_id=0, caller=0):
    (job,) = jobs_of([batch_of([ids], op, adapter_id, query_id, caller)])
    return job


def wire_query(query_id, ids, op, prefix_id=0, caller=0):
    """A batch of one query, as a client sends it."""
    return WireBatch([query_id], [prefix_id], [pack(ids)], [(op, {})], [0], [0], [0], caller=caller)


def submit(batches, blobs=(), **fields):
    """A client's message, encoded."""
    return encode(Submit(Packet(list(batches), list(blobs)), **fields))
