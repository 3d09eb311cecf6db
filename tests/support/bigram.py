"""A model so small that all its continuations can be listed."""

import itertools
import math

import torch

from genlm.backend.llm import CustomLM

from . import make_tokenizer

# The probability of each next piece, after the piece that names the row. "$" is the end token.
TABLE = {
    "?": {"1": 0.4, "2": 0.25, "3": 0.15, "0": 0.05, ".": 0.1, "$": 0.05},
    "1": {"0": 0.35, "1": 0.05, "2": 0.1, ".": 0.1, "$": 0.4},
    "2": {"0": 0.04, "1": 0.03, "3": 0.8, ".": 0.08, "$": 0.05},
    "3": {"0": 0.45, ".": 0.55},  # a dead end for a sampler that allows neither
    "0": {"1": 0.1, "2": 0.15, ".": 0.05, "$": 0.7},
    ".": {"1": 0.6, "$": 0.4},
    "$": {"2": 0.9, "$": 0.1},
}


class Bigram(CustomLM):
    """Each piece of its table is one token. Any other token is followed by the end token."""

    def __init__(self, table=TABLE, **options):
        tokenizer = make_tokenizer(257)
        tokenizer.add_tokens([piece for piece in table if len(piece) > 1])
        super().__init__(tokenizer, **options)
        self.ids = {piece: tokenizer.encode(piece)[0] for piece in table} | {"$": 0}
        self.table = torch.zeros(len(tokenizer), len(tokenizer))
        self.table[:, 0] = 1
        for last, row in table.items():
            self.table[self.ids[last], 0] = 0
            for piece, probability in row.items():
                self.table[self.ids[last], self.ids[piece]] = probability

    def compute_logits(self, contexts):
        return self.table[[context[-1] for context in contexts]].log()

    def encode(self, pieces):
        return [self.ids[piece] for piece in pieces]

    def pieces(self, ids):
        return tuple(self.str_vocab[i] if i else "$" for i in ids)

    def decode(self, ids):
        return "".join(self.pieces(ids))


def probability(pieces, table=TABLE):
    """Of some pieces after the prompt "?"."""
    return math.prod(table[a].get(b, 0) for a, b in itertools.pairwise(["?", *pieces]))


def flattened(table):
    """A table for a draft: half of each row is spread over all the pieces."""
    pieces = [piece for piece in table if piece != "?"]
    return {
        last: {p: (row.get(p, 0) + 1 / len(pieces)) / (1 + bool(row)) for p in pieces}
        for last, row in table.items()
    }
