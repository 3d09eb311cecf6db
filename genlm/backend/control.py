"""A token sampler for genlm-control (`pip install genlm-control`) that draws under a `Grammar`."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from genlm.control import EOS, Potential, PromptedLLM
from genlm.control.sampler import TokenSampler

from .llm import AsyncLM, Generation, Grammar
from .tokenization import Token

__all__ = ["GrammarSampler"]

# Holds only the empty text. A grammar that has it as a part forces no spelling.
_EVERY_SPELLING = '%llguidance {"no_forcing": true}\nstart: ""'


class _Draw(NamedTuple):
    token: Any  # a `Token`, or `EOS`
    log_weight: float
    logprob: float


_DEAD = _Draw(EOS, -math.inf, math.nan)


class GrammarSampler(TokenSampler):
    """Draws each token inside the engine, under a grammar's mask, so that no row is fetched.

    Use it in place of `AWRS(llm, constraint)` or `eager_token_sampler(llm, constraint)`. The target
    is theirs: `llm`'s distribution over all spellings of the grammar's texts, each followed by
    `EOS`. `llm`'s prompt, temperature and adapter are read at each draw.

    Args:
        llm: A `PromptedLLM` of one of this library's models.
        grammar: The constraint. Give any other potential to `smc` as its `critic`.
        seed: Makes the draws repeatable. Without one they follow `torch.manual_seed`.
    """

    def __init__(self, llm: PromptedLLM, grammar: Grammar, seed: int | None = None) -> None:
        if type(llm) is not PromptedLLM:  # a subclass may give other probabilities than its model
            raise TypeError(
                f"llm must be a plain PromptedLLM, not {type(llm).__name__}, since tokens are "
                "drawn from its model's own logits; give other potentials to smc as its critic"
            )
        if not isinstance(llm.model, AsyncLM):
            raise TypeError(
                f"a {type(llm.model).__name__} cannot draw under a grammar; "
                "make the PromptedLLM of a model from load_model_by_name, or of a CustomLM"
            )
        if not isinstance(grammar, Grammar):
            raise TypeError(
                f"grammar must be a Grammar, such as Grammar.regex(pattern), not "
                f"{type(grammar).__name__}; give a potential to smc as its critic"
            )
        super().__init__(_Constrained(llm, Grammar.lark(_EVERY_SPELLING) + grammar))
        self._rng = None if seed is None else torch.Generator().manual_seed(seed)

    async def sample(self, context: Sequence[Token], draw: None = None) -> tuple[Any, float, float]:
        """A token or `EOS`, its log weight, and the logprob with which it was drawn.

        At a dead end, or if the finished text fails its verdict, that is `EOS` with weight `-inf`.
        """
        if draw is not None:
            raise ValueError("tokens are drawn inside the engine, so draw cannot be used; omit it")
        seed = int(torch.randint(1 << 62, (), generator=self._rng, device="cpu"))
        return await self.target.draw(context, seed=seed)


class _Constrained(Potential):
    """A prompted model, restricted to the token sequences that a grammar allows."""

    def __init__(self, llm: PromptedLLM, grammar: Grammar) -> None:
        super().__init__(llm.vocab, tables=llm.tables)
        self._llm, self._grammar = llm, grammar

    async def prefix(self, context: Sequence[Token]) -> float:
        total = 0.0
        for i, token in enumerate(self._llm.encode_tokens(context)):
            total += (await self.draw(context[:i], [token])).log_weight
            if total == -math.inf:
                break
        return total

    async def complete(self, context: Sequence[Token]) -> float:
        total = await self.prefix(context)
        return total if total == -math.inf else total + await self.logw_eos(context)

    async def logw_eos(self, context: Sequence[Token]) -> float:
        return (await self.draw(context, self._llm.token_maps.eos_idxs)).log_weight

    async def logw_next(self, context: Sequence[Token]) -> NoReturn:
        raise NotImplementedError(
            "a grammar's masks stay in the engine, so this target has no rows; "
            "for those, multiply the PromptedLLM by one of genlm-control's constraints"
        )

    async def draw(
        self, context: Sequence[Token], allowed: list[int] | None = None, seed: int | None = None
    ) -> _Draw:
        """Draw the next token. Its weight is the total probability of those that were possible."""
        llm, temperature = self._llm, self._llm.temperature
        if not 0 < temperature < math.inf:
            raise ValueError(f"the PromptedLLM's temperature must be above 0, not {temperature}")
        prompt, so_far, ends = llm.prompt_ids, llm.encode_tokens(context), llm.token_maps.eos_idxs
        options = {"temperature": temperature, "lora_name": llm.lora_name, "seed": seed}
        step = llm.model.generate(
            prompt,
            1,
            grammar=self._grammar,
            so_far=so_far,
            stop_ids=ends,
            allowed=allowed,
            **options,
        )
        if temperature == 1:
            made, free = await step, None
        else:
            made, free = await asyncio.gather(
                step, llm.model.sample_next(prompt + so_far, **options)
            )
        if not made.token_ids and made.finish_reason == "length":
            raise ValueError(
                f"the prompt and {len(so_far)} more tokens fill the model's context of "
                f"{llm.model.max_context_length}; lower max_tokens, or raise max_context_length"
            )
        if not made.token_ids or made.finish_reason == "dead":
            return _DEAD
        logprob, proposal = made.logprobs.item(), made.proposal_logprobs.item()
        if free is not None:
            # Their temperature is part of the target. An unmasked draw shows the row's normaliser.
            logprob = free.logprob + (logprob - free.model_logprob) / temperature
        if (token := made.token_ids[0]) not in ends:
            return _Draw(llm.token_maps.decode[token], logprob - proposal, proposal)
        return _Draw(EOS, logprob - proposal, proposal) if _ends(made, context) else _DEAD


def _ends(made: Generation, context: Sequence[Token]) -> bool:
    """Whether an end token has followed a complete text. Unlike ours, theirs is never text."""
    return made.finish_reason == "stop" and made.text == b"".join(context).decode(errors="replace")
