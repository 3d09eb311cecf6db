"""The samplers and weights that we publish, against exact enumeration on a tiny model."""

import ast
import itertools
import math
import re
import runpy
from collections import Counter

import numpy as np
import pytest
import torch

from .support.bigram import Bigram, probability
from .support.pages import ROOT, blocks


@pytest.fixture(scope="module")
def bigram():
    with Bigram() as lm:
        yield lm


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """The samplers give no seeds, so seed the generators that they fall back on."""
    make, shared = np.random.default_rng, np.random.default_rng(0)
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: make(shared if seed is None else seed)
    )
    np.random.seed(0)
    torch.manual_seed(0)


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["smc"]


def texts(length, pieces="0123.$"):
    return list(map("".join, itertools.product(pieces, repeat=length)))


def totals(found, weights):
    total = Counter()
    for text, weight in zip(found, weights, strict=True):
        total[text] += float(weight)
    return total


def assert_follows(found, exact, tolerance=0.04):
    """Both map texts to weights. The tolerance is on the total variation distance."""
    assert all(exact.get(text) for text, weight in found.items() if weight)
    ours, right = (np.array([each.get(text, 0) for text in exact]) for each in (found, exact))
    assert abs(ours / ours.sum() - right / right.sum()).sum() / 2 < tolerance


async def test_constrained_smc(bigram):
    smc = example("constrained_smc")
    found, weights = await smc(bigram, bigram.encode("?"), bigram.encode("123$"), 3000, 3)
    exact = {text: probability(text) for text in texts(3, "123$")}
    assert_follows(totals(map(bigram.decode, found), weights), exact, 0.07)


@pytest.mark.filterwarnings("ignore:Common vocabulary")
async def test_with_genlm_control(bigram):
    found = await example("with_genlm_control")(bigram, "?", "(1|2|10)", 500)
    assert_follows(found, {text: probability(f"{text}$") for text in ("1", "2", "10")}, 0.08)


async def test_beam_search(bigram):
    page = ast.parse(blocks("docs/samplers.md", "python")[0])
    page.body.pop()  # the part that loads gpt2
    exec(compile(page, "samplers.md", "exec"), names := {})
    for steps in (2, 3):
        found = await names["beam_search"](bigram, bigram.encode("?"), 36, steps)
        assert bigram.decode(found[1:]) == max(texts(steps), key=probability)
    greedy = await names["beam_search"](bigram, bigram.encode("?"), 1, 2)
    assert bigram.decode(greedy[1:]) == "1$" != max(texts(2), key=probability)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, ".."),
        ({"temperature": 3}, ".."),
        ({"top_k": 2}, r"1[0$]|2[0$]"),
        ({"min_p": 0.5, "temperature": 2}, r"1[02$]|2[01$]"),
        ({"top_p": 0.7}, r"1[0$]|2[0$]"),
    ],
)
def test_weights_give_the_models_probabilities_of_what_is_kept(bigram, settings, kept):
    """The weights are not normalised here, so their mean is checked too."""
    settings = {"allowed": bigram.encode("012$"), **settings}
    exact = {text: probability(text) for text in texts(2, "012$") if re.fullmatch(kept, text)}
    prompts = [bigram.encode("?")] * 2000
    firsts = bigram.batch_sample_next_sync(prompts, **settings)
    seconds = bigram.batch_sample_next_sync([[first.token_id] for first in firsts], **settings)
    by_draws = [
        ([a.token_id, b.token_id], a.log_weight + b.log_weight)
        for a, b in zip(firsts, seconds, strict=True)
    ]
    by_rollouts = [
        (rollout.token_ids, (rollout.logprobs - rollout.proposal_logprobs).sum())
        for rollout in bigram.batch_generate_sync(prompts, 2, stop_ids=[], **settings)
    ]
    for particles in (by_draws, by_rollouts):
        ids, log_weights = zip(*particles, strict=True)
        found = totals(map(bigram.decode, ids), map(math.exp, log_weights))
        assert_follows(found, exact, 0.06)
        assert found.total() / len(prompts) == pytest.approx(sum(exact.values()), rel=0.08)
