"""What generation under a grammar should give, worked out with none of the library's code."""

import llguidance
import llguidance.hf
import numpy as np
import torch

from genlm.backend import Grammar

from . import counted, tokens

END = 0  # the tiny tokenizer's end token


def masked_paths(tokenizer, source):
    """Each token sequence that llguidance's masks allow, with the ids allowed at each place."""
    start = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), source)

    def paths(matcher, ids, masks):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        for token in allowed:
            if token == END:
                yield (*ids, END), [*masks, allowed]
            else:
                child = matcher.deep_copy()
                assert child.consume_token(token)
                yield from paths(child, (*ids, token), [*masks, allowed])

    return dict(paths(start, (), []))


def spellings(text, vocab):
    """Every token sequence that spells some bytes."""
    if not text:
        return [()]
    firsts = [i for i, token in enumerate(vocab) if i != END and text.startswith(token)]
    return [(i, *rest) for i in firsts for rest in spellings(text[len(vocab[i]) :], vocab)]


def path_logprobs(oracle, prompt, ids, masks, temperature=1, logit_bias=None):
    """The model's logprob of each token, and the proposal's."""
    rows = oracle.rows([*prompt, *ids[:-1]])[len(prompt) - 1 :].double()
    proposal = []
    for row, token, allowed in zip(rows, ids, masks, strict=True):
        bias = torch.tensor([(logit_bias or {}).get(i, 0) for i in allowed])
        proposal.append(((row[allowed] + bias) / temperature).log_softmax(0)[allowed.index(token)])
    return rows[range(len(ids)), ids], torch.stack(proposal)


async def assert_a_pass_for_each_choice(lm, rng):
    grammar = Grammar.regex(r"the first is [0-4], and then it is [5-9]\. that is all")
    for count in 1, 5:
        prompt = tokens(rng, 20)
        with counted(lm) as used:
            batch = await lm.batch_generate([prompt] * count, 99, grammar=grammar, stop_ids=END)
        assert all(made.finish_reason == "stop" and len(made.token_ids) > 20 for made in batch)
        assert used.forward_steps <= 2 + 2
