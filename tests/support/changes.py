"""Checks that a backend follows a change to its torch model."""

import torch

from . import Oracle, assert_close

CONTEXT = list(range(5, 25))


def assert_follows(lm, model, change, name=None):
    """A cached row and one over cached KV must both move to those of the changed model."""
    before = lm.next_token_logprobs_sync(CONTEXT)
    with torch.no_grad():
        change()
    rows = [lm.next_token_logprobs_sync(context) for context in (CONTEXT, [*CONTEXT, 1])]
    assert (rows[0] - before).abs().max() > 0.005, name
    assert_close(torch.stack(rows), Oracle(model).rows([*CONTEXT, 1])[-2:])
