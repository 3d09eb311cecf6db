"""New weights and adapters on a server that several clients use."""

import asyncio
import contextlib
import copy
import errno
import gc
import multiprocessing
import pickle
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from websockets.exceptions import ConnectionClosed

from genlm.backend import load_model_by_name
from genlm.backend.llm import BackendError, remote
from genlm.backend.llm._reduce.ops import ROW
from genlm.backend.llm._served import outgoing, owners, protocol, tokenizer_files
from genlm.backend.llm._served.protocol import LEAST_WEIGHT
from genlm.backend.llm._served.session import ServerSocket

from ..support import (
    TOLERANCE,
    Oracle,
    assert_close,
    load_plain,
    save_adapter,
    save_tiny_model,
    tokens,
)
from ..support.batches import submit, wire_query
from ..support.engines import wait_until
from ..support.internals import audit, engine_of
from ..support.probes import wrapped
from ..support.serving import raw_client, serving


@pytest.fixture(scope="module")
def lm(tiny_model):
    """Not the shared one, since its weights change."""
    with load_model_by_name(tiny_model, "hf") as lm:
        yield lm


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return Oracle(load_plain(save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)))


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """Two folders, each with its oracle."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    return [(folder, save_adapter(tiny_model, folder, n)) for n, folder in enumerate(folders)]


@pytest.fixture
def server(lm, tiny_model):
    with serving(lm) as server:
        yield server
    audit(lm)
    lm.update_weights(tiny_model)


@pytest.fixture
def loaded(lm, monkeypatch):
    """The ids of the adapters that the engine has loaded in this test, and still holds."""
    engine, ids = engine_of(lm), set()
    load, unload = engine.load_adapter, engine.unload_adapter
    monkeypatch.setattr(engine, "load_adapter", lambda n, saved: (load(n, saved), ids.add(n)))
    monkeypatch.setattr(engine, "unload_adapter", lambda n: (unload(n), ids.discard(n)))
    return ids


async def test_every_call_is_wholly_old_or_wholly_new(
    connect, tiny_oracle, other, rng, monkeypatch
):
    monkeypatch.setattr(outgoing, "MAX_OPEN", 3 * LEAST_WEIGHT)  # so a call takes many messages
    reader, trainer = connect(max_context_length=8), connect()
    contexts, text = [tokens(rng, 4) for _ in range(20)], tokens(rng, 60)

    async def rows():
        return await reader.batch_next_token_logprobs(contexts)

    async def few_rows():  # which are also among those of the call above
        return await reader.batch_next_token_logprobs(contexts[::9])

    async def windows():
        return await reader.score(text[:1], text[1:], stride=4)

    async def generations():
        made = await trainer.batch_generate(contexts[:9], 3, temperature=0, stop_ids=[])
        return torch.cat([each.logprobs for each in made])

    calls, models = [rows, rows, few_rows, windows, generations], [other, tiny_oracle]
    due, seen = [], {call: set() for call in calls}
    for oracle in models:
        trainer.update_weights(oracle.model.named_parameters())
        due.append({call: await call() for call in calls})
        assert_close(due[-1][rows], torch.stack([oracle.row(context) for context in contexts]))

    def train():
        for n in range(6):
            trainer.update_weights(models[n % 2].model.named_parameters())

    async def repeat(call):
        while not training.done():
            got = await call()
            alike = [n for n in (0, 1) if (got - due[n][call]).abs().max() < TOLERANCE]
            assert alike, f"{call.__name__} mixes two models"
            seen[call].update(alike)

    training = asyncio.ensure_future(asyncio.to_thread(train))
    await asyncio.gather(training, *map(repeat, calls))
    assert set.union(*seen.values()) == {0, 1}
    audit(reader)


def test_a_client_that_stalls_inside_a_call_holds_up_only_the_update_and_is_dropped(
    server, connect, tiny_oracle, other, monkeypatch
):
    worker, trainer = connect(), connect()
    monkeypatch.setattr(ServerSocket, "tick_seconds", 0.1)
    with raw_client(server) as raw, ThreadPoolExecutor(1) as thread:
        raw.send(submit([wire_query(1, [1], ROW)], has_more=True))
        raw.recv(10)
        update = thread.submit(trainer.update_weights, other.model.named_parameters())
        assert protocol.decode_reply(raw.recv(10)).update_waits
        assert_close(worker.next_token_logprobs_sync([2]), tiny_oracle.row([2]))
        with pytest.raises(ConnectionClosed, match="stalled inside a call"):
            raw.recv(10)
        update.result(10)
    assert_close(worker.next_token_logprobs_sync([2]), other.row([2]))


async def test_a_cancelled_call_holds_up_no_update(connect, lm, other, rng, monkeypatch):
    monkeypatch.setattr(outgoing, "MAX_OPEN", LEAST_WEIGHT)
    reader, trainer, before = connect(), connect(), lm.stats.forward_steps
    contexts = [tokens(rng, 3) for _ in range(9999)]
    batch = asyncio.create_task(reader.batch_sample_next(contexts))
    await asyncio.to_thread(wait_until, lambda: lm.stats.forward_steps > before, 10)
    update = asyncio.to_thread(trainer.update_weights, other.model.named_parameters())
    asyncio.get_running_loop().call_later(0.2, batch.cancel)
    await asyncio.wait_for(update, 20)
    with pytest.raises(asyncio.CancelledError):
        await batch
    assert_close(await reader.next_token_logprobs([2]), other.row([2]))


@pytest.mark.parametrize("is_blocking", [False, True])
@pytest.mark.parametrize("by_the_server", [False, True])
async def test_an_update_from_elsewhere_ends_an_smc_that_it_would_split(
    connect, lm, other, by_the_server, is_blocking
):
    client, trainer = connect(), lm if by_the_server else connect()

    def update(particles):
        trainer.update_weights(other.model.named_parameters())
        return [0] * len(particles)

    async def smc(**options):
        result = (client.smc_sync if is_blocking else client.smc)([1], 2, 4, stop_ids=[], **options)
        return result if is_blocking else await result

    with pytest.raises(BackendError, match="updated during smc"):
        await smc(potential=update, every=1)
    update([])  # one between calls splits nothing
    assert len((await smc(power=2)).ess) == 2


async def test_gathered_smc_calls_share_every_step_and_need_no_spare_thread(connect, lm):
    client, closed = connect(), ThreadPoolExecutor()
    closed.shutdown()
    asyncio.get_running_loop().set_default_executor(closed)
    before = lm.stats.forward_steps
    await asyncio.gather(*[client.smc([n], 3, 4, power=2, stop_ids=[], seed=0) for n in range(8)])
    assert lm.stats.forward_steps - before == 3
    audit(client)


def has(client, oracle):
    assert_close(client.next_token_logprobs_sync([3, 4], "lora_1"), oracle.row([3, 4]))


def lacks(client):
    with pytest.raises(ValueError, match=r"registered: \[\].*share_adapters=True.*10 minutes"):
        client.next_token_logprobs_sync([3, 4], "lora_1")


def test_adapters_are_their_clients_own_and_go_with_it(connect, adapters, loaded):
    clients = connect(), connect()
    for client, (folder, _) in zip(clients, adapters, strict=True):
        lacks(client)
        client.add_new_lora(folder)
    for client, (_, oracle) in zip(clients, adapters, strict=True):
        has(client, oracle)
    lacks(connect(share_adapters=True))
    with pytest.raises(ValueError, match="unknown LoRA adapter"):
        connect().remove_lora("lora_1")
    clients[0].cleanup()
    wait_until(lambda: len(loaded) == 1, 5)
    has(clients[1], adapters[1][1])


async def test_shared_adapters_stay_and_a_call_keeps_its_weights(connect, adapters, rng):
    trainer, worker = connect(share_adapters=True), connect(share_adapters=True)
    (first, old), (second, new), prompt = *adapters, tokens(rng, 5)
    trainer.add_new_lora(first)
    stream = worker.stream(prompt, 2, lora_name="lora_1", stop_ids=[])
    step = await anext(stream)
    trainer.add_new_lora(second)
    trainer.cleanup()
    has(worker, new)
    lacks(connect())
    last = await anext(stream)
    assert_close(last.logprob, old.row([*prompt, step.token_id])[last.token_id].item())
    worker.remove_lora("lora_1")


def test_copies_have_their_clients_adapters_for_a_while_after_it(
    server, connect, adapters, loaded, monkeypatch
):
    monkeypatch.setattr(remote, "_LINGER_SECONDS", 0)
    clients = connect(), connect()
    for client, (folder, _) in zip(clients, adapters, strict=True):
        client.add_new_lora(folder)
    pickles = [pickle.dumps(client) for client in clients]
    with copy.copy(clients[0]) as twin:
        has(twin, adapters[0][1])
    for client in clients:
        client.cleanup()
    wait_until(lambda: not server.sessions, 5)
    monkeypatch.setattr(owners, "KEEP_SECONDS", 0.1)
    twins = [pickle.loads(each) for each in pickles]
    for twin, (_, oracle) in zip(twins, adapters, strict=True):
        has(twin, oracle)
    time.sleep(0.2)
    assert len(loaded) == 2
    del twin, twins
    gc.collect()
    wait_until(lambda: not loaded, 5)
    lacks(pickle.loads(pickles[0]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_parents_adapters_after_it(server, connect, adapters):
    client, forking = connect(), multiprocessing.get_context("fork")
    (folder, oracle), (ours, theirs) = adapters[0], forking.Pipe()
    client.add_new_lora(folder)

    def child():
        theirs.send(client.score_sync([3], theirs.recv(), "lora_1").tolist())

    process = forking.Process(target=child, daemon=True)
    process.start()
    client.cleanup()
    wait_until(lambda: not server.sessions, 5)
    ours.send([4, 5])
    assert ours.poll(20)
    assert_close(ours.recv(), oracle.score([3], [4, 5]))
    process.join()


def test_only_so_many_absent_clients_keep_adapters(server, connect, adapters, loaded, monkeypatch):
    monkeypatch.setattr(owners, "_MAX_ABSENT", 1)
    for folder, _ in adapters:
        with connect() as client:
            client.add_new_lora(folder)
            twin = copy.copy(client)
        wait_until(lambda: not server.sessions, 5)
    wait_until(lambda: len(loaded) == 1, 5)
    has(twin, adapters[1][1])


@contextlib.contextmanager
def full_disk():
    """No file of this process can grow past 2,000 bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_nothing_stays_on_it(
    server, connect, lm, tiny_oracle, other, adapters, tmp_path, monkeypatch
):
    client = connect()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for whose, write in (
        ("the server's", lambda: client.update_weights(other.model.named_parameters())),
        ("the server's", lambda: client.add_new_lora(adapters[0][0])),
        ("the server's", lambda: tokenizer_files.save_files(lm.tokenizer)),
        ("this client's", connect),
    ):
        with pytest.raises(OSError, match=f"{whose} temporary folder, {tmp_path}"), full_disk():
            write()
        assert not list(tmp_path.iterdir())

    def fail(*_):
        raise OSError(errno.ENOSPC, "no room in a folder of the engine's")

    with wrapped(engine_of(lm), "load_adapter", fail), pytest.raises(OSError, match="no room in"):
        client.add_new_lora(adapters[0][0])
    assert_close(client.next_token_logprobs_sync([2]), tiny_oracle.row([2]))


def test_an_upload_that_its_client_gives_up_is_dropped(connect, tiny_model, tmp_path, monkeypatch):
    def interrupt(_):
        assert list(tmp_path.iterdir())
        raise KeyboardInterrupt

    client = connect()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("genlm.backend.llm._served.uploads._saved", interrupt)
    with pytest.raises(KeyboardInterrupt):
        client.update_weights(tiny_model)
    audit(client)
    assert not list(tmp_path.iterdir())
