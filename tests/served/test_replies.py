"""The calls that one step of a server answers come back together."""

import asyncio
import contextlib
import time
from unittest import mock

import pytest

from genlm.backend import RemoteLM
from genlm.backend.llm import EngineDeadError
from genlm.backend.llm._served import session
from genlm.backend.llm._served.session import ServerSocket, Session

from ..support import assert_close, counted, tokens
from ..support.engines import wait_until
from ..support.internals import audit, queue_of
from ..support.probes import wrapped
from ..support.serving import serving

pytestmark = pytest.mark.parametrize("backend", ["hf"])


@pytest.fixture
def server(lm):
    with serving(lm) as server:
        yield server
    audit(lm)


@pytest.fixture
def client(server):
    with RemoteLM(server.address) as client:
        yield client


@pytest.fixture
def one_row_each(monkeypatch):
    """A reply is full after one row, as it is after a few with a real vocabulary."""
    monkeypatch.setattr(session, "_REPLY_BYTES", 1)


def slowly(result):
    time.sleep(0.02)
    return result


async def test_small_answers_share_a_reply_on_a_busy_machine(server, client, rng):
    sizes = []
    with (
        wrapped(server._loop, "call_soon_threadsafe", slowly),  # the engine's thread loses its core
        wrapped(Session, "_take_reply", lambda r: sizes.append(len(r.answers.ids)) or r),
    ):
        await asyncio.gather(*[client.sample_next(tokens(rng, 5)) for _ in range(8)])
    assert sizes == [8]


async def test_calls_whose_rows_take_many_replies_stay_in_step(client, one_row_each, oracle, rng):
    async def particle():
        contexts = [tokens(rng, 5) for _ in range(3)]
        return [await client.next_token_logprobs(each) for each in contexts], contexts

    with counted(client) as used, wrapped(Session, "_take_reply", slowly):
        results = await asyncio.gather(*[particle() for _ in range(6)])
    assert used.forward_steps == 3
    for rows, contexts in results:
        for row, context in zip(rows, contexts, strict=True):
            assert_close(row, oracle.row(context))
    audit(client)


@contextlib.asynccontextmanager
async def half_answered(server, client, contexts):
    """Gives a task for each context's row. The server sends two rows, and the rest on leaving."""
    send, sent, may_go_on = ServerSocket.send, [], asyncio.Event()

    async def stall(socket, message):
        if len(sent) == 2:
            await may_go_on.wait()
        sent.append(await send(socket, message))

    with mock.patch.object(ServerSocket, "send", stall):
        tasks = [asyncio.ensure_future(client.next_token_logprobs(each)) for each in contexts]
        await until(lambda: queue_of(client).rows_served == 2)
        assert not any(task.done() for task in tasks)
        yield tasks
        server._loop.call_soon_threadsafe(may_go_on.set)


async def until(condition):
    await asyncio.to_thread(wait_until, condition, 10)


async def test_a_call_does_not_wait_for_a_later_steps_rows(server, client, one_row_each, rng):
    (served,), marks = server.sessions, []
    with wrapped(Session, "_take_reply", lambda reply: marks.append(reply.is_partial) or reply):
        async with half_answered(server, client, [tokens(rng, 5) for _ in range(4)]) as tasks:
            later = asyncio.ensure_future(client.batch_next_token_logprobs([[1, 2], [3, 4]]))
            await until(lambda: len(served._ended) == 1 + 2)
        await asyncio.gather(*tasks, later)
    assert marks == [True, True, True, False, True, False]


@pytest.mark.parametrize("kept", [0, 3])
async def test_cancelling_between_replies(server, client, one_row_each, oracle, rng, kept):
    contexts = [tokens(rng, 5) for _ in range(4)]
    async with half_answered(server, client, contexts) as tasks:
        for task in {*tasks} - {tasks[kept]}:
            task.cancel()
    assert_close(await tasks[kept], oracle.row(contexts[kept]))
    audit(client)


async def test_losing_the_server_between_replies_ends_every_call(server, client, one_row_each, rng):
    (served,) = server.sessions
    async with half_answered(server, client, [tokens(rng, 5) for _ in range(4)]) as tasks:
        server._loop.call_soon_threadsafe(served._socket.transport.abort)
        errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert list(map(type, errors)) == [EngineDeadError] * 4
