"""What the calls that return more than a tensor return."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch

FinishReason = Literal["stop", "length", "dead"]


class TopLogprobs(NamedTuple):
    """The likeliest next tokens, best first.

    Attributes:
        token_ids: int64, of shape `[k]`, or `[contexts, k]` from a batch call.
        logprobs: float32, of shape `[k]`, or `[contexts, k]` from a batch call.
    """

    token_ids: torch.Tensor
    logprobs: torch.Tensor


class _Sampled(NamedTuple):
    token_id: int | None
    logprob: float
    log_mass: float


class SampledToken(_Sampled):
    """One draw from a tempered distribution restricted to the allowed tokens.

    It unpacks into its first three attributes.

    Attributes:
        token_id: The token, or `None` if no allowed token has any probability.
        logprob: Its logprob under the distribution drawn from: restricted, truncated, renormalised.
        log_mass: The log of the allowed tokens' total tempered probability, before any cut. It
            equals `log_weight` only at temperature 1, with no cut and no bias.
        model_logprob: The model's own logprob of the token, at temperature 1.
    """

    model_logprob: float = math.nan

    def __new__(
        cls, token_id: int | None, logprob: float, log_mass: float, model_logprob: float = math.nan
    ) -> Self:
        self = tuple.__new__(cls, (token_id, logprob, log_mass))
        self.model_logprob = model_logprob
        return self

    @property
    def log_weight(self) -> float:
        """The draw's log importance weight, `model_logprob - logprob`, or `-inf` with no token.

        It corrects for the mask, the bias and the temperature, so that weighted draws follow the
        model's own probabilities of the allowed tokens. No weight brings back a token that `top_k`,
        `top_p`, `min_p` or temperature 0 has cut.
        """
        return -math.inf if self.token_id is None else self.model_logprob - self.logprob

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, model_logprob={self.model_logprob!r})"

    def _replace(self, **changes: Any) -> Self:
        fields: dict[str, Any] = {**self._asdict(), "model_logprob": self.model_logprob}
        return type(self)(**fields | changes)


@dataclass(frozen=True, eq=False)
class Generation:
    """A continuation of a prompt.

    Attributes:
        token_ids: The generated tokens, including the one that ended it.
        text: The text of `so_far` and these tokens, cut before the stop token or stop string. A
            stop that a grammar needs for its text to be complete stays in it. Bytes that are not
            UTF-8 become U+FFFD.
        logprobs: The model's own logprob of each token, at temperature 1.
        proposal_logprobs: Each token's logprob under the distribution that it was drawn from.
        finish_reason: `"stop"`, `"length"`, or `"dead"` when nothing allowed had any probability
            or the finished text failed its grammar's verdict.
        why_dead: For a `"dead"` one, the cause in a sentence. Otherwise `None`.
    """

    token_ids: list[int]
    text: str
    logprobs: torch.Tensor
    proposal_logprobs: torch.Tensor
    finish_reason: FinishReason
    why_dead: str | None = None

    @property
    def log_weight(self) -> float:
        """The log importance weight of these tokens, or `-inf` if the generation is dead.

        It is the sum of `logprobs - proposal_logprobs`, and corrects for a grammar, a mask, a bias
        and the temperature.
        """
        if self.finish_reason == "dead":
            return -math.inf
        return math.fsum((self.logprobs - self.proposal_logprobs).tolist())


@dataclass(frozen=True)
class StreamStep:
    """One token of a streamed generation.

    Attributes:
        token_id: The token. It is `None` only in a last step that adds none: at a dead end, or
            where a grammar's text finishes without a stop.
        text: The text that has become certain. It may be empty, or belong to earlier tokens. It
            never holds half a character, or part of a stop string that is cut off.
        logprob: The model's own logprob of the token, at temperature 1.
        proposal_logprob: Its logprob under the distribution that it was drawn from.
        finish_reason: As for `Generation` in the last step, and `None` before it.
        why_dead: As for `Generation`.
    """

    token_id: int | None
    text: str
    logprob: float
    proposal_logprob: float
    finish_reason: FinishReason | None
    why_dead: str | None = None

    @property
    def log_weight(self) -> float:
        """The token's log importance weight, `logprob - proposal_logprob`, or `-inf` if dead."""
        return -math.inf if self.finish_reason == "dead" else self.logprob - self.proposal_logprob


@dataclass(frozen=True, eq=False)
class Analysis:
    """What the model made of each token of a continuation.

    Attributes:
        logprobs: The token's logprob, of shape `[tokens]`. Its negative is the surprisal.
        entropy: The entropy of the distribution that the token follows, in nats.
        rank: int64: how many tokens were likelier, so 0 for the likeliest.
        top_ids: int64, of shape `[tokens, top_k]`: the likeliest tokens there, best first.
        top_logprobs: Their logprobs.
    """

    logprobs: torch.Tensor
    entropy: torch.Tensor
    rank: torch.Tensor
    top_ids: torch.Tensor
    top_logprobs: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the model was loaded. `lm.stats - earlier` gives those since `earlier`.

    Attributes:
        rows_served: Next-token distributions asked about, whole or reduced.
        cache_hits: Those of them that came from the row cache.
        forward_steps: Steps of the model, each of which runs it once over a batch.
        tokens_computed: Tokens that went through the model.
        tokens_reused: Context tokens that did not have to, as their KV state was at hand.
        tokens_evicted: Tokens whose KV state was dropped to make room. A snapshot of a whole state,
            such as a recurrent model's, counts as the length of its context.
        guesses: Those of `tokens_computed` that the engine ran ahead on: each was drawn, and went
            into the model before anyone asked what follows it.
        guesses_wasted: The guesses that were dropped without having answered a query.
    """

    rows_served: int
    cache_hits: int
    forward_steps: int
    tokens_computed: int
    tokens_reused: int
    tokens_evicted: int = 0
    guesses: int = 0
    guesses_wasted: int = 0

    def __sub__(self, earlier: "Stats") -> "Stats":
        if not isinstance(earlier, Stats):
            return NotImplemented
        return Stats(**{name: count - vars(earlier)[name] for name, count in vars(self).items()})
