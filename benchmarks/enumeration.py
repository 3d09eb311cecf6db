"""A model's distribution over a few texts, summed over the ways to spell each in tokens."""

import asyncio
import math
from collections import defaultdict

NEGLIGIBLE = 2e-5  # a share of the texts' total probability


async def enumerate_texts(lm, prompt, texts, end):
    """Each text's probability, with the token `end` after it, and a bound on what is left out.

    A spelling is given up once it is negligible beside the tokenizer's own spellings.
    """
    ids_by_bytes = defaultdict(list)
    for token in lm.byte_vocab:
        ids_by_bytes[bytes(token)] += [token.token_id] if token.token_id != end else []
    usual = [
        (prompt, [*lm.tokenizer.encode(text, add_special_tokens=False), end]) for text in texts
    ]
    least = NEGLIGIBLE * sum(math.exp(score.sum()) for score in await lm.batch_score(usual))
    masses, encoded = dict.fromkeys(texts, 0.0), [text.encode() for text in texts]

    async def follow(ids, content, mass):
        """Add what goes on from these tokens to `masses`, and return how much is given up."""
        if mass < least:
            return mass
        rests = [text.removeprefix(content) for text in encoded if text.startswith(content)]
        pieces = {rest[: n + 1] for rest in rests for n in range(len(rest))}
        tokens = [token for piece in pieces for token in ids_by_bytes[piece]]
        *chances, ending = (
            (await lm.token_logprobs(prompt + ids, [*tokens, end])).double().exp().tolist()
        )
        if content in encoded:
            masses[content.decode()] += mass * ending
        branches = [
            follow([*ids, token], content + lm.byte_vocab[token], mass * chance)
            for token, chance in zip(tokens, chances, strict=True)
        ]
        return sum(await asyncio.gather(*branches))

    left_out = await follow([], b"", 1.0)
    return masses, left_out
