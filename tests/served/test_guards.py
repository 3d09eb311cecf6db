"""Who gets into a server, and what a bad or vanished client can do there."""

import asyncio
import contextlib
import logging
import os
import socket
import stat
import struct
import time
import urllib.request

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from genlm.backend import RemoteLM
from genlm.backend.llm import EngineDeadError, EngineStartError, remote
from genlm.backend.llm._reduce.ops import (
    ROW,
    Analyze,
    Chosen,
    Draw,
    Generate,
    GuidedStep,
    Hidden,
    Score,
    ScoreWithMass,
    Top,
    Warm,
)
from genlm.backend.llm._served import protocol
from genlm.backend.llm._served import server as server_module
from genlm.backend.llm._served.protocol import PROTOCOL, Drop, Pin, Request
from genlm.backend.llm._served.session import ServerSocket
from genlm.backend.llm._tokens import pack
from genlm.backend.llm._wire import WireBatch, encode

from ..support import assert_close
from ..support.batches import submit, wire_query
from ..support.engines import wait_until
from ..support.internals import audit, engine_of
from ..support.serving import raw_client, serving

on_mock = pytest.mark.parametrize("backend", ["mock"])
ENDLESS = Generate(1, 0, 1, 0, None, 10**6, b"", ())


@pytest.fixture
def server(lm):
    with serving(lm, allow_updates=False) as server:
        yield server
    audit(lm)


def wire_batch(queries, ops):
    zeros = [0] * queries
    return WireBatch(list(range(queries)), zeros, [b""] * queries, [(ROW, {})] * ops, *[zeros] * 3)


def why_closed(raw):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            raw.recv(10)
    return closed.value.rcvd.reason


