"""The calls that one step of a server answers come back together."""

import asyncio
import threading
import time

import pytest

from genlm.backend.llm import EngineDeadError
from genlm.backend.llm._served import session
from genlm.backend.llm._served.session import ServerSocket, Session

from ..support import assert_close, counted, tokens
from ..support.engines import wait_until
from ..support.internals import audit, queue_of, runner_of
from ..support.probes import wrapped

pytestmark = pytest.mark.parametrize("backend", ["hf"])


@pytest.fixture
def client(server, connect):
    client = connect()
    wait_until(lambda: server.sessions, 10)
    return client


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


@pytest.fixture
def let_through(server, client, one_row_each, monkeypatch):
    """`let_through(n)` lets the server send n more replies. It starts with none."""
    send, permits = ServerSocket.send, asyncio.Semaphore(0)

    async def send_when_let(socket, message):
        await permits.acquire()
        await send(socket, message)

    def let_through(count):
        for _ in range(count):
            server._loop.call_soon_threadsafe(permits.release)

    monkeypatch.setattr(ServerSocket, "send", send_when_let)
    yield let_through
    let_through(100)


async def until(condition):
    await asyncio.to_thread(wait_until, condition, 10)


async def partly_answered(client, let_through, contexts):
    """Return a task for each context's row, once two of the rows have reached the client."""
    tasks = [asyncio.ensure_future(client.next_token_logprobs(each)) for each in contexts]
    let_through(2)
    await until(lambda: queue_of(client).rows_served == 2)
    assert not any(task.done() for task in tasks)
    return tasks


async def test_a_call_does_not_wait_for_another_callers_rows(server, client, let_through, rng):
    (served,) = server.sessions
    tasks = await partly_answered(client, let_through, [tokens(rng, 5) for _ in range(3)])
    await until(lambda: not served._ended)  # the third row is being sent, so these pile up
    tasks.append(asyncio.ensure_future(client.sample_next(tokens(rng, 5))))
    await until(lambda: len(served._ended) == 1)
    batch = asyncio.ensure_future(client.batch_next_token_logprobs([tokens(rng, 5), [1, 2]]))
    await until(lambda: len(served._ended) == 1 + 2)
    let_through(2)
    await asyncio.wait_for(asyncio.gather(*tasks), 10)
    assert not batch.done()
    let_through(2)
    await batch


async def test_a_call_does_not_wait_for_its_callers_later_rows(
    lm, server, client, let_through, rng
):
    (served,), contexts = server.sessions, [tokens(rng, 5) for _ in range(3)]
    await lm.batch_next_token_logprobs(contexts[:2])  # so these two need no step
    may_step = threading.Event()
    with wrapped(runner_of(lm), "forward", lambda chunks: may_step.wait(10) and chunks):
        tasks = [asyncio.ensure_future(client.next_token_logprobs(each)) for each in contexts]
        await until(lambda: served._due == len(served._ended) == 1)  # the first is being sent
        may_step.set()
        await until(lambda: len(served._ended) == 2)
    let_through(2)
    await asyncio.wait_for(asyncio.gather(*tasks[:2]), 10)
    assert not tasks[2].done()
    let_through(1)
    await tasks[2]


@pytest.mark.parametrize("kept", [0, 3])
async def test_cancelling_between_replies(client, let_through, oracle, rng, kept):
    contexts = [tokens(rng, 5) for _ in range(4)]
    tasks = await partly_answered(client, let_through, contexts)
    for task in {*tasks} - {tasks[kept]}:
        task.cancel()
    let_through(100)
    assert_close(await asyncio.wait_for(tasks[kept], 10), oracle.row(contexts[kept]))
    audit(client)


async def test_losing_the_server_between_replies_ends_every_call(server, client, let_through, rng):
    (served,) = server.sessions
    tasks = await partly_answered(client, let_through, [tokens(rng, 5) for _ in range(4)])
    server._loop.call_soon_threadsafe(served._socket.transport.abort)
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert list(map(type, errors)) == [EngineDeadError] * 4
