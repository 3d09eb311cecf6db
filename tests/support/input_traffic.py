"""Seeded traffic and counts for contexts that hold images or soft prompts, on any backend."""

import asyncio

import torch

from genlm.backend.llm._inputs import FIRST_INPUT_ID

from . import WIDTH, Oracle, assert_close, counted, tokens
from .internals import engine_of

TEXT_WIDTH = WIDTH - 4  # a vision model's placeholders come after these


class SoftOracle(Oracle):
    """Rows from one uncached forward pass with `inputs_embeds`.

    Oracles for the adapters of one backend share their `vectors`, which are by id.
    """

    def __init__(self, model, vectors=None):
        super().__init__(model)
        self.vectors = {} if vectors is None else vectors

    def add(self, lm, length, seed=0):
        """The ids of a new soft prompt, whose vectors are about as large as those of tokens."""
        like = self._embed(range(50))[0].cpu()
        generator = torch.Generator().manual_seed(seed)
        vectors = torch.randn(length, like.shape[1], generator=generator) * like.std()
        ids = lm.add_embeddings(vectors)
        self.vectors.update(zip(ids, vectors, strict=True))
        return ids

    def rows(self, ids):
        return self._forward(ids).logits[0, -len(ids) :, : self.width].float().log_softmax(-1).cpu()

    def hidden(self, ids):
        return self._forward(ids, output_hidden_states=True).hidden_states[-1][0, -1].cpu()

    @torch.no_grad()
    def _embed(self, ids):
        layer = self.model.get_input_embeddings()
        plain = [0 if token in self.vectors else token for token in ids]
        embeddings = layer(torch.tensor([plain], device=layer.weight.device))
        for place, token in enumerate(ids):
            if token in self.vectors:
                embeddings[0, place] = self.vectors[token]
        return embeddings

    @torch.no_grad()
    def _forward(self, ids, **options):
        return self.model(inputs_embeds=self._embed(ids), use_cache=False, **options)


def text(rng, count):
    return tokens(rng, count, TEXT_WIDTH)


def cuts(context, oracle):
    """The lengths of the prefixes that are contexts too, which leaves out those inside an image."""
    if isinstance(oracle, SoftOracle):
        return list(range(1, len(context) + 1))
    pairs = enumerate(zip(context, [*context[1:], 0], strict=True), 1)
    return [length for length, pair in pairs if min(pair) < FIRST_INPUT_ID]


def next_context(rng, known, prompts, oracle, longest):
    """An extension by text or an input, a fork, a backtrack, a repeat or a stranger."""
    parent, prompt = rng.choice(known[-12:]), rng.choice(prompts)
    if isinstance(oracle, SoftOracle):
        some = rng.choices(prompt, k=rng.randint(1, 5))
        prompt = rng.choice([prompt, prompt, prompt[rng.randrange(len(prompt)) :], some, some[:1]])
    stem = parent[: rng.choice(cuts(parent, oracle))]
    ends = [n for n in cuts(parent, oracle) if parent[n - 1] >= FIRST_INPUT_ID]
    context = rng.choice(
        [
            *[parent + text(rng, 1)] * 3,
            parent + text(rng, rng.randint(2, 30)),
            parent + prompt,
            parent,
            parent[: rng.choice(ends or [len(parent)])],
            stem,
            stem + text(rng, rng.randint(1, 3)),
            stem + prompt,
            prompt + text(rng, rng.randint(0, 3)),
            text(rng, rng.randint(1, 30)),
        ]
    )
    return context[: max(n for n in cuts(context, oracle) if n <= longest)]


async def _rows(lm, oracle, name, context, rng):
    lengths = cuts(context, oracle)[-rng.randint(1, 6) :]
    rows = await lm.batch_next_token_logprobs([context[:n] for n in lengths], lora_name=name)
    assert_close(rows, oracle.rows(context)[[n - 1 for n in lengths]], oracle.tolerance)


