"""A token sampler for genlm-control that draws under a `Grammar`."""

import asyncio
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

try:
    from genlm.control import EOS, Potential, PromptedLLM
    from genlm.control.sampler import TokenSampler
except ModuleNotFoundError as error:
    if error.name != "genlm.control":
        raise
    raise ImportError("this needs genlm-control: install this package's `control` extra") from error

from .llm import AsyncLM, Generation, Grammar, SampledToken
from .tokenization import Token

__all__ = ["GrammarSampler"]

Context = Sequence[Token]

# Holds only the empty text. A grammar that has it as a part forces no spelling.
_EVERY_SPELLING = '%llguidance {"no_forcing": true}\nstart: ""'


class _Draw(NamedTuple):
    token: Any  # a `Token`, or `EOS`
    log_weight: float
    logprob: float


_DEAD = _Draw(EOS, -math.inf, math.nan)


class GrammarSampler(TokenSampler):
    r"""Draws each token inside the engine, under a grammar's mask, so that no row is fetched.

    Use it in place of `AWRS(llm, constraint)` or `eager_token_sampler(llm, constraint)`. The target
    is theirs: `llm`'s distribution over all spellings of the grammar's texts, each followed by
    `EOS`. `llm`'s prompt, temperature and adapter are read at each draw.

    Args:
        llm: A `PromptedLLM` of one of this library's models.
        grammar: The constraint. Give any other potential to `smc` as its `critic`.
        seed: Makes the draws repeatable. Without one they follow `torch.manual_seed`.

    Differences from their constraints:
        - A grammar may hold other texts than the potential that it replaces. `Grammar.json` has
          keys in the schema's order, and a special token is allowed only where a grammar names it.
        - An end token is never part of a text. If the grammar has one such as `"\n"` in its texts,
          a particle that draws it there gets weight zero. That is exact, but wastes particles.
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
        self._llm = llm
        self._gathering: dict[Hashable, tuple[list[Context], asyncio.Task[list[_Draw]]]] = {}
        self._rng = None if seed is None else torch.Generator().manual_seed(seed)

    async def sample(self, context: Context, draw: None = None) -> tuple[Any, float, float]:
        """A token or `EOS`, its log weight, and the logprob with which it was drawn.

        At a dead end, or if the finished text fails its verdict, that is `EOS` with weight `-inf`.
        With several end tokens, the logprob of `EOS` is that of the one that was drawn.
        """
        if draw is not None:
            raise ValueError("tokens are drawn inside the engine, so draw cannot be used; omit it")
        # A prompt belongs to its task, so runs side by side may each have their own.
        key = asyncio.get_running_loop(), id(self._llm.prompt_ids)
        contexts, task = self._gathering.get(key, ([], None))
        if task is None or task.done():
            task = asyncio.create_task(self._draw_together(key, contexts := []))
            self._gathering[key] = contexts, task
        index = len(contexts)
        contexts.append(list(context))
        return (await asyncio.shield(task))[index]

    async def _draw_together(self, key: Hashable, contexts: list[Context]) -> list[_Draw]:
        """Make one call for a step's particles, which takes far less Python than one for each."""
        try:
            await asyncio.sleep(0)
        finally:
            del self._gathering[key]
        seed = int(torch.randint(1 << 62, (), generator=self._rng, device="cpu"))
        return await self.target.draw(contexts, seed=seed)


class _Constrained(Potential):
    """A prompted model, restricted to the token sequences that a grammar allows."""

    def __init__(self, llm: PromptedLLM, grammar: Grammar) -> None:
        super().__init__(llm.vocab, tables=llm.tables)
        self._llm, self._grammar = llm, grammar

    async def prefix(self, context: Context) -> float:
        total = 0.0
        for i, token in enumerate(self._llm.encode_tokens(context)):
            total += (await self.draw([context[:i]], [token]))[0].log_weight
            if total == -math.inf:
                break
        return total

    async def complete(self, context: Context) -> float:
        total = await self.prefix(context)
        return total if total == -math.inf else total + await self.logw_eos(context)

    async def logw_eos(self, context: Context) -> float:
        return (await self.draw([context], self._llm.token_maps.eos_idxs))[0].log_weight

    async def logw_next(self, context: Context) -> NoReturn:
        raise NotImplementedError(
            "a grammar's masks stay in the engine, so this target has no rows; "
            "for those, multiply the PromptedLLM by one of genlm-control's constraints"
        )

    async def draw(
        self, contexts: list[Context], allowed: list[int] | None = None, seed: int | None = None
    ) -> list[_Draw]:
        """Draw each next token. Its weight is the total probability of those that were possible."""
        llm, temperature = self._llm, self._llm.temperature
        if not 0 < temperature < math.inf:
            raise ValueError(f"the PromptedLLM's temperature must be above 0, not {temperature}")
        prompt, so_far = llm.prompt_ids, list(map(llm.encode_tokens, contexts))
        options = {"temperature": temperature, "lora_name": llm.lora_name, "seed": seed}
        masked = llm.model.batch_generate(
            [prompt] * len(contexts),
            1,
            grammar=self._grammar,
            so_far=so_far,
            stop_ids=llm.token_maps.eos_idxs,
            allowed=allowed,
            **options,
        )
        if temperature == 1:
            steps, unmasked = await masked, [None] * len(contexts)
        else:
            whole = [prompt + ids for ids in so_far]
            steps, unmasked = await asyncio.gather(
                masked, llm.model.batch_sample_next(whole, **options)
            )
        weigh = functools.partial(self._weigh, temperature)
        return list(map(weigh, contexts, steps, unmasked))

    def _weigh(
        self, temperature: float, context: Context, step: Generation, unmasked: SampledToken | None
    ) -> _Draw:
        llm = self._llm
        if not step.token_ids and step.finish_reason == "length":
            raise ValueError(
                f"the prompt and {len(context)} more tokens pass the model's max_context_length "
                f"({llm.model.max_context_length}); lower max_tokens, or raise that limit"
            )
        if not step.token_ids or step.finish_reason == "dead":
            return _DEAD
        logprob, proposal = step.logprobs.item(), step.proposal_logprobs.item()
        if unmasked is not None:
            # Their temperature is part of the target. An unmasked draw shows the row's normaliser.
            logprob = unmasked.logprob + (logprob - unmasked.model_logprob) / temperature
        if (token := step.token_ids[0]) not in llm.token_maps.eos_idxs:
            return _Draw(llm.token_maps.decode[token], logprob - proposal, proposal)
        # A grammar may take an end token, such as a line break, as text. Their target never does.
        if step.finish_reason != "stop" or step.text != b"".join(context).decode(errors="replace"):
            return _DEAD
        return _Draw(EOS, logprob - proposal, proposal)
