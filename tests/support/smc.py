"""Checks `smc` on a real engine against plain forward passes."""

import math

import pytest
import torch

from genlm.backend import Grammar

from . import tokens
from .grammars import END
from .internals import audit


async def assert_smc_weighs_exactly(lm, oracle, rng, draft):
    """Each round ends in a resampling, so a stale or misplaced row would move the evidence."""
    prompt, allowed = tokens(rng, 30), [rng.randrange(1, 250), rng.randrange(250, 500)]
    tolerance = 20 * oracle.tolerance
    for proposer in None, draft:
        rounds = []

        def record(particles, rounds=rounds):
            rounds.append(particles)
            return [0] * len(particles)

        # The draws are uniform, so each token adds twice its logprob, and log 2.
        options = {"allowed": allowed, "power": 2, "temperature": 1e9, "resample_below": 1}
        posterior = await lm.smc(
            prompt, 6, 4, potential=record, every=2, draft=proposer, seed=0, **options
        )
        assert len(rounds) == len(posterior.ess) == 3
        for particles in rounds:
            gains = [oracle.score(prompt, each.token_ids)[-2:].sum().item() for each in particles]
            starts = torch.tensor([each.log_weight for each in particles])
            starts -= 2 * torch.tensor(gains) + 2 * math.log(2)
            assert starts.max() - starts.min() < tolerance
            assert particles is not rounds[0] or starts.abs().max() < tolerance

        grammar = Grammar.regex(r"it is [12]\. that is all")
        options = {"grammar": grammar, "temperature": 1e9, "stop_ids": END, "resample_below": 0}
        posterior = await lm.smc(prompt, 40, 4, draft=proposer, seed=0, **options)
        for particle in posterior.particles:
            assert grammar.accepts(particle.text) and particle.token_ids[-1] == END
            exact = oracle.score(prompt, particle.token_ids).sum().item() + math.log(2)
            assert particle.log_weight == pytest.approx(exact, abs=tolerance)
    audit(lm)
