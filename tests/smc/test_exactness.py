"""`smc` against exact enumeration on a tiny model."""

import asyncio
import math
import re
from collections import Counter

import numpy as np
import pytest

from genlm.backend import Grammar

from ..support.bigram import Bigram, flattened, probability

# "10" has two spellings, and nothing can follow "4".
TABLE = {
    "?": {"1": 0.3, "10": 0.1, "2": 0.3, "3": 0.1, "4": 0.05, ".": 0.1, "$": 0.05},
    "1": {"0": 0.4, "1": 0.1, "2": 0.1, ".": 0.1, "$": 0.3},
    "2": {"0": 0.1, "1": 0.1, "3": 0.5, "4": 0.1, ".": 0.1, "$": 0.1},
    "3": {"0": 0.6, ".": 0.4},
    "4": {},
    "0": {"1": 0.1, "2": 0.2, ".": 0.1, "$": 0.6},
    "10": {"2": 0.3, ".": 0.2, "$": 0.5},
    ".": {"1": 0.5, "2": 0.1, "$": 0.4},
    "$": {"2": 0.9, "$": 0.1},
}
FORCING = r"10?|23\.1|3\.|24"  # a forced run in the middle, one at the end, and a dead end
JUDGED = r"[12]+0?(?<!1)"  # no mask follows a look-behind


def score(text, is_finished):
    """Unfinished texts get values that point the wrong way."""
    if not is_finished:
        return 0.7 * text.count("1") - 0.5
    return -math.inf if text == "10" else 0.6 * text.count("2") - 0.4 * text.count("1") + 0.3


def potential(particles):
    return [score(each.text, each.finish_reason is not None) for each in particles]


async def async_potential(particles):
    await asyncio.sleep(0)
    return potential(particles)


CASES = {
    "plain": {},
    "temperature and bias": {"temperature": 1.5, "logit_bias": {"2": 1.0, "$": -0.5}},
    "allowed": {"allowed": ["1", "2", "3", "10", "$"]},
    "power": {"power": 2},
    "power, stop strings": {"power": 1.5, "stop": ["3.", "02"], "stop_ids": []},
    "power, context limit": {"power": 2, "max_tokens": 9, "limit": 2},
    "forced runs": {"pattern": FORCING, "max_tokens": 5},
    "forced runs, power": {"pattern": FORCING, "max_tokens": 5, "power": 2},
    "grammar cut short": {"pattern": "[12]+0?", "every": 2},
    "grammar at the context limit": {"pattern": "[12]+0?", "max_tokens": 9, "limit": 2},
    "verdict, stop string": {"pattern": JUDGED, "stop": ["."]},
    "final potential": {"potential": potential, "power": 1.5},
    "potential at each token": {"potential": async_potential, "every": 1},
    "potential at a string": {"potential": potential, "every": ".", "stop": ["23"]},
    "potential in a forced run": {
        "potential": potential,
        "every": "3",
        "pattern": r"1|10|3\.10?",
        "max_tokens": 5,
        "allowed": ["0", "1", "3", ".", "$"],
    },
    "draft": {"draft": True, "every": 2},
    "draft, power, stop string": {"draft": True, "every": 1, "power": 2, "stop": ["3."]},
    "draft, everything": {
        "draft": True,
        "every": ".",
        "pattern": FORCING,
        "max_tokens": 5,
        "power": 1.5,
        "potential": potential,
    },
}


def enumerate_target(
    max_tokens=3, limit=99, pattern=None, stop=(), stop_ids="$", allowed=TABLE, power=1, **others
):
    """The text and the mass of each sequence of pieces that has any."""
    found = {}

    def visit(pieces):
        content = "".join(pieces)
        cuts = [content.index(each) for each in stop if each in content]
        cuts += [len(content) - 1] if pieces and pieces[-1] in stop_ids else []
        if not cuts and len(pieces) < min(max_tokens, limit):
            for piece in TABLE[pieces[-1] if pieces else "?"].keys() & allowed:
                visit((*pieces, piece))
            return
        text = content[: min(cuts)] if cuts else content.replace("$", "<|end|>")
        if pattern is None or (cuts and re.fullmatch(pattern, text)):
            factor = math.exp(score(text, True)) if "potential" in others else 1
            found[pieces] = text, probability(pieces, TABLE) ** power * factor

    visit(())
    return {pieces: each for pieces, each in found.items() if each[1]}


