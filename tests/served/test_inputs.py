"""Images and soft prompts through a server: whose they are, and what a client may send."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

from genlm.backend import AsyncTransformer, RemoteLM
from genlm.backend.llm._images.encoder import ImageEncoder
from genlm.backend.llm._reduce.ops import ROW, Generate, Score
from genlm.backend.llm._served import inputs, remote_inputs
from genlm.backend.llm._served.protocol import ImagePrompt, Pin, Pixels, Request, decode_reply
from genlm.backend.llm._tokens import pack, unpack
from genlm.backend.llm._wire import encode

from ..support import assert_close, vision, with_lora
from ..support.batches import submit, wire_query
from ..support.engines import wait_until
from ..support.internals import audit, engine_of, loaded_inputs
from ..support.serving import raw_client, serving
from ..support.vision import picture

NOT_HELD = "another model's or client's"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    oracle = vision.save("qwen2_vl", path := tmp_path_factory.mktemp("qwen"))
    with AsyncTransformer.from_name(path, max_input_bytes=400_000) as lm:
        yield lm, oracle, loaded_inputs(lm)


@pytest.fixture
def oracle(qwen):
    return qwen[1]


@pytest.fixture
def server(qwen):
    """Its clients must leave no input behind."""
    lm, _, loaded = qwen
    with serving(lm) as server:
        yield server
        wait_until(lambda: not loaded(), 5)
    audit(lm)


@pytest.fixture
def client(server):
    with RemoteLM(server.address, share_adapters=True) as client:
        yield client


@pytest.fixture
def paused_encoder(monkeypatch):
    has_begun, go_on, encode = threading.Event(), threading.Event(), ImageEncoder.encode
    monkeypatch.setattr(
        ImageEncoder, "encode", lambda *args: (has_begun.set(), go_on.wait(20), encode(*args))[2]
    )
    yield has_begun, go_on
    go_on.set()


def test_images_cross_upright_and_in_pieces(client, oracle, monkeypatch):
    monkeypatch.setattr(remote_inputs, "PIECE_BYTES", 1000)
    turned = picture(0).convert("RGBA")
    turned.getexif()[0x0112] = 6
    text, images = oracle.text([turned, "and", picture(1).convert("P")])
    oracle.learn(prompt := client.add_images(text, images), list(map(load_image, images)))
    assert_close(client.next_token_logprobs_sync(prompt), oracle.row(prompt))
    with pytest.raises(ValueError, match="cut or out of order"):
        client.next_token_logprobs_sync(prompt[:8])
    with pytest.raises(ValueError, match="stride"):
        client.score_sync(prompt, [5] * (client.max_context_length - len(prompt) + 8), stride=8)
    smaller = {"shortest_edge": 64, "longest_edge": 256}
    text, images = oracle.text([picture(0)])
    assert len(client.add_images(text, images, size=smaller)) < len(client.add_images(text, images))


def test_a_call_keeps_its_adapter_with_its_images(client, oracle):
    model = vision.make_model(*vision.FAMILIES["qwen2_vl"])
    adapted = vision.VisionOracle(with_lora(model, target_modules=["q_proj"]), oracle.processor)
    client.add_new_lora(adapted.model, "text")
    prompt = adapted.add(client, [picture(0)])
    assert_close(client.next_token_logprobs_sync(prompt, "text"), adapted.row(prompt))
    client.remove_lora("text")


def test_inputs_belong_to_a_client_and_its_copies(server, client, oracle):
    prompt = oracle.add(client, [picture(0)])
    row, long = client.next_token_logprobs_sync(prompt), prompt + [5] * 130
    with RemoteLM(server.address, share_adapters=True) as other:
        for call in other.next_token_logprobs_sync, other.remove_inputs:
            for context in prompt, long:
                with pytest.raises(ValueError, match=NOT_HELD):
                    call(context)
        assert oracle.add(other, [picture(0)]) != prompt
    twin = pickle.loads(pickle.dumps(client))
    assert_close(twin.next_token_logprobs_sync(prompt), row)
    copy.copy(client).remove_inputs(prompt)
    with pytest.raises(ValueError, match=NOT_HELD):
        client.next_token_logprobs_sync(prompt)
    engine_of(twin).close()


def test_a_client_fills_only_its_share(server, client):
    values = torch.randn(3, 200, 64)
    ids = client.add_embeddings(values[0])
    with pytest.raises(ValueError, match="of which a client may fill 100,000"):
        client.add_embeddings(values[1])
    with RemoteLM(server.address) as other:
        other.add_embeddings(values[1])
    client.cache_kv(ids)
    client.remove_inputs(ids)
    client.add_embeddings(values[2])


def test_steps_go_on_while_an_image_is_encoded(
    qwen, server, client, oracle, paused_encoder, monkeypatch
):
    (has_begun, go_on), unloaded = paused_encoder, []
    engine = engine_of(qwen[0])
    unload = engine.unload_input
    monkeypatch.setattr(engine, "unload_input", lambda ids: unloaded.append(unload(ids)))
    with ThreadPoolExecutor(1) as pool, RemoteLM(server.address) as other:
        adding = pool.submit(oracle.add, client, [picture(0)])
        has_begun.wait()
        for each in other, client:
            each.generate_sync([1], 2)
        other.add_embeddings(torch.ones(1, 64))
        assert not adding.done()
        client.cleanup()
        wait_until(lambda: len(server.sessions) == 1, 5)
        go_on.set()
        wait_until(lambda: unloaded, 5)


def test_an_interrupted_add_is_undone(qwen, client, oracle, monkeypatch):
    engine = engine_of(client)
    request = engine.request

    def interrupted(action, **arguments):
        if request(action, **arguments):
            raise KeyboardInterrupt

    monkeypatch.setattr(engine, "request", interrupted)
    with pytest.raises(KeyboardInterrupt):
        oracle.add(client, [picture(0)])
    wait_until(lambda: not qwen[2](), 5)


def test_a_client_refuses_what_is_past_the_limits(client, oracle):
    text, images = oracle.text([picture(0)])
    for given, options, message in [
        ([Image.new("1", (9000, 9000))], {}, "the limit is 67,108,864"),
        (images * 1025, {}, "1024 images"),
        (images * 2, {}, "marks 1 images"),
        (images, {"size": {"shortest_edge": 10**9, "longest_edge": 10**9}}, "within its own"),
        (images, {"patch_size": 1}, "does not take patch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            client.add_images(text, given, **options)


def test_the_server_checks_all_again(server, monkeypatch):
    def ask(message):
        raw.send(message)
        answers = decode_reply(raw.recv(10)).answers
        return str(answers.errors[1]) if answers.errors else bytes(answers.values[0])

    def add(action, content):
        ask(encode(Request(1, "upload_input", data=content)))
        return ask(encode(Request(1, action)))

    def images(*size):
        prompt = ImagePrompt("<image>", [Pixels(*size, memoryview(b"abc"))], b"{}")
        return msgspec.msgpack.encode(prompt)

    monkeypatch.setattr(inputs, "MAX_INPUT", 1000)
    with raw_client(server) as raw:
        assert "at most 67,108,864 pixels" in add("add_images", images(10**6, 10**6))
        for content in images(2, 2), images(-1, -1), b"\x89PNG":
            assert "malformed" in add("add_images", content)
        assert "malformed" in add("add_embeddings", bytes(255))
        assert "NaN" in add("add_embeddings", b"\xff" * 256)
        assert "has over" in ask(encode(Request(1, "upload_input", data=bytes(1001))))
        (own,) = unpack(add("add_embeddings", bytes(256))).tolist()
        raw.send(submit([], pins={1: Pin(None, [(own, own + 1)])}))
        for pin, ids, op, message in [
            (0, [own], ROW, NOT_HELD),
            (1, [own + 1], ROW, NOT_HELD),
            (1, [own, 500], ROW, "out of range"),
            (1, [own], Score(pack([own])), "continuation is out of range"),
            (1, [1, own], Generate(1, 0, 1, 0, None, 1, b"", (), so_far=1), "so_far holds"),
        ]:
            query = wire_query(1, ids, op)
            query.adapter_id = pin
            assert message in ask(submit([query]))


@pytest.mark.parametrize("backend", ["mock"])
def test_a_server_of_text_says_so(lm):
    refused = pytest.raises(ValueError, match="mock backend reads only text")
    with serving(lm) as server, RemoteLM(server.address) as client, refused:
        client.add_images("<image>", [picture(0)])
