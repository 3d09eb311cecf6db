"""What the trial of a source refuses, and that a server's trials hold up nothing else."""

import asyncio
import json
import threading

import pytest

from genlm.backend import Grammar, RemoteLM
from genlm.backend.llm._grammars import trial
from genlm.backend.llm._reduce.ops import Generate
from genlm.backend.llm._served import trials
from genlm.backend.llm._wire import NO_BLOB, Decoder, Encoder

from ..support.batches import batch_of
from ..support.engines import wait_until
from ..support.internals import audit
from ..support.serving import serving

on_mock = pytest.mark.parametrize("backend", ["mock"])
LONG = '" and so on, and so on, and so on"'


def source_of(lark, **others):
    return json.dumps({"grammars": [{"lark_grammar": lark}], **others}).encode()


ENDLESS = source_of(f'start: /[AB]/ more\nmore: "{"x" * 5000}" more')


@pytest.fixture
def held(monkeypatch):
    """A server's trials of sources with "slow" wait for `release`, or until they are cancelled."""
    begun, release = [], threading.Event()

    class Held(trial.Trial):
        def run(self):
            if b"slow" in self._source:
                begun.append(self)
                wait_until(lambda: release.is_set() or self._is_cancelled, 60)
            super().run()

    monkeypatch.setattr(trials, "Trial", Held)
    yield begun, release
    release.set()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (source_of('start: /"[^"]*"/ /[a-z]{99}/ more\nmore: "x" more'), "in a row"),
        (source_of(f"start: /[AB]/ <think> /[ab]/ <[3000]> /[ab]/ ({LONG}){{9000}}"), "in a row"),
        (source_of("//" + "x" * trial.MAX_SOURCE_BYTES), "too large"),
        (b'{"grammars": [{"lark_grammar": 3}]}', "malformed"),
    ],
    ids=["endless", "huge", "size", "malformed"],
)
def test_a_source_past_a_limit_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        trial.check_source(source)
    trial.check_source(source_of(f'start: "{message}"'))


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("_CPU_SECONDS", 0.3, "0.3 s of CPU time"), ("_MEMORY_BYTES", 40 << 20, "40 MiB")],
)
def test_the_caps_hold_while_llguidance_has_the_gil(monkeypatch, limit, value, message):
    monkeypatch.setattr(trial, limit, value)
    monkeypatch.setattr(trial, "_idle", [])
    with pytest.raises(ValueError, match=f"more than {message}"):
        trial.check_source(ENDLESS)


def test_cancelling_a_trial_ends_its_process():
    endless = trial.Trial(ENDLESS)
    threading.Thread(
        target=lambda: (wait_until(lambda: endless._child, 9), endless.cancel())
    ).start()
    with pytest.raises(ValueError, match="status -9"):
        endless.run()


@on_mock
def test_a_server_takes_the_largest_source_and_refuses_a_bad_one_alone(lm, monkeypatch):
    sources = {
        Grammar.regex("a"): source_of('start: "a"\n//'.ljust(trial.MAX_SOURCE_BYTES - 60), more=[]),
        Grammar.regex("b"): source_of("start: missing"),
    }
    monkeypatch.setattr(Grammar, "_source_for", lambda self, tokens: sources[self])
    with serving(lm) as server, RemoteLM(server.address) as client:
        with pytest.raises(ValueError, match="missing"):
            client.generate_sync([1], 3, grammar=Grammar.regex("b"))
        assert client.generate_sync([1], 3, grammar=Grammar.regex("a")).text == "a"


def test_an_engine_is_told_to_drop_large_sources():
    encoder, decoder = Encoder(), Decoder()
    for n in [*range(9), 8, 7, *range(9)]:
        op = Generate(1, 0, 1, 0, None, 1, b"", (), grammar=bytes([n]) * trial.MAX_SOURCE_BYTES)
        packet = encoder.encode([batch_of([[1]], op)])
        decoder.keep(packet)
        assert decoder.decode(*packet.batches).ops == [op]
        decoder.forget(packet)
        assert len(decoder.blobs.keys() - {NO_BLOB}) <= 5


@on_mock
async def test_others_pass_a_client_s_trials_and_cancelled_ones_are_dropped(lm, held):
    begun, _ = held
    grammars = [Grammar.regex(f"slow {n}") for n in range(20)]
    with (
        serving(lm) as server,
        RemoteLM(server.address) as client,
        RemoteLM(server.address) as other,
    ):
        call = asyncio.ensure_future(client.batch_generate([[1]] * 20, 1, grammar=grammars))
        await asyncio.to_thread(wait_until, lambda: len(begun) >= trials._FEW, 20)
        await client.next_token_logprobs([3, 1, 4])
        assert (await other.generate([1], 9, grammar=Grammar.regex("quick"))).text == "quick"
        call.cancel()
        await asyncio.wait([call])
        assert (await client.generate([1], 9, grammar=Grammar.regex("next"))).text == "next"
        audit(client)
    audit(lm)
    assert [each._is_cancelled for each in begun] == [True] * trials._FEW


@pytest.mark.parametrize("backend", ["hf"])
async def test_an_update_waits_for_a_call_that_is_partly_on_trial(lm, held, tiny_oracle):
    begun, release = held
    grammars = [None, Grammar.regex("slow and sure")]
    with (
        serving(lm) as server,
        RemoteLM(server.address) as client,
        RemoteLM(server.address) as trainer,
    ):
        call = asyncio.ensure_future(client.batch_generate([[1]] * 2, 20, grammar=grammars))
        await asyncio.to_thread(wait_until, lambda: begun, 20)
        weights = tiny_oracle.model.named_parameters()
        update = asyncio.ensure_future(asyncio.to_thread(trainer.update_weights, weights))
        await asyncio.to_thread(wait_until, lambda: server._gate._has_update, 20)
        await client.next_token_logprobs([2, 7, 1])
        assert not (server._gate._is_closed or update.done())
        release.set()
        await update
        assert (await call)[1].text == "slow and sure"
