"""Print a text with each word coloured by its surprisal, from white to red.

Usage: python examples/surprisal.py [TEXT]
"""

import sys

from genlm.backend import load_model_by_name
from genlm.backend.words import word_surprisals_sync

TEXT = "At the café she stirred her coffee\nwith a small silver giraffe."

text = sys.argv[1] if len(sys.argv) > 1 else TEXT
with load_model_by_name("HuggingFaceTB/SmolLM2-135M") as lm:
    words = word_surprisals_sync(lm, text, stride=lm.max_context_length // 2)

shown = 0
for word in words:
    pale = round(255 * max(0, 1 - word.surprisal / 15))
    print(f"{text[shown : word.start]}\033[30;48;2;255;{pale};{pale}m{word.text}\033[0m", end="")
    shown = word.end
print(text[shown:])
for word in sorted(words, key=lambda word: -word.surprisal)[:3]:
    print(f"{word.surprisal:5.1f} nats  {word.text}")
