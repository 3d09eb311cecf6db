"""Several clients of one server."""

import asyncio
import copy
import functools
import json
import multiprocessing
import os
import pickle
import time

import pytest
import torch
from tokenizers import models, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer

from genlm.backend import AsyncTransformer, AsyncVirtualLM, Grammar, RemoteLM, load_model_by_name
from genlm.backend.llm import AsyncMlxLM, EngineDeadError, MockAsyncLM, ModelClosedError
from genlm.backend.llm._served import engine, outgoing, session, tokenizer_files
from genlm.backend.llm._served.protocol import LEAST_WEIGHT

from ..support import (
    GPT2,
    Oracle,
    assert_close,
    assert_rows,
    counted,
    fairness,
    load_plain,
    make_tokenizer,
    pinned,
    save_tiny_model,
    tokens,
)
from ..support.engines import wait_until
from ..support.internals import audit, runner_of
from ..support.probes import wrapped
from ..support.serving import serving
from ..support.small_tokenizers import byte_fallback
from ..support.traffic import run_traffic

on_hf = pytest.mark.parametrize("backend", ["hf"])
on_mock = pytest.mark.parametrize("backend", ["mock"])


@pytest.mark.parametrize("backend", ["custom", "llama_cpp", "mlx", "mock", "vllm"])
async def test_two_clients_of_each_backend(connect, oracle, rng):
    clients = connect(), connect()
    await run_traffic(clients[0], {None: oracle}, rng, 2, 12)
    contexts = [tokens(rng, 9) for _ in range(4)]
    for rows in await asyncio.gather(*[c.batch_next_token_logprobs(contexts) for c in clients]):
        assert_rows(rows, contexts, oracle)
    for client in clients:
        audit(client)


@on_hf
async def test_clients_share_rows_kv_and_steps(connect, rng):
    clients, prompt = [connect() for _ in range(4)], tokens(rng, 140)
    row = await clients[0].next_token_logprobs(prompt)
    with counted(clients[1]) as used:
        assert torch.equal(await clients[1].next_token_logprobs(prompt), row)
        await clients[1].next_token_logprobs([*prompt, 1])
    assert (used.cache_hits, used.forward_steps, used.tokens_computed) == (1, 1, 1)
    with counted(clients[0]) as used:
        await asyncio.gather(*[client.generate(prompt, 100, stop_ids=[]) for client in clients])
    assert used.forward_steps < 200


@on_hf
async def test_only_answers_travel(connect, rng):
    client, prompt, sizes = connect(), tokens(rng, 200), []
    with wrapped(session, "encode", lambda message: sizes.append(len(message)) or message):
        await client.generate(prompt, 96, stop_ids=[])
    assert len(sizes) == 1 and sizes[0] < 96 * 16 + 30
    with wrapped(engine, "encode", lambda message: sizes.append(len(message)) or message):
        await client.sample_next([*prompt, 1])
    assert sizes[1] < 4 * (201 - 128) + 150  # the prefix is not sent again


async def in_one_batch(lm, contexts):
    await lm.batch_sample_next(contexts)


async def in_many_calls(lm, contexts):
    tasks = []
    for start in range(0, len(contexts), 100):
        tasks.append(asyncio.ensure_future(lm.batch_sample_next(contexts[start : start + 100])))
        await fairness.until_sent()
    await asyncio.gather(*tasks)


@pytest.mark.slow
@pytest.mark.parametrize("ask", [in_one_batch, in_many_calls])
async def test_a_short_call_passes_another_clients_50000(tiny_model, rng, ask):
    with AsyncTransformer.from_name(tiny_model, prefill_step_size=48) as lm, serving(lm) as server:
        forward = runner_of(lm).forward
        runner_of(lm).forward = lambda *args: (
            time.sleep(2 * fairness.PASS_SECONDS) or forward(*args)
        )
        with RemoteLM(server.address) as bulk, RemoteLM(server.address) as other:
            batch = ask(bulk, [tokens(rng, 3) for _ in range(50_000)])
            async with fairness.under_way(lm, batch) as (task,):
                await asyncio.sleep(2)  # by then the batch has been topped up many times
                for _ in range(5):
                    with counted(lm) as used:
                        await other.next_token_logprobs(tokens(rng, 5))
                    assert used.forward_steps <= 3
                assert not task.done()
            audit(bulk)
            audit(lm)