@on_mock
def test_nobody_gets_in_without_the_token(server, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    bare, token = server.address.split("?token=")
    for address in bare, f"{bare}?token={token}x", f"{bare}?token={token[:-1]}":
        with pytest.raises(EngineStartError, match="token is missing or wrong") as error:
            RemoteLM(address)
        assert token[:-1] not in str(error.value)
    monkeypatch.setenv("GENLM_TOKEN", token)
    with RemoteLM(bare) as client:
        assert token not in repr(client) + repr(client._settings)
    wait_until(lambda: "left after" in caplog.text, 5)
    assert token[:-1] not in caplog.text
    assert (caplog.text.count("was refused"), caplog.text.count(" connected")) == (3, 1)
    with pytest.raises(InvalidStatus, match="403"):
        connect(server.address, proxy=None, origin="http://127.0.0.1")
    for malformed in f"ws://127.0.0.1:port/?token={token}", f"ws://?token={token}":
        with pytest.raises(ValueError, match="malformed") as error:
            RemoteLM(malformed)
        assert token not in str(error.value) and error.value.__cause__ is None


@on_mock
def test_the_health_check_needs_no_token(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open("http" + server.address[2:].split("?")[0] + "health") as response:
        assert (response.status, response.read()) == (200, b"OK\n")


@on_mock
def test_small_replies_are_not_held_back(server):
    with RemoteLM(server.address) as client:
        client.next_token_logprobs_sync([1])
        (session,) = server.sessions
        own = session._socket.transport.get_extra_info("socket")
        assert own.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@on_mock
def test_a_unix_socket_is_for_its_owner(lm, oracle, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "lm"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serving(lm, f"unix://{path}") as server, RemoteLM(server.address) as client:
        assert server.address == f"unix://{path}" and stat.S_IMODE(os.stat(path).st_mode) == 0o600
        with pytest.raises(OSError, match="in use"), serving(lm, server.address):
            pass
        assert_close(client.next_token_logprobs_sync([1]), oracle.row([1]))
    assert not path.exists()


@on_mock
def test_updates_need_the_flag(server, tiny_model):
    with RemoteLM(server.address) as client:
        for update in (
            client.clear_cache,
            client.clear_kv_cache,
            lambda: client.remove_lora("a"),
            lambda: client.update_weights(tiny_model),
        ):
            with pytest.raises(PermissionError, match="--allow-updates"):
                update()
        client.cache_kv([1])


@on_mock
def test_another_protocol_is_named(server, monkeypatch):
    monkeypatch.setattr(remote, "PROTOCOL", 77)
    with pytest.raises(EngineStartError, match=f"protocol 77 and the server protocol {PROTOCOL}"):
        RemoteLM(server.address)


@on_mock
def test_the_limit_on_connections(server, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_CONNECTIONS", 2)
    with RemoteLM(server.address) as client:
        with raw_client(server), pytest.raises(EngineStartError, match="clients already"):
            RemoteLM(server.address)
        wait_until(lambda: len(server.sessions) == 1, 5)
        RemoteLM(server.address).cleanup()
        client.next_token_logprobs_sync([1])


@on_mock
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"\xc1", "malformed"),
        (lambda: "text", "malformed"),
        (lambda: b"\x00" * (protocol.MAX_MESSAGE + 1), "exceeds limit"),
        (lambda: submit([wire_query(1, [1], ENDLESS)] * 2), "in use"),
        (lambda: submit([wire_query(1, [], GuidedStep.of(ENDLESS, b"", True))]), "malformed"),
        (lambda: submit([wire_query(1, [1], ROW, 1)], [(1, 0, pack([500] * 128))]), "out of range"),
        (lambda: submit([], [(1, 2, b"x")]), "malformed"),
        (lambda: submit([wire_query(n, [1], ENDLESS) for n in range(9000)]), "512 MiB"),
        (lambda: submit([wire_batch(200_000, 1)]), "512 MiB"),
        (lambda: submit([wire_batch(0, 0)]), "malformed"),
        (lambda: submit([wire_batch(1, 2)]), "malformed"),
    ],
)
def test_a_breach_of_the_protocol_ends_that_connection(server, make, reason):
    with raw_client(server) as raw:
        with contextlib.suppress(ConnectionClosed):
            raw.send(make())
        assert reason in why_closed(raw)
    wait_until(lambda: not server.sessions, 5)


def mostly(good, bad):
    return st.integers(0, 9).flatmap(lambda n: bad if n == 7 else good)


WILD = st.sampled_from([-(2**63), -1, 0, 1, 499, 500, 511, 512, 2**31 - 1, 2**64 - 1])
IDS = mostly(
    st.lists(st.integers(0, 499), min_size=1, max_size=4, unique=True).map(sorted).map(pack),
    st.binary(max_size=9) | st.sampled_from([pack([-1]), pack([500]), pack([1] * 129)]),
)
K = mostly(st.integers(1, 500), WILD)
DRAWING = [
    mostly(st.floats(0, 2), st.floats()),
    mostly(st.integers(0, 499), WILD),
    *[mostly(st.floats(0.1, 1), st.floats())] * 2,
    mostly(st.none(), st.binary(max_size=3)),
]
OPS = st.one_of(
    st.sampled_from([ROW, Hidden(), Warm()]),
    st.builds(Score, IDS) | st.builds(Chosen, IDS),
    st.builds(ScoreWithMass, IDS, DRAWING[-1]),
    st.builds(Analyze, IDS, K) | st.builds(Top, K),
    st.builds(Draw, *DRAWING),
    st.builds(
        Generate,
        *DRAWING,
        mostly(st.integers(0, 3), WILD.filter(lambda n: n != 1)),
        IDS,
        st.lists(st.binary(max_size=2), max_size=1).map(tuple),
        st.binary(max_size=2),
        mostly(st.integers(0, 1), WILD),
        st.binary(max_size=2),
        st.booleans(),
    ),
)
BLOBS = [
    st.binary(min_size=63, max_size=63) | st.binary(max_size=70),
    st.builds(struct.Struct("if").pack, st.integers(-1, 500), st.floats(width=32)),
    st.sampled_from([b'{"grammars": [{"lark_grammar": "start: /[a-z]b/"}]}', b"{}", b"\n", b"\xff"])
    | st.just(b'{"grammars": [{"lark_grammar": "start: <[511]>"}, {}]}'),
]
QUERIES = st.tuples(
    WILD,
    mostly(st.integers(0, 2), st.sampled_from([3, 9])),
    IDS,
    OPS,
    *[st.sampled_from([0, 0, 0, 10 + n, 10 + n, 10 + (n + 1) % 4]) for n in range(3)],
    mostly(st.integers(0, 9), WILD),
    mostly(st.just(0), st.sampled_from([-1, 1, 2**64 - 1])),
    mostly(st.just(0), st.integers(1, 2)),
    st.booleans(),
)
PREFIXES = [(n + 1, n, pack([n] * 128)) for n in range(3)]


def as_sent(n, caller, prefix_id, suffix, op, mask_id, bias_id, grammar_id, seed, op_index, *rest):
    blobs = {"mask": mask_id, "bias": bias_id, "grammar": grammar_id}
    ops = [(op, {name: blobs[name] for name in op.blob_fields if blobs[name]})]
    mask_ids = [mask_id if isinstance(op, Draw | Generate) else 0]
    return WireBatch([n], [prefix_id], [suffix], ops, [op_index], mask_ids, [seed], *rest, caller)


@pytest.mark.parametrize("backend", ["mock", "hf", "vllm"])
def test_no_message_harms_the_engine_or_another_client(server, lm, oracle):
    outcomes = {"values": 0, "errors": 0}

    @settings(max_examples=250)
    @given(st.lists(QUERIES, min_size=1, max_size=6), st.tuples(*BLOBS), st.data())
    def send(queries, blobs, data):
        wires = [as_sent(n, *query) for n, query in enumerate(queries)]
        new = PREFIXES + [(n, 0, blob) for n, blob in enumerate(blobs, 10)]
        message = bytearray(submit(wires, new, pins={1: Pin("nobody")}))
        is_mangled = data.draw(st.integers(0, 4)) == 0
        for _ in range(3 * is_mangled):
            message[data.draw(st.integers(0, 150))] = data.draw(st.integers(0, 255))
        with raw_client(server) as raw, contextlib.suppress(*[ConnectionClosed][:is_mangled]):
            raw.send(bytes(message))
            if is_mangled:
                raw.send(encode(Request(-7, "stats")))
            left = {-7} if is_mangled else set(range(len(wires)))
            while left:
                answers = protocol.decode_reply(raw.recv(30)).answers
                left -= {*answers.ids, *answers.errors}
                assert set(map(type, answers.errors.values())) <= {ValueError}
                outcomes["values"] += len(answers.values)
                outcomes["errors"] += len(answers.errors)

    with RemoteLM(server.address) as bystander:
        send()
        assert_close(bystander.next_token_logprobs_sync([4, 5]), oracle.row([4, 5]))
    assert min(outcomes.values()) > 80


@on_mock
def test_the_work_of_a_client_that_dies_or_drops_it_ends(server, lm):
    for leave in (
        lambda raw: raw.socket.shutdown(socket.SHUT_RDWR),
        lambda raw: raw.send(encode(Drop([1]))),
    ):
        with raw_client(server) as raw:
            before = lm.stats.forward_steps
            raw.send(submit([wire_query(1, [1], ENDLESS)]))
            wait_until(lambda before=before: lm.stats.forward_steps > before, 5)
            leave(raw)
            wait_until(lambda: not engine_of(lm).waiters, 5)


@on_mock
def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(
    server, lm, oracle, monkeypatch
):
    monkeypatch.setattr(ServerSocket, "tick_seconds", 0.1)
    with raw_client(server, max_queue=1) as raw:
        rows = [wire_query(n, [n % 50], Top(500)) for n in range(8000)]
        raw.send(submit([*rows, wire_query(-1, [1], ENDLESS, caller=1)]))
        wait_until(lambda: server.sessions, 5)
        (stalled,) = server.sessions
        assert_close(lm.next_token_logprobs_sync([7, 7]), oracle.row([7, 7]))
        wait_until(lambda: stalled not in server.sessions, 20)


@on_mock
def test_an_idle_client_may_be_silent(server, monkeypatch):
    monkeypatch.setattr(ServerSocket, "tick_seconds", 0.01)
    with raw_client(server) as raw:
        time.sleep(0.5)
        raw.send(encode(Request(1, "stats")))
        assert protocol.decode_reply(raw.recv(5)).answers.ids == [1]


@on_mock
async def test_stopping_fails_pending_calls_by_name(server):
    with RemoteLM(server.address) as client:
        call = asyncio.ensure_future(client.generate([1], 10**6, stop_ids=[]))
        await asyncio.sleep(0.05)
        server.stop()
        with pytest.raises(EngineDeadError, match="it was stopped"):
            await call
        assert client.stats.rows_served == 0
