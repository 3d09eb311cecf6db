"""Seeded traffic that mixes everything a sampler does, checked against the oracle."""

import asyncio
import functools

from . import support
from .support import tokens


def next_context(rng, known, longest):
    """An extension, fork, backtrack, repeat or stranger. Lengths cluster at block edges."""
    parent = rng.choice(known[-12:])
    kind = rng.choice(["extend"] * 4 + ["leap", "edge", "backtrack", "branch", "repeat", "new"])
    cut = rng.randint(1, len(parent))
    context = {
        "extend": parent + tokens(rng, 1),
        "leap": parent + tokens(rng, rng.randint(2, 40)),
        "edge": parent + tokens(rng, (rng.randint(-1, 1) - len(parent)) % 32),
        "backtrack": parent[:cut],
        "branch": parent[:cut] + tokens(rng, rng.randint(1, 3)),
        "repeat": parent,
        "new": tokens(rng, rng.randint(1, 70)),
    }[kind]
    return context[:longest]


async def check_one(lm, oracle, rng, context, lora_name=None):
    """Ask one question of a random kind about the context."""
    assert_close = functools.partial(support.assert_close, tolerance=oracle.tolerance)
    kind = rng.choice(["row"] * 4 + ["score", "top", "chosen", "draw", "prefixes"])
    ids = tokens(rng, 5)
    cut = rng.randint(1, len(context))
    if kind == "row":
        assert_close(await lm.next_token_logprobs(context, lora_name), oracle.row(context))
    elif kind == "score":
        pair = context[:cut], context[cut:] + ids[:1]
        assert_close(await lm.score(*pair, lora_name), oracle.score(*pair))
    elif kind == "top":
        top = await lm.top_logprobs(context, 4, lora_name)
        assert_close(top.logprobs, oracle.row(context).topk(4).values)
    elif kind == "chosen":
        assert_close(await lm.token_logprobs(context, ids, lora_name), oracle.row(context)[ids])
    elif kind == "draw":
        drawn = await lm.sample_next(context, ids, lora_name=lora_name)
        assert drawn.token_id in ids
        assert_close(drawn.logprob + drawn.log_mass, oracle.row(context)[drawn.token_id])
    else:
        prefixes = [context[:n] for n in range(cut, len(context) + 1)]
        rows = await lm.batch_next_token_logprobs(prefixes, lora_name)
        assert_close(rows, oracle.rows(context)[cut - 1 :])


async def run_traffic(lm, oracles, rng, rounds, size, longest=150, cancel=0.15):
    """`oracles` maps each adapter name in play, or None, to its oracle."""
    known = [tokens(rng, 30)]
    for _ in range(rounds):
        tasks = []
        for _ in range(rng.randint(1, size)):
            known.append(next_context(rng, known, longest))
            name = rng.choice(list(oracles))
            asking = check_one(lm, oracles[name], type(rng)(rng.random()), known[-1], name)
            tasks.append(asyncio.create_task(asking))
        doomed = [task for task in tasks if rng.random() < cancel]
        for task in doomed:
            for _ in range(rng.randint(1, 4)):  # so that some are staged and some in the engine
                await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            if not (task.cancelled() and task in doomed):
                task.result()
