"""Seeded traffic that mixes every call, each checked against the oracle."""

import asyncio
import random

import numpy as np
import torch

from genlm.backend import Grammar

from . import WIDTH, assert_close, tokens
from .internals import engine_of
from .prefixes import forgetting_after

MOST_GENERATED = 4  # Triton's interpreter takes a good part of a second for each step
# The characters that each place of `PATTERN` allows. Each is one token, and "$" is the end token.
PATTERN, PLACES = "#[12]-~[345]6?", ["#", "12", "-", "~", "345", "6$", "$"]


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


def bitmask_of(ids):
    allowed = np.zeros(-(-WIDTH // 32) * 32, bool)
    allowed[ids] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


class Caller:
    """Asks about one context. Each of `CALLS` is a method, which checks what that call returns."""

    def __init__(self, lm, oracle, lora_name, rng, context):
        self.lm, self.oracle, self.rng, self.context = lm, oracle, rng, context
        self.adapter = {"lora_name": lora_name}
        self.ids = sorted(set(tokens(rng, 5)))
        self.cut = cut = rng.randint(1, len(context))
        self.relatives = [context, context[:cut], context[:-1] + tokens(rng, 1)]
        self.pair = context[:cut], context[cut:] + self.ids[:1]
        self.pairs = [self.pair, (context, tokens(rng, 2))]
        self.length = rng.randint(1, MOST_GENERATED)
        self.seed = rng.choice([None, rng.getrandbits(32)])
        self.generated = None  # a context that the engine made itself, for others to go on from

    async def next_token_logprobs(self):
        row = await self.lm.next_token_logprobs(self.context, **self.adapter)
        self._close(row, self.oracle.row(self.context))

    async def batch_next_token_logprobs(self):
        prefixes = [self.context[:n] for n in range(self.cut, len(self.context) + 1)]
        rows = await self.lm.batch_next_token_logprobs(prefixes, **self.adapter)
        self._close(rows, self.oracle.rows(self.context)[self.cut - 1 :])

    async def cache_kv(self):
        """It blocks, so it runs on a thread, with a blocking call that uses what it left."""

        def block():
            self.lm.cache_kv(self.context[: self.cut], **self.adapter)
            return self.lm.next_token_logprobs_sync(self.context, **self.adapter)

        thread = asyncio.get_running_loop().run_in_executor(None, block)
        try:
            row = await asyncio.shield(thread)
        finally:
            await thread  # even if cancelled, so that the model is idle afterwards
        self._close(row, self.oracle.row(self.context))

    async def clear_cache(self):
        """While other calls are under way."""
        await self.next_token_logprobs()
        self.rng.choice([self.lm.clear_cache, self.lm.clear_kv_cache])()
        await self.next_token_logprobs()

    async def score(self):
        self._close(await self.lm.score(*self.pair, **self.adapter), self.oracle.score(*self.pair))

    async def batch_score(self):
        scores = await self.lm.batch_score(self.pairs, **self.adapter)
        for actual, pair in zip(scores, self.pairs, strict=True):
            self._close(actual, self.oracle.score(*pair))

    async def analyze(self):
        self._check_analysis(await self.lm.analyze(*self.pair, top_k=2, **self.adapter), *self.pair)

    async def batch_analyze(self):
        analyses = await self.lm.batch_analyze(self.pairs, top_k=2, **self.adapter)
        for analysis, pair in zip(analyses, self.pairs, strict=True):
            self._check_analysis(analysis, *pair)

    async def top_logprobs(self):
        top = await self.lm.top_logprobs(self.context, 4, **self.adapter)
        self._check_top(*top, self.oracle.row(self.context), 4)

    async def batch_top_logprobs(self):
        top = await self.lm.batch_top_logprobs(self.relatives, 3, **self.adapter)
        self._check_top(*top, torch.stack(list(map(self.oracle.row, self.relatives))), 3)

    async def token_logprobs(self):
        chosen = await self.lm.token_logprobs(self.context, self.ids, **self.adapter)
        self._close(chosen, self.oracle.row(self.context)[self.ids])

    async def hidden_state(self):
        state = await self.lm.hidden_state(self.context, **self.adapter)
        self._close(state, self._hidden(self.context))

    async def batch_hidden_state(self):
        states = await self.lm.batch_hidden_state(self.relatives, **self.adapter)
        self._close(states, torch.stack(list(map(self._hidden, self.relatives))))

    async def sample_next(self):
        mask = self.rng.choice([{"allowed": self.ids}, {"bitmask": bitmask_of(self.ids)}])
        drawn = await self.lm.sample_next(self.context, seed=self.seed, **mask, **self.adapter)
        self._check_draw(drawn, self.context, self.ids)

    async def batch_sample_next(self):
        ids = [sorted(set(tokens(self.rng, 5))) for _ in self.relatives]
        masks = self.rng.choice([{"allowed": ids}, {"bitmask": np.stack([*map(bitmask_of, ids)])}])
        draws = await self.lm.batch_sample_next(
            self.relatives, seed=self.seed, **masks, **self.adapter
        )
        for drawn, context, allowed in zip(draws, self.relatives, ids, strict=True):
            self._check_draw(drawn, context, allowed)

    async def generate(self):
        made = await self.lm.generate(self.context, self.length, **self._settings())
        self._check_generation(self.context, made.token_ids, made.logprobs, made.proposal_logprobs)

    async def batch_generate(self):
        batch = await self.lm.batch_generate(self.relatives, self.length, **self._settings())
        for prompt, made in zip(self.relatives, batch, strict=True):
            self._check_generation(prompt, made.token_ids, made.logprobs, made.proposal_logprobs)

    async def stream(self):
        stream = self.lm.stream(self.context, self.length, **self._settings())
        steps = [(step.token_id, step.logprob, step.proposal_logprob) async for step in stream]
        self._check_generation(self.context, *map(list, zip(*steps, strict=True)))

    async def generate_under_a_grammar(self):
        """In two pieces."""
        settings = self._grammar_settings()
        first = await self.lm.generate(self.context, self.length, **settings)
        rest = await self.lm.generate(self.context, 9, so_far=first.token_ids, **settings)
        ids = first.token_ids + rest.token_ids
        self._check_under_grammar(self.context, ids, first.log_weight + rest.log_weight)

    async def batch_generate_under_a_grammar(self):
        batch = await self.lm.batch_generate(self.relatives, 9, **self._grammar_settings())
        for prompt, made in zip(self.relatives, batch, strict=True):
            self._check_under_grammar(prompt, made.token_ids, made.log_weight)

    async def stream_under_a_grammar(self):
        steps = [step async for step in self.lm.stream(self.context, 9, **self._grammar_settings())]
        ids = [step.token_id for step in steps]
        self._check_under_grammar(self.context, ids, sum(step.log_weight for step in steps))

    async def sample(self):
        ids = await self.lm.sample(self.context, self.length, None, 0, **self.adapter)
        self._check_greedy(self.context, ids)

    async def batch_sample(self):
        batch = await self.lm.batch_sample(self.relatives, self.length, None, 0, **self.adapter)
        for prompt, ids in zip(self.relatives, batch, strict=True):
            self._check_greedy(prompt, ids)

    def _close(self, actual, expected, rows=1):
        """`rows` is how many logprobs' errors may add up in a value."""
        assert_close(actual, expected, rows * self.oracle.tolerance)

    def _rows(self, context, continuation):
        return self.oracle.rows(context + continuation[:-1])[len(context) - 1 :]

    @torch.no_grad()
    def _hidden(self, context):
        ids = torch.tensor([context], device=next(self.oracle.model.parameters()).device)
        output = self.oracle.model(input_ids=ids, output_hidden_states=True)
        return output.hidden_states[-1][0, -1].cpu()

    def _settings(self):
        """A generation of a few tokens, one of which ends it."""
        return {"allowed": self.ids, "stop_ids": self.ids[:1], "seed": self.seed, **self.adapter}

    def _ids_of(self, characters):
        return [0 if each == "$" else self.lm.str_vocab.index(each) for each in characters]

    def _grammar_settings(self):
        self.bias = dict.fromkeys(self._ids_of("14"), self.rng.choice([0, 1, -2]))
        settings = {"grammar": Grammar.regex(PATTERN), "logit_bias": self.bias, "stop_ids": 0}
        return settings | {"seed": self.seed, **self.adapter}

    def _check_under_grammar(self, prompt, ids, log_weight):
        assert ids[-1] == 0
        expected = 0
        for token, row, place in zip(ids, self._rows(prompt, ids), PLACES[: len(ids)], strict=True):
            allowed = self._ids_of(place)
            biased = row[allowed] + torch.tensor([self.bias.get(each, 0) for each in allowed])
            expected += row[token] - biased.log_softmax(0)[allowed.index(token)]
        self._close(log_weight, expected.item(), rows=len(ids))
        if self.seed is not None:
            self.generated = prompt + ids

    def _check_top(self, ids, logprobs, rows, k):
        self._close(logprobs, rows.topk(k).values)
        self._close(logprobs, rows.gather(-1, ids))

    def _check_analysis(self, analysis, context, continuation):
        rows = self._rows(context, continuation)
        expected = rows[range(len(rows)), continuation]
        self._close(analysis.logprobs, expected)
        self._close(analysis.entropy, torch.special.entr(rows.exp()).sum(1))
        self._check_top(analysis.top_ids, analysis.top_logprobs, rows, 2)
        tie = 2 * self.oracle.tolerance  # tokens that are this close may come in either order
        fewest, most = ((rows > expected[:, None] + margin).sum(1) for margin in (tie, -tie))
        assert ((fewest <= analysis.rank) & (analysis.rank < most)).all()

    def _check_draw(self, drawn, context, allowed):
        row = self.oracle.row(context)
        assert drawn.token_id in allowed
        self._close(drawn.model_logprob, row[drawn.token_id])
        self._close(drawn.log_mass, row[allowed].logsumexp(0))
        self._close(drawn.logprob + drawn.log_mass, row[drawn.token_id])

    def _check_generation(self, prompt, ids, logprobs, proposal_logprobs):
        stop = self.ids[0]
        assert set(ids) <= set(self.ids) and stop not in ids[:-1]
        assert len(ids) == self.length or (len(ids) < self.length and ids[-1] == stop)
        rows = self._rows(prompt, ids)
        expected = rows[range(len(ids)), ids]
        self._close(logprobs, expected)
        self._close(proposal_logprobs, expected - rows[:, self.ids].logsumexp(1), rows=2)
        if self.seed is not None:  # or the traffic that follows would differ from run to run
            self.generated = prompt + ids

    def _check_greedy(self, prompt, ids):
        assert len(ids) == self.length
        rows = self._rows(prompt, ids)
        self._close(rows[range(len(ids)), ids], rows.max(1).values, rows=2)
        self.generated = prompt + ids


CALLS = [name for name in vars(Caller) if not name.startswith("_")]


def in_turn(calls, rng):
    """All of the calls in a random order, again and again."""
    while True:
        yield from rng.sample(calls, len(calls))


async def run_traffic(lm, oracles, rng, rounds, size, longest=150, cancel=0.15):
    """Rounds of up to `size` calls at once: `rounds` of them, or until each call has been made.

    `oracles` maps each adapter name in play, or None, to its oracle. Some contexts outgrow their
    prefixes, and the caller's side forgets prefixes all the time.
    """
    with forgetting_after(6):
        await _run_rounds(lm, oracles, rng, rounds, size, longest, cancel)


async def _run_rounds(lm, oracles, rng, rounds, size, longest, cancel):
    offered = [
        call for call in CALLS if engine_of(lm).info.hidden_size or "hidden_state" not in call
    ]
    calls, unmade = in_turn(offered + ["next_token_logprobs"] * 4, rng), set(offered)
    known = [tokens(rng, 30), tokens(rng, 126)[:longest]]
    while rounds > 0 or unmade:
        rounds -= 1
        callers = {}
        for _ in range(rng.randint(1, size)):
            known.append(next_context(rng, known, longest))
            name, call = rng.choice(list(oracles)), next(calls)
            caller = Caller(lm, oracles[name], name, random.Random(rng.random()), known[-1])
            callers[asyncio.create_task(getattr(caller, call)())] = caller
            unmade.discard(call)
        doomed = [task for task in callers if rng.random() < cancel]
        for task in doomed:
            for _ in range(rng.randint(1, 4)):  # so that some are staged and some in the engine
                await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait(callers)
        for task, caller in callers.items():
            if not (task.cancelled() and task in doomed):
                task.result()
            if task not in doomed and caller.generated:
                known.append(caller.generated[:longest])