async def _row(lm, oracle, name, context, rng):
    row = await lm.next_token_logprobs(context, lora_name=name)
    assert_close(row, oracle.row(context), oracle.tolerance)


async def _forks(lm, oracle, name, context, rng):
    await asyncio.gather(*(_row(lm, oracle, name, context + text(rng, 1), rng) for _ in range(2)))


async def _score(lm, oracle, name, context, rng):
    tail = text(rng, rng.randint(1, 5))
    scores = await lm.score(context, tail, lora_name=name)
    assert_close(scores, oracle.score(context, tail), oracle.tolerance)


async def _generate(lm, oracle, name, context, rng):
    settings = {"allowed": sorted(set(text(rng, 5))), "stop_ids": [], "seed": rng.getrandbits(32)}
    made = await lm.generate(context, 3, lora_name=name, **settings)
    assert_close(made.logprobs, oracle.score(context, made.token_ids), oracle.tolerance)


async def _cache_kv(lm, oracle, name, context, rng):
    stem = context[: rng.choice(cuts(context, oracle))]
    await asyncio.to_thread(lm.cache_kv, stem, lora_name=name)
    await _row(lm, oracle, name, context, rng)


async def _hidden_state(lm, oracle, name, context, rng):
    if hasattr(oracle, "hidden") and engine_of(lm).info.hidden_size:
        state = await lm.hidden_state(context, lora_name=name)
        assert_close(state, oracle.hidden(context), oracle.tolerance)


CALLS = [_row, _row, _rows, _forks, _score, _generate, _cache_kv, _hidden_state]


async def run_input_traffic(lm, oracles, prompts, rng, rounds, size, longest=120):
    """Rounds of up to `size` calls at once, on contexts made of text and of these `prompts`.

    `oracles` maps each adapter name in play, or None, to a `SoftOracle` or a `VisionOracle` whose
    `add` has made the prompts. Load the model with little KV memory, to have evictions too.
    """
    known = list(prompts)
    for _ in range(rounds):
        calls = []
        for _ in range(rng.randint(1, size)):
            name, oracle = rng.choice(list(oracles.items()))
            known.append(next_context(rng, known, prompts, oracle, longest))
            own_rng = type(rng)(rng.random())
            calls.append(rng.choice(CALLS)(lm, oracle, name, known[-1], own_rng))
        await asyncio.gather(*calls)


def assert_inputs_stay_apart(lm, oracle, one, other):
    """Two prompts that differ only in inputs of one size share no row, and no KV from there on."""
    assert len(one) == len(other)
    common = next(n for n, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)
    lm.clear_cache()
    first = lm.next_token_logprobs_sync(one)
    with counted(lm) as used:
        second = lm.next_token_logprobs_sync(other)
    assert used.cache_hits == 0 and used.tokens_computed >= len(other) - common
    assert (first - second).abs().max() > 10 * oracle.tolerance
    lm.clear_cache()
    together = lm.batch_next_token_logprobs_sync([one, other])
    for rows in torch.stack([first, second]), together:
        assert_close(rows, torch.stack([oracle.row(one), oracle.row(other)]), oracle.tolerance)


def assert_particles_cost_a_token_each(lm, oracle, prompt, rng, particles=32, steps=3):
    """The prompt is computed once, and then each particle takes one token in one step."""
    lm.clear_cache()
    contexts = [prompt] * particles
    for step in range(steps + 1):
        with counted(lm) as used:
            rows = lm.batch_next_token_logprobs_sync(contexts)
        assert used.tokens_computed == (particles if step else len(prompt))
        assert not step or used.forward_steps == 1
        assert_close(rows[step], oracle.row(contexts[step]), oracle.tolerance)
        drawn = rng.sample(range(TEXT_WIDTH), particles)
        contexts = [[*context, token] for context, token in zip(contexts, drawn, strict=True)]
