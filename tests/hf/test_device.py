"""What would waste an accelerator's time, as far as it can be counted on any device."""

import sys
import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

from genlm.backend.llm._local import engine
from genlm.backend.llm._reduce import transfer
from genlm.backend.llm._schedule import steps
from genlm.backend.llm.hf._device import on_device

from ..support import counted, tokens
from ..support.internals import engine_of
from ..support.models import build, serve


class Waits(TorchFunctionMode):
    """Records the calls that would wait for an accelerator, and whether cuDNN could attend."""

    def __init__(self):
        super().__init__()
        self.waits, self.cudnn = [], set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        moves = name == "to" and any(isinstance(arg, str | torch.device) for arg in args)
        if name in ("item", "cpu", "tolist", "__bool__", "__int__", "__float__", "nonzero") or (
            moves and not kwargs.get("non_blocking") and calling_package() == "genlm"
        ):
            self.waits.append(name)
        if name == "scaled_dot_product_attention":
            self.cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return function(*args, **kwargs)


def calling_package():
    """The package of the code that called torch. A model's own moves stay on its device."""
    return sys._getframe(2).f_globals["__name__"].partition(".")[0]


@pytest.mark.parametrize("config", [{}, {"sliding_window": 20}])
def test_a_pass_waits_for_the_device_once_and_avoids_cudnn(config, rng, monkeypatch, device):
    mode, prompt, waits = Waits(), tokens(rng, 30), []
    with serve(build("mistral", **config).to(device)) as lm:
        monkeypatch.setattr(steps, "LOGITS_PER_CHUNK", 10 * 512)
        monkeypatch.setattr(steps, "LOGITS_PER_ACCELERATOR_CHUNK", 10 * 512)
        monkeypatch.setattr(engine, "wait_for", lambda d: waits.append(transfer.wait_for(d)))
        engine_of(lm).call(mode.__enter__)
        with counted(lm) as used:
            lm.batch_score_sync([(prompt, tokens(rng, 25)) for _ in range(3)])
        engine_of(lm).call(lambda: mode.__exit__(None, None, None))
    assert (used.forward_steps, len(waits), mode.waits, mode.cudnn) == (1, 1, [], {False})
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_thread_is_put_on_the_models_device(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for name in ("cpu", "mps:0", "cuda:1"):
        with on_device(torch.device(name)):
            pass
    assert chosen == [torch.device("cuda:1")]


def test_only_one_thread_at_a_time_works_on_mps():
    def enter(name):
        with transfer.exclusive(torch.device(name)):
            entered.append(name)

    entered, threads = [], [threading.Thread(target=enter, args=(n,)) for n in ("mps", "cuda")]
    with transfer.exclusive(torch.device("mps")):
        for thread in threads:
            thread.start()
        threads[1].join()
        assert entered == ["cuda"]
    threads[0].join()
    assert entered == ["cuda", "mps"]
