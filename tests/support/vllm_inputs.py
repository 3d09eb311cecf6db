"""What every vLLM engine must do with soft prompts and images, with and without overlap."""

import contextlib

from . import assert_close, counted
from .input_traffic import SoftOracle, run_input_traffic, text
from .internals import audit, overlapping
from .vision import picture


async def exercise_soft_prompts(lm, oracles, rng, overlaps=True, rounds=2):
    """`oracles` are those of text, by adapter name."""
    soft, vectors = {}, {}
    for name, oracle in oracles.items():
        soft[name] = SoftOracle(oracle.model, vectors)
        soft[name].tolerance, soft[name].width = oracle.tolerance, oracle.width
    name, oracle = list(soft.items())[-1]
    prompts = [oracle.add(lm, length, seed) for seed, length in enumerate((5, 70))]
    context = text(rng, 2)
    for more in [], prompts[0][:1], prompts[0][3:4], [7], prompts[1]:  # in one request, if it can
        context = context + more
        assert_close(
            await lm.next_token_logprobs(context, name), oracle.row(context), oracle.tolerance
        )
    with overlapping(lm) if overlaps else contextlib.nullcontext():
        await run_input_traffic(lm, soft, prompts, rng, rounds, 6, longest=90)
    lm.remove_inputs(prompts[0] + prompts[1])
    audit(lm)


async def exercise_images(lm, oracle, rng, overlaps=True, rounds=3):
    """Returns two prompts that differ only in their image."""
    one, other = (oracle.add(lm, ["what is", picture(seed), "here"]) for seed in (0, 1))
    several = oracle.add(lm, [picture(2, 24, 32), "and", picture(0)], ["a"], [picture(3, 16, 16)])
    prompts = [one, other, several]
    await run_input_traffic(lm, {None: oracle}, prompts, rng, rounds, 6)
    with overlapping(lm) if overlaps else contextlib.nullcontext(), counted(lm) as used:
        made = await lm.generate(several, 5, allowed=sorted(set(text(rng, 9))), stop_ids=[])
        assert_close(made.logprobs, oracle.score(several, made.token_ids), oracle.tolerance)
        await run_input_traffic(lm, {None: oracle}, prompts, rng, rounds, 6)
    assert (used.guesses > used.guesses_wasted) == overlaps
    audit(lm)
    return one, other
