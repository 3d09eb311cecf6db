"""The store of images and soft prompts: what it takes, what it keeps, and what it lets go."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from genlm.backend import AsyncTransformer
from genlm.backend.llm._calls import input_checks, inputs
from genlm.backend.llm._checkpoints.adapter_sources import read_adapter
from genlm.backend.llm._inputs import FIRST_INPUT_ID

from ..support import assert_close, vision, with_lora
from ..support.internals import encoded_images, engine_of, loaded_inputs
from ..support.vision import picture

ROOM = 100_000  # bytes; an image takes 10,240


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    path = tmp_path_factory.mktemp("llava")
    return path, vision.save("llava", path)


@pytest.fixture
def oracle(llava):
    return llava[1]


@pytest.fixture
def lm(llava):
    with AsyncTransformer.from_name(llava[0], max_input_bytes=ROOM) as lm:
        yield lm


def only_inputs(ids):
    return [token for token in ids if token >= FIRST_INPUT_ID]


def test_embeddings_are_taken_as_people_have_them_and_copied(lm):
    values = torch.randn(3, 64).half().float()
    ids = lm.add_embeddings(given := values.clone())
    row = lm.next_token_logprobs_sync(ids)
    given.zero_()
    lm.clear_cache()
    assert_close(lm.next_token_logprobs_sync(ids), row)
    for same in [
        torch.nn.Parameter(values) * 1,
        values[None].half(),
        values.T.contiguous().T,
        values.flip(0).numpy()[::-1],
        values.numpy().astype(">f8"),
    ]:
        assert lm.add_embeddings(same) == ids


def test_bad_embeddings_are_refused(lm):
    loaded = loaded_inputs(lm)
    for given, error, message in [
        ([[0.0] * 64], TypeError, "tensor or array, not list"),
        (torch.nn.Embedding(2, 64), TypeError, "give its weight"),
        (torch.zeros(2, 64, dtype=torch.int64), TypeError, "floating-point"),
        (np.zeros((2, 64), complex), TypeError, "floating-point"),
        *[(torch.zeros(s), ValueError, r"\[positions, 64\]") for s in [64, (2, 63), (0, 64)]],
        (torch.zeros(2, 2, 64), ValueError, r"not \[2, 2, 64\]"),
        (torch.zeros(1, 64).expand(10**9, 64), ValueError, "max_context_length"),
        (torch.zeros(2, 64, device="meta"), ValueError, "meta"),
        (torch.full((2, 64), torch.nan), ValueError, "NaN"),
        (np.full((2, 64), 1e300), ValueError, "too large for the model's dtype, float32"),
    ]:
        with pytest.raises(error, match=message):
            lm.add_embeddings(given)
    assert not loaded()


def test_threads_that_add_one_image_encode_it_once(lm, oracle, monkeypatch):
    encoded, barrier = encoded_images(monkeypatch), threading.Barrier(4)

    def add(_):
        barrier.wait()
        return oracle.add(lm, [picture(0), "and", picture(0)])

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(add, range(4))
    assert others == [first] * 3 and len(encoded) == 1
    for _ in range(4):
        assert_close(lm.next_token_logprobs_sync(first), oracle.row(first))
        lm.remove_inputs(first)
    with pytest.raises(ValueError, match="removed"):
        lm.next_token_logprobs_sync(first)


def test_an_image_must_be_whole(lm, oracle):
    ids = only_inputs(oracle.add(lm, [picture(0), picture(1)]))
    one, other = ids[:16], ids[16:]
    broken = [one[1:], one[:-1], one[::-1], [*one[:8], 5, *one[8:]], one[:8] + other[8:], ids[:17]]
    for start in 0, 112, 120, 127, 128:  # around the end of a prefix
        for end in [], [5] * 130:
            for image in broken:
                with pytest.raises(ValueError, match="cut or out of order"):
                    lm.next_token_logprobs_sync([5] * start + image + end)
            lm.score_sync([5] * start + other + one + end, [])
    text = [5] * 10 + one + [5] * (lm.max_context_length - 26)
    with pytest.raises(ValueError, match="window would start inside an image"):
        lm.score_sync(text, [1, 2], stride=11)
    assert_close(lm.score_sync(text, [1, 2], stride=10)[1], oracle.row([*text[10:], 1])[2])


def test_a_step_does_not_read_the_prompt_again(lm, oracle, monkeypatch):
    prompt = [5] * 120 + oracle.add(lm, [picture(0)])
    lm.cache_kv(prompt)
    reads, read = [], input_checks.unpack
    monkeypatch.setattr(input_checks, "unpack", lambda ids: reads.append(ids) or read(ids))
    lm.batch_next_token_logprobs_sync([[*prompt, token] for token in range(8)])
    assert not reads


def test_a_full_store_refuses_before_it_encodes(lm, oracle, monkeypatch):
    encoded, loaded = encoded_images(monkeypatch), loaded_inputs(lm)
    prompts = [oracle.add(lm, [picture(seed)]) for seed in range(8)]
    with pytest.raises(ValueError, match=r"remove_inputs.* max_input_bytes is 100,000"):
        oracle.add(lm, [picture(0), picture(8), picture(9)])
    assert len(encoded) == len(loaded()) == 8
    stream = lm.stream_sync(prompts[0], 1)
    lm.remove_inputs(prompts[0])
    with pytest.raises(ValueError, match="10,240 are removed, but unfinished calls use them"):
        oracle.add(lm, [picture(8), picture(9)])
    stream.close()
    oracle.add(lm, [picture(8), picture(9)])
    assert len(loaded()) == 9


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_add_leaves_nothing_behind(lm, oracle, monkeypatch, error):
    loaded, kept = loaded_inputs(lm), oracle.add(lm, [picture(0)])
    load = engine_of(lm).load_inputs

    def fail(inputs):
        load(inputs)
        raise error

    monkeypatch.setattr(engine_of(lm), "load_inputs", fail)
    failures = []  # with their tracebacks
    for _ in range(2):
        with pytest.raises(error) as failure:
            oracle.add(lm, list(map(picture, range(8))))
        failures.append(failure.value)
    assert not any(map(str, failures))
    lm.remove_inputs(kept)
    assert not loaded()


async def test_a_cancelled_call_is_dropped_before_its_input(lm, monkeypatch):
    engine, events, ids = engine_of(lm), [], lm.add_embeddings(torch.randn(2, 64))
    for name in "drop", "unload_input":
        own = getattr(engine, name)
        monkeypatch.setattr(engine, name, lambda x, n=name, f=own: events.append(n) or f(x))
    task = asyncio.create_task(lm.generate(ids, 300, stop_ids=[]))
    while not lm.stats.forward_steps:
        await asyncio.sleep(0.001)
    engine.post((go := threading.Event()).wait)
    lm.remove_inputs(ids)
    task.cancel()
    await asyncio.wait([task])
    del task
    await asyncio.sleep(0)
    go.set()
    while len(events) < 2:
        await asyncio.sleep(0.001)
    assert events == ["drop", "unload_input"]


def test_ids_are_never_reused(lm, shared, monkeypatch):
    values = torch.randn(4, 64)
    theirs, ours = shared("hf").add_embeddings(values), lm.add_embeddings(values)
    with pytest.raises(ValueError, match="another model's"):
        lm.next_token_logprobs_sync(theirs)
    with pytest.raises(ValueError, match="another model's"):
        lm.remove_inputs(ours + theirs)
    monkeypatch.setattr(inputs._ids, "next", 2**31 - 4)
    last = lm.add_embeddings(-values)
    lm.batch_next_token_logprobs_sync([ours, last])
    with pytest.raises(ValueError, match="used up its ids"):
        lm.add_embeddings(values[:1])


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_a_failed_call_holds_no_input_until_the_next_collection(lm, oracle, is_blocking):
    loaded = loaded_inputs(lm)
    stream = lm.stream(oracle.add(lm, [picture(0)]), 1)
    lm._front.drop_images("the tower is new")
    gc.disable()
    try:
        with pytest.raises(ValueError, match="the tower is new"):
            next(stream) if is_blocking else await anext(stream)
        stream.close()
        await asyncio.sleep(0)  # the loop still holds the future that woke this task
        assert not loaded()
    finally:
        gc.enable()


def test_images_are_dropped_with_their_encoder(lm, oracle):
    loaded, soft = loaded_inputs(lm), lm.add_embeddings(torch.randn(2, 64))
    prompt = oracle.add(lm, [picture(0)])
    lm.next_token_logprobs_sync(prompt)
    stream = lm.stream_sync(prompt, 1)
    lm._front.drop_images("the tower is new")
    for call in lambda: lm.next_token_logprobs_sync(prompt), stream.__next__:
        with pytest.raises(ValueError, match="dropped because the tower is new; add it again"):
            call()
    stream.close()
    lm.next_token_logprobs_sync(soft)
    again = oracle.add(lm, [picture(0)])
    lm.remove_inputs(prompt + soft)
    assert_close(lm.next_token_logprobs_sync(again), oracle.row(again))
    assert [list(ids) for ids in loaded()] == [only_inputs(again)]


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_adapter_of_the_vision_tower_reads_no_image(lm, oracle, is_saved, tmp_path):
    model = with_lora(vision.make_model(*vision.FAMILIES["llava"]), target_modules=["q_proj"])

    def register():
        model.save_pretrained(tmp_path)
        lm.add_new_lora(tmp_path if is_saved else model, "both")

    register()
    prompt = oracle.add(lm, [picture(0)])
    lm.next_token_logprobs_sync(lm.add_embeddings(torch.randn(2, 64)), "both")
    with pytest.raises(ValueError, match="has weights for the vision encoder"):
        lm.next_token_logprobs_sync(prompt, "both")
    for name, weight in model.named_parameters():
        if "vision" in name and "lora_B" in name:
            weight.data.zero_()
    register()
    adapted = vision.VisionOracle(model, oracle.processor)
    adapted.learn(prompt, [picture(0)])
    assert_close(lm.next_token_logprobs_sync(prompt, "both"), adapted.row(prompt))


def test_a_projector_of_any_name_counts_as_the_tower(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    for layer, is_for_images in [
        ("model.connector.modality_projection.proj", True),
        ("visual.merger.mlp.0", True),
        ("model.text_model.layers.0.mlp.up_proj", False),
        ("model.layers.0.mlp.up_proj", False),
        ("lm_head", False),
    ]:
        weights = {f"base_model.model.{layer}.lora_B.weight": torch.ones(1)}
        save_file(weights, tmp_path / "adapter_model.safetensors")
        assert read_adapter(tmp_path).adapts_images == is_for_images
