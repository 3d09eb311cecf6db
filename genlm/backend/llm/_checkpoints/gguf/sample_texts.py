"""Texts on which two tokenizers of one vocabulary are likely to differ, if they ever do."""

import random
from collections import defaultdict
from collections.abc import Iterator

_WRITTEN = (
    "It's 2024, and WE'VE paid $1234567.89!\n\n    if x_1 >= f(y):\n\treturn 'café 你好'  # 🔥",
    " I'll say they'd've DON'T; x =  1,\t2 or   30000 \r\n \r\n\n\n camelCaseHTTPServer a/b//\n/c ",
    "Привет, МирТруд! Ελληνικά; عربي ١٢٣، हिन्दी ४५। ไทย 한국어 日本語のカナ。½ x² e\u0301 …",
    '\u00a0a\u00a0\u00a0b\u3000c\u200d👩\u200d🚀 <a href="#">~`^|</a> \x00\x04\x7f end   ',
)
_PARTS = (
    *"abestAZST019.,!?'\"-_/\\(){}<>=+*$#~`éÉßжЖ你のカ한ع४\u0301½€—。🙂\t\r\n\n     ",
    *("'s", "'LL", "'re", "the", " The", "123", "4567", "  ", "    ", "\n\n", "\r\n", "..."),
)
_RANDOM_TEXTS = 100
_RUN = 8  # tokens in a text


def sample_texts(tokens: list[str], added: list[str], rng: random.Random) -> Iterator[str]:
    """Written texts, random ones, and ones made of the texts of ordinary and of added tokens."""
    yield from _WRITTEN
    for _ in range(_RANDOM_TEXTS):
        yield "".join(rng.choices(_PARTS, k=rng.randint(1, 40)))
    for token in rng.sample(added, min(len(added), _RANDOM_TEXTS)):
        yield f"{token}a {token} b{token}{rng.choice(added)}\n{token}"
    if not (chosen := [token for token in tokens if len(token) > 1]):
        return
    yield from chosen
    starting = defaultdict(list)
    for token in chosen:
        starting[token[0]].append(token)
    for _ in range(_RANDOM_TEXTS):
        # Tokens that overlap by a character compete for it.
        text = rng.choice(chosen)
        for _ in range(_RUN):
            rivals = starting[text[-1]]
            text += rng.choice(rivals)[1:] if rivals else rng.choice(chosen)
        yield text
        yield "".join(rng.choice(("", *_PARTS)) + token for token in rng.choices(chosen, k=_RUN))
        yield "".join(rng.choices(chosen, k=_RUN))
