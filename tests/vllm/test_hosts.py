"""One engine on two "hosts": processes on loopback, with temporary folders apart."""

import asyncio
import contextlib
import os
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from genlm.backend import AsyncVirtualLM
from genlm.backend.llm import EngineDeadError, EngineStartError
from genlm.backend.llm.vllm._caller.cluster import Cluster, disagreement, facts_of
from genlm.backend.llm.vllm._caller.config import make_config
from genlm.backend.llm.vllm._caller.handshake import prove
from genlm.backend.llm.vllm._caller.hosting import hosting_vllm
from genlm.backend.llm.vllm._caller.joining import join
from genlm.backend.llm.vllm._caller.links import FurtherHosts, Note, reach_first_host

from ..support import Oracle, assert_rows, load_plain, save_adapter, save_tiny_model, tokens
from ..support.backends import OPTIONS
from ..support.engines import alive, wait_until
from ..support.internals import audit
from ..support.serving import command
from ..support.sockets import listening_addresses
from ..support.traffic import run_traffic
from ..support.vllm_inputs import exercise_soft_prompts

SECRET = "a secret of the tests"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("GENLM_TOKEN", SECRET)


def free_port():
    """One whose successor is free too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, contextlib.suppress(OSError):
            port = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


def two_hosts(**engine_opts):
    ports = {"master_port": free_port(), "data_parallel_rpc_port": free_port()}
    cluster = {"nnodes": 2, "master_addr": "127.0.0.1", **ports}
    return OPTIONS["vllm"]["engine_opts"] | cluster | engine_opts


@pytest.fixture
def second_host(monkeypatch):
    """`with second_host(model, engine_opts)` runs `join`, and checks that it leaves no files.

    Meanwhile no process of either host may listen anywhere but at `master_addr`.
    """
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")

    @contextlib.contextmanager
    def run(model, engine_opts):
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "opts": {"engine_opts": engine_opts},
                "env": os.environ | {"TMPDIR": folder},
            }
            with (
                listening_addresses() as addresses,
                command("join", model, "--rank", 1, **settings) as process,
            ):
                yield process
            assert addresses == {engine_opts["master_addr"]}
            assert not [name for name in os.listdir(folder) if name.startswith("genlm")]

    return run


async def exercise(lm, model, oracle, tmp_path, rng):
    """Traffic with an adapter, and then new weights. Neither is read from a shared disk."""
    oracles = {None: oracle, "a": save_adapter(model, tmp_path / "a", 0)}
    lm.add_new_lora(tmp_path / "a", "a")
    await run_traffic(lm, oracles, rng, rounds=1, size=24, longest=40)
    await exercise_soft_prompts(lm, oracles, rng, overlaps=False, rounds=1)
    new = Oracle(load_plain(save_tiny_model(tmp_path / "new", seed=1)))
    lm.update_weights(new.model.named_parameters())
    contexts = [tokens(rng, 9) for _ in range(6)]
    assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, new)
    audit(lm)


@pytest.mark.slow
@pytest.mark.runner_v2
async def test_pipeline_parallel(second_host, tiny_model, tiny_oracle, tmp_path, rng):
    opts = two_hosts(pipeline_parallel_size=2, max_num_seqs=16, async_scheduling=True)
    with second_host(tiny_model, opts) as process:
        with AsyncVirtualLM(tiny_model, opts, shared_memory=False) as lm:
            assert lm.token_exact_kv
            await exercise(lm, tiny_model, tiny_oracle, tmp_path, rng)
            assert not lm.stats.guesses
            children = psutil.Process(process.pid).children(recursive=True)
        assert process.wait(30) == 0
        wait_until(lambda: not alive(children), 10)


@pytest.mark.slow
async def test_a_remote_engine_and_its_death(second_host, tiny_model, tiny_oracle, tmp_path, rng):
    opts = two_hosts(data_parallel_size=2, async_scheduling=True)
    with second_host(tiny_model, opts) as process, AsyncVirtualLM(tiny_model, opts) as lm:
        await exercise(lm, tiny_model, tiny_oracle, tmp_path, rng)
        assert lm.stats.guesses
        children = psutil.Process(process.pid).children(recursive=True)
        engine = next(child for child in children if "EngineCor" in child.name())
        engine.suspend()  # as in a long step
        call = asyncio.ensure_future(lm.batch_next_token_logprobs([[n] for n in range(8)]))
        await asyncio.wait([call], timeout=12)
        assert not call.done()
        engine.kill()
        with pytest.raises(EngineDeadError, match="host of rank 1 failed"):
            await asyncio.wait_for(call, 10)
        assert process.wait(30) != 0
        wait_until(lambda: not alive(children), 10)


def test_waiting_says_so_and_has_a_limit(tiny_model, caplog):
    opts = two_hosts(tensor_parallel_size=2)
    with pytest.raises(EngineStartError, match=r"waited 0.2 s .* rank \[1\]"):
        AsyncVirtualLM(tiny_model, opts, join_timeout=0.2)
    with pytest.raises(EngineStartError, match=r"waited 0.2 s .* the first host"):
        join(tiny_model, {"engine_opts": opts, "join_timeout": 0.2}, 1)
    assert caplog.text.count("waiting up to") == 2
    for engine_opts, rank, message in ({}, 1, "for one host"), (opts, 2, "at most 1"):
        with pytest.raises(ValueError, match=message):
            join(tiny_model, {"engine_opts": engine_opts}, rank)


def test_hosts_need_a_secret(tiny_model, monkeypatch):
    monkeypatch.delenv("GENLM_TOKEN")
    opts = two_hosts(tensor_parallel_size=2)
    with pytest.raises(EngineStartError, match="set GENLM_TOKEN to the same"):
        AsyncVirtualLM(tiny_model, opts)
    with pytest.raises(EngineStartError, match="set GENLM_TOKEN to the same"):
        join(tiny_model, {"engine_opts": opts}, 1)


def test_what_hosts_must_agree_on(tiny_model, tmp_path):
    def facts(model=tiny_model, **changes):
        with hosting_vllm({}):
            return facts_of(make_config(model, opts | changes, None), opts | changes)

    opts = two_hosts(tensor_parallel_size=2)
    first, version = facts(), "the version of vLLM"
    assert disagreement(first, facts(save_tiny_model(tmp_path / "copy"), node_rank=1)) is None
    for other, subject in [
        (facts(save_tiny_model(tmp_path / "tuned", seed=1)), "the model's weights"),
        (facts(save_tiny_model(tmp_path / "eps", rms_norm_eps=0.1)), "setting rms_norm_eps"),
        (facts(dtype="bfloat16"), "the dtype: torch.bfloat16, against torch.float32"),
        (facts(max_model_len=99), "option max_model_len: 99, against not set"),
        (first | {version: "0.1"}, f"{version}: 0.1, against 0.3"),
    ]:
        assert subject in disagreement(first, other)


def test_a_host_may_start_again_while_others_are_awaited():
    cluster, hosts, links = Cluster(3, "127.0.0.1", free_port()), FurtherHosts(), []
    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(hosts.gather, cluster, {}, 20)
        for rank in 1, 1, 2:
            links.append(reach_first_host(cluster, 10))
            links[-1].send(Note("hello", rank=rank))
            links[0].close()
        gathering.result()
    hosts.close(Note("end"))
    assert [link.receive(10).kind for link in links[1:]] == ["end", "end"]


def test_a_host_that_disagrees_is_refused():
    cluster = Cluster(2, "127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(FurtherHosts().gather, cluster, {"the dtype": "a"}, 20)
        reach_first_host(cluster, 10).close()
        link = reach_first_host(cluster, 10)
        link.send(Note("hello", rank=1, facts={"the dtype": "b"}))
        told = link.receive(10)
        link.close()
        with pytest.raises(EngineStartError, match="rank 1 disagrees on the dtype: b") as error:
            gathering.result()
    assert (told.kind, told.text) == ("refused", str(error.value))


def connect(cluster):
    """A bare connection to the first host, once that listens."""
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((cluster.address, cluster.port), timeout=10)
        time.sleep(0.01)


def test_strangers_and_wrong_secrets_neither_end_nor_hold_up_a_start():
    cluster, hosts = Cluster(2, "127.0.0.1", free_port()), FurtherHosts()
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as strangers:
        gathering = pool.submit(hosts.gather, cluster, {}, 20)
        hello = b'{"kind": "hello", "rank": 1, "facts": {"the dtype": "%b"}}\n' % (b"b" * 64)
        for said in [b""] * 150 + [b"half", hello]:  # more than it keeps open
            strangers.enter_context(connect(cluster)).sendall(said)
        connect(cluster).close()
        with connect(cluster) as other, pytest.raises(EngineStartError, match="TOKEN differs"):
            prove(other, b"another secret")
        with contextlib.closing(reach_first_host(cluster, 10)) as link:
            link.send(Note("hello", rank=1))
            gathering.result()
            hosts.close(Note("end"))
            assert link.receive(10).kind == "end"


def test_a_proof_hides_the_secret_and_is_good_only_once():
    cluster = Cluster(2, "127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(FurtherHosts().gather, cluster, {}, 1)
        host, relay = socket.socketpair()
        with host, relay, connect(cluster) as first:
            proving = pool.submit(prove, host, SECRET.encode())
            relay.sendall(challenge := first.recv(99))
            first.sendall(proof := relay.recv(99))
            relay.sendall(reply := first.recv(99))
            proving.result()
            assert SECRET.encode() not in challenge + proof + reply

            relay.sendall(challenge + reply)
            with pytest.raises(PermissionError, match="what answers there lacks"):
                prove(host, SECRET.encode())
        with connect(cluster) as first:
            first.sendall(proof)
            with pytest.raises(EngineStartError, match="came, but lacked this host's GENLM_TOKEN"):
                gathering.result()


def test_a_launch_binds_its_own_stores_and_leaves_torch_as_it_was():
    def rendezvous(port):
        return next(torch.distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, 1))[0]

    create, port = vars(torch.distributed.TCPStore)["__init__"], free_port()
    with listening_addresses() as addresses, hosting_vllm({}):
        stores = [rendezvous(port), rendezvous(port)]  # these share one server
        stores.append(torch.distributed.TCPStore("127.0.0.1", 0, 1, True))
        stores[0].set("key", "value")
        assert stores[1].get("key") == b"value"
        with pytest.raises(torch.distributed.DistNetworkError, match="EADDRINUSE"):
            torch.distributed.TCPStore("127.0.0.1", stores[2].port, is_master=True)
    assert addresses == {"127.0.0.1"}
    assert vars(torch.distributed.TCPStore)["__init__"] is create
