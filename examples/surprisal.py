"""Print a sentence with each token coloured by its surprisal, from white to red.

Usage: python examples/surprisal.py [BACKEND]
"""

import sys

from genlm.backend import load_model_by_name

SENTENCE = "She stirred her coffee with a small silver giraffe."

with load_model_by_name("HuggingFaceTB/SmolLM2-135M", *sys.argv[1:]) as lm:
    ids = lm.tokenizer.encode(SENTENCE, add_special_tokens=False)
    analysis = lm.analyze_sync([lm.tokenizer.bos_token_id], ids, top_k=1)
    for token, surprisal in zip(ids, (-analysis.logprobs).tolist(), strict=True):
        pale = round(255 * max(0, 1 - surprisal / 15))
        print(f"\033[30;48;2;255;{pale};{pale}m{lm.str_vocab[token]}", end="")
    print("\033[0m")
    worst = int(analysis.logprobs[1:].argmin()) + 1
    seen, expected = lm.str_vocab[ids[worst]], lm.str_vocab[analysis.top_ids[worst, 0]]
    print(f"{seen!r} has rank {analysis.rank[worst]}; the model expected {expected!r}")
