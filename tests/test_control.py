"""Our sampler for genlm-control, against exact enumeration and against their own sampler."""

import asyncio
import math
from collections import Counter

import numpy as np
import pytest
import torch
from genlm.control import EOS, SMC, BoolFSA, Potential, PromptedLLM, direct_token_sampler
from genlm.control.sampler import FixedLengthBoundary, MultiTokenUnitSampler, flatten_units

from genlm.backend.control import GrammarSampler
from genlm.backend.llm import CustomLM, Grammar

from .support import TOLERANCE, counted, make_tokenizer, save_adapter, tokens
from .support.grammars import END, spellings

pytestmark = pytest.mark.filterwarnings("ignore:Common vocabulary")

# After "t", the rest is forced, and has two spellings.
PATTERN, TEXTS = "at[at]?|tat", ["at", "ata", "att", "tat"]
END_NAME, BONUS = b"<|end|>", 1.2


class Skewed(CustomLM):
    """Nearly all its probability is on a few tokens, so that every spelling matters."""

    def __init__(self, **options):
        super().__init__(make_tokenizer(), **options)
        likely = [
            i for i, token in enumerate(self.byte_vocab) if token[:] in (b"a", b"t", b"at", b"\n")
        ]
        self.table = torch.randn(5, 500, generator=torch.Generator().manual_seed(1)) / 3
        self.table[:, [END, *likely]] += 9

    def compute_logits(self, contexts):
        return self.table[[sum(context) % 5 for context in contexts]]


class Longer(Potential):
    """A critic that makes up for the cost of each token. Its values for prefixes only guide."""

    async def prefix(self, context):
        return 0.8 * len(flatten_units(context))

    async def complete(self, context):
        return BONUS * len(flatten_units(context))


@pytest.fixture(scope="module")
def skewed():
    with Skewed() as lm:
        yield lm


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    torch.manual_seed(0)


def ours(llm):
    return GrammarSampler(llm, Grammar.regex(PATTERN))


def theirs(llm):
    return direct_token_sampler(llm * BoolFSA.from_regex(PATTERN).coerce(llm, f=b"".join))


def sequences_of(llm, texts):
    """Every spelling of the texts that holds no end token."""
    found = [ids for text in texts for ids in spellings(text.encode(), llm.model.byte_vocab)]
    return [llm.decode_tokens(ids) for ids in found if not {*ids} & {*llm.token_maps.eos_idxs}]


def enumerated(llm, texts, max_tokens=9):
    """The target's mass on each token sequence, from the model's table alone."""
    masses = {}
    for sequence in sequences_of(llm, texts):
        ids = [token.token_id for token in sequence]
        logits = llm.model.compute_logits([llm.prompt_ids + ids[:n] for n in range(len(ids) + 1)])
        rows = (logits / llm.temperature).softmax(1)
        mass = rows[range(len(ids)), ids].prod() * rows[-1, llm.token_maps.eos_idxs].sum()
        if len(ids) < max_tokens:
            masses[*sequence, EOS] = mass.item()
    return masses


async def assert_follows(sampler, llm, texts=TEXTS, max_tokens=9):
    """Check the posterior and the evidence of SMC with a critic, resampled at each step."""
    smc = SMC(sampler, Longer(llm.vocab))
    sequences = await smc(600, 1, max_tokens, resampling_method="systematic")
    masses = {
        sequence: mass * math.exp(BONUS * (len(sequence) - 1))
        for sequence, mass in enumerated(llm, texts, max_tokens).items()
    }
    total, found = sum(masses.values()), Counter()
    for context, weight in zip(sequences.contexts, sequences.normalized_weights, strict=True):
        found[*flatten_units(context),] += weight
    assert {sequence for sequence, weight in found.items() if weight} <= set(masses)
    assert sum(abs(found[sequence] - mass / total) for sequence, mass in masses.items()) / 2 < 0.12
    assert sequences.log_ml == pytest.approx(math.log(total), abs=0.2)


async def assert_weighs_as_theirs(llm, sampler):
    """Compare the weight of a draw and of an end, after each start of each spelling."""
    own = theirs(llm)
    starts = {(*each[:n],) for each in sequences_of(llm, TEXTS) for n in range(len(each) + 1)}

    async def compare(context):
        row = await own.target.logw_next(context)
        token, weight, logprob = await sampler.sample(context)
        actual = weight, weight + logprob, await sampler.logw_eos(context)
        expected = float(row.sum()), float(row[token]), float(row[EOS])
        assert actual == pytest.approx(expected, abs=TOLERANCE / min(llm.temperature, 1))

    await asyncio.gather(*(compare(list(start)) for start in sorted(starts)))


async def test_every_weight_is_that_of_their_exact_sampler(lm, rng):
    llm = PromptedLLM(lm, tokens(rng, 6))
    sampler = ours(llm)
    await assert_weighs_as_theirs(llm, sampler)
    llm.prompt_ids, llm.temperature = tokens(rng, 4), 0.6
    await assert_weighs_as_theirs(llm, sampler)


