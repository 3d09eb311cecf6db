"""Rows follow the values that a hook reads from outside the model, and not those it records."""

import collections
import dataclasses
import enum
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn

from ..support import counted
from ..support.changes import CONTEXT, assert_follows
from ..support.models import build, serve
from ..support.probes import wrapped

SCALE = 1.0
shape = None  # a global with the name of an attribute that hooks read


@dataclasses.dataclass(slots=True)
class Settings:
    scale: float = 1.0


class Steerer:
    gain = 1.0

    def __init__(self):
        self.vector, self.calls = torch.linspace(-1, 1, 64).double(), 0
        self.settings, self.encoder = Settings(), nn.Linear(64, 64)

    @torch.no_grad()
    def steer(self, module, args, out):
        self.calls = self.calls + 1
        self.vector = self.vector.to(out)
        return out + self.gain * scaled(self.vector, self.settings) + self.encoder(out)


def scaled(vector, settings):
    return SCALE * settings.scale * vector


@pytest.fixture(scope="module")
def served():
    model = build().cpu()
    with serve(model) as lm:
        yield lm, model


def test_a_bound_objects_values(served, monkeypatch):
    steerer = Steerer()
    with served[1].model.layers[0].register_forward_hook(steerer.steer):
        for change in (
            lambda: steerer.vector.neg_(),
            lambda: setattr(steerer, "vector", steerer.vector.double().roll(9)),
            lambda: setattr(steerer, "gain", 2.0),
            lambda: setattr(steerer.settings, "scale", -1.0),
            lambda: steerer.encoder.weight.data.neg_(),
            lambda: monkeypatch.setitem(globals(), "SCALE", 0.0),
        ):
            assert_follows(*served, change)


def test_closures_arguments_and_a_modules_attributes(served):
    def steer(module, args, out, state):
        state["calls"] += 1
        vector = torch.from_numpy(array) + module.vectors["a"] + state.get("more", 0)
        return out + scale * vector

    def set_scale():
        nonlocal scale
        scale = -2

    scale, array, state = 1, np.linspace(-1, 1, 64, dtype="f4"), {"calls": 0}
    layer = served[1].model.layers[0]
    layer.vectors = {"a": torch.zeros(64)}
    with layer.register_forward_hook(functools.partial(steer, state=state)):
        for change in (
            set_scale,
            lambda: array[:9].fill(3),
            lambda: state.update(more=1),
            lambda: layer.vectors["a"].sub_(2),
        ):
            assert_follows(*served, change)


def test_a_choice_among_values_that_the_hook_names(served):
    def steer(module, args, out):
        return out + (1 if state["sign"] is sign.up else -1) * state["uses"][0]

    sign, options = enum.Enum("sign", "up down", module=__name__), [[1.0], [2.0]]
    state = {"first": options[0], "second": options[1], "uses": options[0], "sign": sign.up}
    with served[1].model.layers[0].register_forward_hook(steer):
        assert_follows(*served, lambda: state.update(sign=sign.down))
        assert_follows(*served, lambda: state.update(uses=options[1]))


def test_a_patchs_values(served):
    settings = types.SimpleNamespace(scale=1.0)
    with wrapped(type(served[1].model.layers[0].mlp), "forward", lambda h: h * settings.scale):
        assert_follows(*served, lambda: setattr(settings, "scale", -1.0))


def test_a_hook_that_returns_nothing_may_still_steer(served):
    def assigned(module, args, out):
        out[..., 0] = scale

    def added(module, args, out):
        out += scale

    def multiplied(module, args, out):
        torch.mul(out, scale, out=out)

    layer, scale = served[1].model.layers[0].mlp, 2.0

    def negate():
        nonlocal scale
        scale = -scale

    for hook in assigned, added, multiplied:
        with layer.register_forward_hook(hook):
            assert_follows(*served, negate)


def test_the_settings_of_a_hook_that_only_records_drop_nothing(served):
    def record(module, args, out):
        if step:
            seen.setdefault(step, []).append(out.detach().cpu())

    (lm, model), seen, step = served, {}, 0
    with model.model.layers[0].register_forward_hook(record):
        for step in range(3):
            lm.next_token_logprobs_sync(CONTEXT + [1] * step)
    assert [[each.shape[1] for each in seen[step]] for step in seen] == [[1], [1]]


def test_records_drop_nothing(served, monkeypatch):
    def record(module, args, out):
        nonlocal calls, rare
        calls = 1 + calls
        latest["out"], latest["length"] = out, out.shape[1]
        lists[module].append(out.mean().item())
        module.stats["calls"] += 1
        module.last = out
        module.sum += out.detach().sum()
        total.add_(out.detach().sum())
        if calls > 100:
            rare += 1
            late.append(out)

    lm, model = served
    calls, rare, latest, late = 0, 0, {}, []
    lists, total = collections.defaultdict(list), torch.zeros(())
    model.model.layers[0].stats = {"calls": 0}
    model.model.layers[0].sum = torch.zeros(())
    with model.model.layers[0].register_forward_hook(record):
        lm.next_token_logprobs_sync(CONTEXT)
        with counted(lm) as used:
            for length in range(1, 4):
                model(torch.tensor([CONTEXT]))
                calls, latest = 100, {}
                lists.clear(), total.zero_()
                monkeypatch.setitem(globals(), "shape", length)
                lm.next_token_logprobs_sync(CONTEXT + [1] * length)
                lm.next_token_logprobs_sync(CONTEXT)
                assert calls == 102
    assert used.tokens_computed == 6  # one for each call, since no rows are cached