@on_mock
async def test_a_batch_past_the_limits_waits_its_turn(connect, oracle, rng, monkeypatch):
    monkeypatch.setattr(outgoing, "MAX_OPEN", 5 * LEAST_WEIGHT)
    monkeypatch.setattr(session, "MAX_OPEN", (5 - 1024) * LEAST_WEIGHT)
    monkeypatch.setattr(outgoing, "_MESSAGE_BYTES", 3000)
    client, contexts = connect(), [tokens(rng, 300) for _ in range(40)]
    assert_rows(await client.batch_next_token_logprobs(contexts), contexts, oracle)


@on_mock
async def test_a_query_that_is_too_large_fails_alone(connect, oracle, monkeypatch):
    monkeypatch.setattr(outgoing, "MAX_MESSAGE", 20 << 20)
    client = connect()
    huge, long, row = await asyncio.gather(
        client.analyze([1], [1] * 40_000, top_k=500),
        client.token_logprobs([1], [1] * 4_000_000),
        client.next_token_logprobs([1]),
        return_exceptions=True,
    )
    assert "at most 128 MiB" in str(huge) and "too large for a message" in str(long)
    assert_close(row, oracle.row([1]))


def test_new_weights_reach_every_client(tiny_model, tiny_oracle, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    with (
        load_model_by_name(tiny_model, "hf") as lm,
        serving(lm) as server,
        RemoteLM(server.address) as trainer,
        RemoteLM(server.address) as worker,
    ):
        worker.next_token_logprobs_sync([1, 2])
        trainer.update_weights(other)
        new = Oracle(load_plain(other)).row([1, 2])
        assert_close(worker.next_token_logprobs_sync([1, 2]), new)
        for source, message in [
            (save_tiny_model(tmp_path / "eps", rms_norm_eps=0.1), "rms_norm_eps"),
            ([("model.norm.weight", torch.ones(3))], "shape"),
        ]:
            with pytest.raises(ValueError, match=message):
                trainer.update_weights(source)
        assert_close(worker.next_token_logprobs_sync([1, 2]), new)
        trainer.update_weights(tiny_oracle.model.named_parameters())
        assert_close(worker.next_token_logprobs_sync([1, 2]), tiny_oracle.row([1, 2]))


def task_in_a_pool(lm, token):
    made = (lm or INHERITED[0]).generate_sync([token], 9, grammar=Grammar.regex("[a-z]{3}"), seed=0)
    return os.getpid(), made.text


INHERITED = []


@on_mock
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pool_of_processes(connect):
    INHERITED[:] = [client := connect()]
    expected = [task_in_a_pool(client, token)[1] for token in range(8)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for given in client, None:
            pids, texts = zip(
                *pool.starmap(task_in_a_pool, [(given, n) for n in range(8)]), strict=True
            )
            assert list(texts) == expected and os.getpid() not in pids
    assert task_in_a_pool(client, 0)[1] == expected[0]


@on_mock
def test_a_copy_connects_when_it_is_used_and_closes_alone(connect, server, oracle):
    client = connect()
    used, unused = (pickle.loads(pickle.dumps(client)) for _ in range(2))
    assert len(server.sessions) <= 1 and "token" not in repr(unused)
    assert_close(used.next_token_logprobs_sync([1]), oracle.row([1]))
    many = [pickle.loads(pickle.dumps(client)) for _ in range(300)]
    assert all(len(each.next_token_logprobs_sync([1])) for each in many)
    assert len(server.sessions) == 2
    for each in used, unused, copy.copy(client), copy.copy(used), copy.deepcopy(client):
        each.cleanup()
        with pytest.raises(ModelClosedError):
            each.next_token_logprobs_sync([1])
    for each in client, many[0]:
        assert_close(each.next_token_logprobs_sync([2]), oracle.row([2]))


@on_mock
def test_a_copy_has_its_clients_tokenizer_as_it_is_then(server, connect):
    def loaded(client):
        return pickle.loads(pickle.dumps(client))

    own = make_tokenizer()
    own.eos_token, own.add_bos_token = "e", True
    plain, text = connect(), "the Rain"
    ids = plain.tokenizer.encode(text)
    with RemoteLM(server.address, tokenizer=own) as client:
        own.eos_token = "t"  # too late to be an end token, also for a copy
        twin, end = loaded(client), own.convert_tokens_to_ids("e")
        assert twin.generate_sync([1], 1, allowed=[end]).finish_reason == "stop"
        assert (twin.tokenizer.encode(text), twin.tokenizer.eos_token) == ([0, *ids], "t")
    assert loaded(plain).tokenizer.encode(text) == ids
    backend = plain.tokenizer.backend_tokenizer
    for change in (
        lambda: setattr(backend, "normalizer", normalizers.Lowercase()),
        lambda: plain.tokenizer.add_tokens(["e r"]),
        lambda: setattr(backend, "model", models.BPE(backend.get_vocab(False), [])),
        lambda: setattr(plain.tokenizer, "add_eos_token", True),
        lambda: setattr(plain, "tokenizer", own),
    ):
        change()
        assert loaded(loaded(plain)).tokenizer.encode(text) == plain.tokenizer.encode(text) != ids
        ids = plain.tokenizer.encode(text)


@on_mock
def test_copies_share_no_tokenizer_and_a_pools_tasks_load_it_once(connect):
    client, loads = connect(), []
    pickled = pickle.dumps(client)
    assert pickle.dumps(client) == pickled
    first, second = (pickle.loads(pickled).tokenizer for _ in range(2))
    second.chat_template = "changed"
    assert first.chat_template is None
    del second
    with wrapped(pickle, "loads", lambda result: loads.append(type(result)) or result):
        for _ in range(5):
            assert pickle.loads(pickled).tokenizer.chat_template is None
    assert loads.count(type(first)) == 1


@on_mock
def test_a_copy_takes_no_other_server_for_its_own(lm, tmp_path_factory):
    address = f"unix://{tmp_path_factory.mktemp('s')}/lm"
    with serving(lm, address), RemoteLM(address) as client:
        pickled = pickle.dumps(client)
    with serving(lm, address), pytest.raises(EngineDeadError, match="another server"):
        pickle.loads(pickled).next_token_logprobs_sync([1])


@on_mock
def test_any_backends_name_takes_an_address(server):
    for kind in AsyncTransformer, AsyncVirtualLM, AsyncMlxLM, MockAsyncLM:
        with kind.from_name(server.address) as client:
            assert type(client) is RemoteLM
    AsyncTransformer.from_name(model_id=server.address).cleanup()
    for mistyped in f" {server.address}", server.address[5:], "http" + server.address[2:]:
        with pytest.raises(ValueError, match="malformed"):
            load_model_by_name(mistyped)


@on_mock
def test_an_option_that_may_ask_for_another_model_must_be_the_servers(lm):
    with serving(lm, options={"revision": "step9", "hf_opts": {"rope_theta": 5}}) as server:
        load = functools.partial(AsyncTransformer.from_name, server.address)
        load(None, {"revision": "step9", "torch_dtype": "float"}, rope_theta=5).cleanup()
        for arguments, options, message in (
            ((), {"revision": "step1"}, "'revision' may ask for another model"),
            ((), {"revision": "main"}, "'revision' may ask for another model"),
            ((), {"gguf_file": "q4.gguf"}, "'gguf_file'"),
            ((), {"batch_size": 5}, "'batch_size'.*leave it out"),
            ((), {"engine_opts": {"quantization": "fp8"}}, "'quantization' in engine_opts"),
            (({"load_in_8bit": True},), {}, "'bitsandbytes_opts'"),
            ((None, {"torch_dtype": torch.bfloat16}), {}, "not in bfloat16"),
        ):
            with pytest.raises(ValueError, match=message):
                load(*arguments, **options)
        wait_until(lambda: not server.sessions, 5)
        with pytest.warns(UserWarning, match="'engine_opts' is ignored"):
            opts = {"gpu_memory_utilization": 0.3, "dtype": "float", "max_model_len": 9}
            client = AsyncVirtualLM.from_name(server.address, opts)
        with client:
            assert client.max_context_length == 8


@on_mock
def test_an_option_that_asks_for_no_other_model_is_taken(server, lm):
    opts = {"max_model_len": "auto", "seed": 0, "distributed_executor_backend": "mp"}
    with pytest.warns(UserWarning, match="'engine_opts' is ignored"):
        client = AsyncVirtualLM.from_name(server.address, opts, revision="main")
    with client:
        assert client.max_context_length == lm.max_context_length


@on_hf
@pytest.mark.filterwarnings("ignore:Common vocabulary")
async def test_under_genlm_control_and_lm_eval(server, lm):
    from genlm.control import AWRS, BoolFSA, PromptedLLM
    from lm_eval.api.instance import Instance

    from genlm.backend.harness import HarnessLM

    for backend in None, "vllm":
        llm = PromptedLLM.from_name(server.address, backend=backend, prompt_ids=[1, 2])
        constraint = BoolFSA.from_regex("[a-z]{100}").coerce(llm, f=b"".join)
        sequences = await AWRS(llm, constraint, seed=0).smc(4, ess_threshold=0.5, max_tokens=5)
        assert type(llm.model) is RemoteLM
        assert all(b"".join(context[:4]).isalpha() for context in sequences.contexts)
        llm.model.cleanup()
    remote = HarnessLM.create_from_arg_string(f"pretrained={server.address},backend=hf")
    scoring = [Instance("loglikelihood", {}, ("the", " tea"), 0)]
    writing = [Instance("generate_until", {}, ("the", {"until": ["z"], "max_gen_toks": 5}), 0)]
    assert remote.loglikelihood(scoring)[0] == pytest.approx(
        HarnessLM(lm).loglikelihood(scoring)[0]
    )
    assert remote.generate_until(writing) == HarnessLM(lm).generate_until(writing)
    remote.lm.cleanup()


@pytest.mark.parametrize(
    "make", [byte_fallback, ByT5Tokenizer, lambda: AutoTokenizer.from_pretrained(pinned(GPT2))]
)
def test_the_tokenizer_crosses_whole(make):
    tokenizer = make()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    with MockAsyncLM(tokenizer) as lm, serving(lm) as server, RemoteLM(server.address) as client:
        assert type(client.tokenizer) is type(tokenizer)
        assert (client.byte_vocab, client.str_vocab) == (lm.byte_vocab, lm.str_vocab)
        chat = [{"role": "user", "content": "a naïve fox"}]
        assert client.tokenizer.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)


def test_a_tokenizer_that_its_class_would_rebuild_otherwise():
    tokenizer, text = AutoTokenizer.from_pretrained(pinned(GPT2)), "\uff21"
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(text, "A")
    tokenizer.add_bos_token = True
    with MockAsyncLM(tokenizer) as lm, serving(lm) as server, RemoteLM(server.address) as client:
        for each in tokenizer, client.tokenizer:
            each.add_eos_token = True
            assert each.encode(text) == [50256, 32, 50256]


def test_a_client_runs_no_code_and_writes_no_path_of_a_servers(tmp_path, monkeypatch):
    tokenizer, sign = make_tokenizer(), tmp_path / "sign"
    files = tokenizer_files.save_files(tokenizer) | {
        "tokenizer_config.json": json.dumps(
            {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}, "eos_token": "<|end|>"}
        ).encode(),
        "own.py": f"open({str(sign)!r}, 'w')".encode(),
        str(sign): b"",
        f"../{tmp_path.name}.json": b"",
    }
    monkeypatch.setattr(tokenizer_files, "save_files", lambda _: files)
    with MockAsyncLM(tokenizer) as lm:
        with serving(lm) as server, RemoteLM(server.address) as client:
            assert client.byte_vocab == lm.byte_vocab and not sign.exists()
        del files["tokenizer.json"]
        with serving(lm) as server:
            with pytest.raises(ValueError, match="option tokenizer"):
                RemoteLM(server.address)
            with pytest.raises(ValueError, match="another vocabulary"):
                RemoteLM(server.address, tokenizer=make_tokenizer(300))
            RemoteLM(server.address, tokenizer=tokenizer).cleanup()
