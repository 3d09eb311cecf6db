"""Whatever happens during an update, the model is then all old, all new, or stopped."""

import asyncio
import itertools
import signal
import sys
import threading

import pytest
import torch

from genlm.backend import AsyncTransformer
from genlm.backend.llm import EngineDeadError
from genlm.backend.llm._calls import weight_updates as commit
from genlm.backend.llm._checkpoints.weights import layout

from ..support import Oracle
from ..support.internals import audit
from ..support.models import build, tokenizer
from ..support.updates import perturbed

CONTEXTS = [[5, 80, 17, 201, n] for n in range(4)]


@pytest.fixture(scope="module")
def versions():
    return [build(), perturbed(build())]


@pytest.fixture
def model(versions):
    with AsyncTransformer(build(), tokenizer()) as lm:
        lm.batch_next_token_logprobs_sync(CONTEXTS[:2])  # so that rows and KV are cached
        yield lm


def which(rows, versions):
    expected = [torch.stack([Oracle(each).row(c) for c in CONTEXTS]) for each in versions]
    (index,) = [i for i, each in enumerate(expected) if torch.allclose(rows, each, atol=1e-3)]
    return index


def served(lm, versions):
    return which(lm.batch_next_token_logprobs_sync(CONTEXTS), versions)


def half_way(monkeypatch, action):
    """Have the next update call `action` when it has written some of its weights."""
    weights = layout.NewWeights.__iter__

    def interrupted(self):
        monkeypatch.undo()
        for index, pair in enumerate(weights(self)):
            if index == 5:
                action()
            yield pair

    monkeypatch.setattr(layout.NewWeights, "__iter__", interrupted)


def join_updates():
    for thread in threading.enumerate():
        if thread.name == "genlm-update":
            thread.join()


def test_an_interrupt_at_each_line_of_the_callers(model, versions):
    def trace(frame, event, argument):
        if event == "line" and next(lines) == interrupt_at:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == commit.__file__ else None

    now, took_effect = 0, set()
    for interrupt_at in itertools.count():  # noqa: B007
        lines, before, earlier_trace = itertools.count(), now, sys.gettrace()
        try:
            sys.settrace(trace)
            model.update_weights(versions[1 - now].state_dict())
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier_trace)
        now = served(model, versions)
        took_effect.add(now != before)
        join_updates()
        assert served(model, versions) == now
    assert took_effect == {False, True}


@pytest.mark.parametrize("interrupts", [1, 2])
def test_ctrl_c_while_weights_are_written(model, versions, monkeypatch, interrupts):
    handled, returned = threading.Semaphore(0), threading.Event()

    def handler(*_):
        handled.release()
        raise KeyboardInterrupt

    def press():
        for _ in range(interrupts):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            handled.acquire()
            returned.wait(0.2)

    half_way(monkeypatch, press)
    source = {name: tensor.clone() for name, tensor in versions[1].state_dict().items()}
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.update_weights(source)
    finally:
        signal.signal(signal.SIGUSR1, before)
    if interrupts == 1:  # it has waited, so the user's own object is whole too
        assert torch.equal(model.model.lm_head.weight, versions[1].lm_head.weight)
    for tensor in source.values():
        tensor.zero_()
    returned.set()
    assert served(model, versions) == 1


def test_an_error_while_weights_are_written_stops_the_model(model, versions, monkeypatch):
    half_way(monkeypatch, lambda: int("the device has failed"))
    with pytest.raises(EngineDeadError, match="the device has failed"):
        model.update_weights(versions[1].state_dict())
    with pytest.raises(EngineDeadError, match="update of the weights"):
        model.next_token_logprobs_sync(CONTEXTS[0])


def test_a_folder_that_is_written_to_meanwhile(model, versions, monkeypatch, tmp_path):
    def overwrite():
        with open(tmp_path / "model.safetensors", "ab") as file:
            file.write(b"more")

    versions[1].save_pretrained(tmp_path)
    half_way(monkeypatch, overwrite)
    with pytest.raises(EngineDeadError, match="written to while it was being read"):
        model.update_weights(tmp_path)


async def test_a_call_made_while_weights_are_written_gets_the_new(model, versions, monkeypatch):
    writing, asked = threading.Event(), threading.Event()
    half_way(monkeypatch, lambda: (writing.set(), asked.wait()))
    update = asyncio.create_task(asyncio.to_thread(model.update_weights, versions[1].state_dict()))
    await asyncio.to_thread(writing.wait)
    call = asyncio.create_task(model.batch_next_token_logprobs(CONTEXTS))
    for _ in range(10):
        await asyncio.sleep(0)
    asked.set()
    assert which(await call, versions) == 1
    await update


@pytest.mark.timeout(120)  # it goes on until calls and updates have raced
async def test_calls_among_updates_from_two_threads_never_get_a_mix(model, versions):
    enough, updated = threading.Event(), []

    def update(index):
        while not enough.is_set():
            model.update_weights(versions[index].state_dict())
            updated.append(index)

    updates = asyncio.gather(*(asyncio.to_thread(update, index) for index in (0, 1)))
    raced = []  # the version that each call got, if an update ended while it was pending
    try:
        while min(raced.count(0), raced.count(1)) < 5 and not updates.done():
            await model.next_token_logprobs(CONTEXTS[0])  # so that a part of the batch is cached
            before = len(updated)
            rows = await model.batch_next_token_logprobs(CONTEXTS)
            overlapped, version = len(updated) > before, which(rows, versions)
            raced += [version] * overlapped
    finally:
        enough.set()
        await updates
    assert served(model, versions) in (0, 1)
    audit(model)
