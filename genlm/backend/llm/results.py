"""What the calls that return more than a tensor return."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class TopLogprobs(NamedTuple):
    """The likeliest next tokens, best first.

    Attributes:
        token_ids: int64, of shape `[k]`.
        logprobs: float32, of shape `[k]`.
    """

    token_ids: torch.Tensor
    logprobs: torch.Tensor


class SampledToken(NamedTuple):
    """One draw from a tempered distribution restricted to the allowed tokens.

    Attributes:
        token_id: The token, or `None` if no allowed token has any probability.
        logprob: Its logprob under the restricted, renormalised distribution.
        log_mass: The log of the allowed tokens' total tempered probability: SMC's weight update.
    """

    token_id: int | None
    logprob: float
    log_mass: float


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the model was loaded.

    Attributes:
        rows_served: Next-token distributions asked about, whole or reduced.
        cache_hits: Those of them that came from the row cache.
        forward_steps: Forward passes of the model.
        tokens_computed: Tokens that went through the model.
        tokens_reused: Context tokens that did not have to, as their KV state was at hand.
    """

    rows_served: int
    cache_hits: int
    forward_steps: int
    tokens_computed: int
    tokens_reused: int
