"""Rank the answers to a question by their probability. The question is computed once.

Usage: python examples/multiple_choice.py [BACKEND]
"""

import sys

from genlm.backend import load_model_by_name

QUESTION = "Question: What do bees make?\nAnswer:"
# The space goes with the answer, as it does in the tokens of the joined text.
ANSWERS = [" Bees make milk.", " Bees make honey.", " Bees make thunderstorms."]

with load_model_by_name("HuggingFaceTB/SmolLM2-135M", *sys.argv[1:]) as lm:
    context = lm.tokenizer.encode(QUESTION)
    pairs = [(context, lm.tokenizer.encode(a, add_special_tokens=False)) for a in ANSWERS]
    totals = [scores.sum().item() for scores in lm.batch_score_sync(pairs)]
    for total, answer in sorted(zip(totals, ANSWERS, strict=True), reverse=True):
        print(f"{total:7.2f} {answer}")
