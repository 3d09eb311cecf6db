"""`smc` on every backend."""

import pytest

from genlm.backend import load_model_by_name
from genlm.backend.llm import BackendError

from ..support import counted, load_plain, save_adapter, save_tiny_model, tokens
from ..support.backends import with_kv, with_weights
from ..support.smc import assert_smc_weighs_exactly


async def test_weights_are_exact_in_each_round(lm, oracle, shared, rng):
    await assert_smc_weighs_exactly(lm, oracle, rng, draft=shared("hf"))


@with_kv
async def test_a_round_takes_one_step_and_one_token_for_each_particle(lm, rng):
    with counted(lm) as used:
        posterior = await lm.smc(tokens(rng, 20), 6, 5, power=3, stop_ids=[], resample_below=1)
    ahead = bool(used.guesses)  # an engine that runs ahead also starts on the last tokens
    assert len(posterior.ess) == 6 <= used.forward_steps <= 6 + ahead
    assert used.tokens_computed <= 20 + 5 * (5 + ahead)
    # With equal weights nothing can be resampled, so there are no rounds.
    assert (await lm.smc(tokens(rng, 20), 6, 5, stop_ids=[])).ess == [pytest.approx(5)]


@with_weights
async def test_the_base_model_drafts_for_an_adapter(lm, tiny_model, tiny_oracle, tmp_path, rng):
    adapted, prompt = save_adapter(tiny_model, tmp_path, seed=1), tokens(rng, 9)
    lm.add_new_lora(tmp_path, "smc")
    try:
        posterior = await lm.smc(prompt, 4, 2, draft=lm, lora_name="smc", seed=0)
    finally:
        lm.remove_lora("smc")
    for particle in posterior.particles:
        ours, drafts = (o.score(prompt, particle.token_ids).sum() for o in (adapted, tiny_oracle))
        assert particle.log_weight == pytest.approx((ours - drafts).item(), abs=0.01)


@pytest.mark.parametrize("backend", ["hf", "remote"])
def test_new_weights_end_a_run_that_they_would_split(lm, tiny_model):
    def update(particles):
        lm.update_weights(load_plain(tiny_model).state_dict())
        return [0] * len(particles)

    with pytest.raises(BackendError, match="updated during smc"):
        lm.smc_sync([1], 2, 2, potential=update, every=1, stop_ids=[])


@pytest.mark.parametrize("backend", ["hf"])
def test_a_network_that_lacks_tokens_as_the_draft_and_as_the_model(lm, tmp_path):
    with load_model_by_name(save_tiny_model(tmp_path, vocab_size=400), "hf") as small:
        with pytest.raises(ValueError, match=r"the draft gives no probability to token 4\d\d"):
            lm.smc_sync([1], 2, draft=small)
        with pytest.raises(ValueError, match="the draft cannot read the prompt"):
            lm.smc_sync([450], 2, draft=small)
        assert lm.smc_sync([1], 2, draft=small, allowed=range(400)).probabilities
        particles = small.smc_sync([1], 3, draft=lm, seed=0).particles
        dead = [particle.finish_reason == "dead" for particle in particles]
        assert any(dead) and dead == [max(particle.token_ids) >= 400 for particle in particles]