@pytest.fixture(scope="module")
def models():
    with (
        Bigram(TABLE) as model,
        Bigram(TABLE, max_context_length=2) as short,
        Bigram(flattened(TABLE)) as draft,
    ):
        yield model, short, draft


def run(models, runs, particles, max_tokens=3, limit=None, pattern=None, **options):
    model, short, draft = models
    if "allowed" in options:
        options["allowed"] = model.encode(options["allowed"])
    if "logit_bias" in options:
        options["logit_bias"] = {model.ids[p]: bias for p, bias in options["logit_bias"].items()}
    options |= {
        "draft": options.get("draft") and draft,
        "grammar": pattern and Grammar.regex(pattern),
    }
    prompts = [model.encode("?")] * runs
    return (short if limit else model).batch_smc_sync(
        prompts, max_tokens, particles, seed=0, **options
    )


def distance(found, exact):
    """The total variation, relative to the exact mass."""
    assert {key for key, mass in found.items() if mass} <= exact.keys()
    return sum(abs(found.get(key, 0) - exact[key]) for key in exact) / 2 / sum(exact.values())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_many_particles_give_the_posterior_and_the_evidence(models, case):
    exact = Counter()
    for text, mass in enumerate_target(**case).values():
        exact[text] += mass
    (posterior,) = run(models, 1, 1500, resample_below=0.9, **case)
    shares = {text: mass / exact.total() for text, mass in exact.items()}
    assert distance(posterior.probabilities, shares) < 0.03 + 0.012 * math.sqrt(len(exact))
    assert posterior.log_evidence == pytest.approx(math.log(exact.total()), abs=0.1)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_three_particles_give_each_sequences_mass_on_average(models, case):
    exact = {pieces: mass for pieces, (_, mass) in enumerate_target(**case).items()}
    posteriors, found = run(models, 400, 3, resample_below=0.9, **case), Counter()
    for posterior in posteriors:
        for particle in posterior.particles:
            found[models[0].pieces(particle.token_ids)] += math.exp(particle.log_weight) / 3 / 400
    assert distance(found, exact) < 0.13
    evidence = np.exp([posterior.log_evidence for posterior in posteriors])
    error = evidence.std() / math.sqrt(400)
    assert abs(evidence.mean() - sum(exact.values())) < 3.5 * error < 0.2 * evidence.mean()


@pytest.mark.parametrize("has_draft", [False, True])
def test_without_resampling_a_weight_is_the_target_over_the_proposal(models, has_draft):
    case = {"power": 2, "temperature": 0.8, "potential": potential, "every": 1}
    exact, table = enumerate_target(**case), flattened(TABLE) if has_draft else TABLE
    tempered = {
        last: {p: q**1.25 / sum(r**1.25 for r in row.values()) for p, q in row.items()}
        for last, row in table.items()
    }
    (posterior,) = run(models, 1, 100, resample_below=0, draft=has_draft or None, **case)
    assert len(posterior.probabilities) > 10
    for particle in posterior.particles:
        pieces = models[0].pieces(particle.token_ids)
        text, mass = exact.get(pieces, (particle.text, 0))
        assert particle.text == text
        assert (particle.finish_reason == "dead") == bool(particle.why_dead) == (not mass)
        weight = mass / probability(pieces, tempered)
        assert math.exp(particle.log_weight) == pytest.approx(weight, rel=1e-4)


def test_resampling_is_systematic_and_offspring_draw_independently():
    def by_first_token(particles):
        return [particle.token_ids[0] / 20 for particle in particles]

    with Bigram() as uniform:
        uniform.table[:] = 1
        options = {"potential": by_first_token, "every": 3, "stop_ids": [], "seed": 0}
        before = uniform.smc_sync([1], 3, 100, **options)
        after = uniform.smc_sync([1], 6, 100, **options)
        unmoved = uniform.smc_sync([1], 6, 100, resample_below=before.ess[0] / 101, **options)
    weights = {tuple(each.token_ids): math.exp(each.log_weight) for each in before.particles}
    total, offspring = (
        sum(weights.values()),
        Counter(tuple(p.token_ids[:3]) for p in after.particles),
    )
    assert all(abs(offspring[ids] - 100 * weight / total) < 1 for ids, weight in weights.items())
    assert len({tuple(each.token_ids) for each in after.particles}) == 100 > 3 * len(offspring)
    assert after.ess == pytest.approx([total**2 / sum(w * w for w in weights.values()), 100])
    assert after.log_evidence == pytest.approx(before.log_evidence)
    assert unmoved.ess == pytest.approx(before.ess * 2)