@pytest.mark.parametrize("backend", ["hf"])
async def test_it_draws_from_the_adapter(lm, tiny_model, tmp_path, rng):
    save_adapter(tiny_model, tmp_path, seed=1)
    lm.add_new_lora(tmp_path, "control")
    llm = PromptedLLM(lm, tokens(rng, 6), temperature=2, lora_name="control")
    await assert_weighs_as_theirs(llm, ours(llm))
    lm.remove_lora("control")


async def test_several_end_tokens_count_as_one(skewed):
    llm = PromptedLLM(skewed, [1], eos_byte_strings=[END_NAME, b"\n"], temperature=0.7)
    sampler = ours(llm)
    for sequence, mass in enumerated(llm, TEXTS).items():
        assert await sampler.target.score(sequence) == pytest.approx(math.log(mass), abs=1e-4)
    assert await sampler.target.prefix(llm.tokenize("tta")) == -math.inf
    assert await sampler.target.complete(llm.tokenize("a")) == -math.inf
    await assert_follows(sampler, llm)


@pytest.mark.parametrize("make", [ours, theirs])
@pytest.mark.parametrize(("max_tokens", "temperature"), [(9, 1), (3, 2)])
async def test_smc_with_a_critic_and_resampling(skewed, make, max_tokens, temperature):
    llm = PromptedLLM(skewed, [1], temperature=temperature)
    await assert_follows(make(llm), llm, max_tokens=max_tokens)


async def test_an_end_token_is_never_text(skewed):
    llm = PromptedLLM(skewed, [1], eos_byte_strings=[b"\n"])
    sampler = GrammarSampler(llm, Grammar.regex("t\n?|a\n|a\na|aa"))
    await assert_follows(sampler, llm, ["t", "aa"])
    assert await sampler.logw_eos(llm.tokenize("a")) == -math.inf


async def test_a_verdict_holds_also_at_max_tokens_and_in_units(skewed):
    llm = PromptedLLM(skewed, [2])
    sampler = GrammarSampler(llm, Grammar.regex(r"([at])\1"))
    assert await sampler.logw_eos(llm.tokenize("at")) == -math.inf
    units = MultiTokenUnitSampler(sampler, FixedLengthBoundary(2))
    await assert_follows(units, llm, ["aa", "tt"])


async def test_concurrent_runs_keep_their_own_prompts(skewed):
    llm = PromptedLLM(skewed)
    sampler = GrammarSampler(llm, Grammar.choice(["a"]))

    async def evidence(prompt):
        llm.prompt_ids = prompt
        return (await sampler.smc(2, 0.5, 9)).log_ml, math.log(*enumerated(llm, ["a"]).values())

    found, expected = zip(*await asyncio.gather(evidence([1]), evidence([2])), strict=True)
    assert found == pytest.approx(expected, abs=1e-4) and abs(found[0] - found[1]) > 0.01


@pytest.mark.parametrize("backend", ["hf"])
@pytest.mark.parametrize("temperature", [1, 0.5])
async def test_particles_share_one_step_for_each_token(lm, rng, temperature):
    llm = PromptedLLM(lm, tokens(rng, 6), temperature=temperature)
    sampler = GrammarSampler(llm, Grammar.regex("[0-9]{3}"))
    await sampler.smc(8, 0.5, 9)  # compiles the grammar
    llm.prompt_ids = tokens(rng, 6)
    with counted(lm) as used:
        await sampler.smc(8, 0.5, 9)
    assert used.forward_steps == 4 and used.tokens_computed <= 6 + 3 * 8


async def test_a_cancelled_draw_leaves_the_others_of_its_step(skewed):
    sampler = ours(PromptedLLM(skewed, [1]))
    first, second = (asyncio.create_task(sampler.sample([])) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    assert (await second)[0] in (b"a", b"at", b"t") and first.cancelled()


async def test_seeds(skewed):
    llm, grammar = PromptedLLM(skewed, [1]), Grammar.regex("[at]{6}")

    async def run(seed, global_seed):
        torch.manual_seed(global_seed)
        return (await GrammarSampler(llm, grammar, seed).smc(4, 0, 9)).contexts

    assert await run(1, 1) == await run(1, 2) != await run(2, 2)
    assert await run(None, 1) == await run(None, 1) != await run(None, 2)


async def test_what_it_cannot_do_exactly_is_refused(skewed):
    llm, grammar = PromptedLLM(skewed, [1]), Grammar.regex("[0-9]{4}")

    class Steered(PromptedLLM):
        pass

    for other in llm * llm, Steered(skewed):
        with pytest.raises(TypeError, match=r"plain PromptedLLM.*critic"):
            GrammarSampler(other, grammar)
    with pytest.raises(TypeError, match=r"must be a Grammar.*critic"):
        GrammarSampler(llm, BoolFSA.from_regex("a"))
    with pytest.raises(ValueError, match="draw cannot be used"):
        await GrammarSampler(llm, grammar).sample([], draw=max)
    with pytest.raises(ValueError, match="temperature must be above 0"):
        await GrammarSampler(llm.spawn(temperature=0), grammar).sample([])
    with pytest.raises(NotImplementedError, match="no rows"):
        await GrammarSampler(llm, grammar).target.logw_next([])
    with Skewed(max_context_length=3) as short, pytest.raises(ValueError, match="lower max_tokens"):
        await GrammarSampler(PromptedLLM(short, [1]), grammar).smc(2, 0.5, 9)
