"""The calls that every backend offers."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import torch

from ..tokenization import decode_vocab
from ._calls.adapters import AdapterRegistry
from ._calls.batches import Pairs
from ._calls.blocking import blocking
from ._calls.byte_vocab import ByteVocab
from ._calls.draws import Allowed, Bitmask, Bounds, Shaping
from ._calls.front import Front
from ._calls.generation import Stream
from ._calls.inputs import InputStore, MakeStore
from ._calls.options import Options
from ._calls.validation import TokenIds, check_int, pack_ids
from ._calls.weight_updates import Write
from ._checkpoints.adapter_sources import AdapterSource, read_adapter
from ._checkpoints.special_tokens import (
    end_ids,
    is_models_own,
    note_end_ids,
    with_tokenizers_placeholders,
)
from ._checkpoints.weights.pairs import WeightSource
from ._reduce.ops import ROW, Chosen, Top, Warm
from ._schedule.engine import Engine, ModelInfo
from ._smc.sampler import Sampler
from ._smc.settings import Potential, Settings
from .grammar import Grammar
from .posterior import Posterior
from .results import Analysis, Generation, SampledToken, Stats, StreamStep, TopLogprobs

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

    from ._images.encoder import ImageEncoder


class AsyncLM:
    """A language model that answers concurrent queries in shared steps of the model.

    Get one from `load_model_by_name` or a backend's `from_name`. It may be used from any number of
    event loops and threads. Each `_sync` method blocks, also inside a running loop.

    A context is a list, tuple, array or tensor of token ids, used as given: no BOS is added.
    `lora_name` picks an adapter registered with `add_new_lora`; `None` is the base model.

    Attributes:
        tokenizer: The Hugging Face tokenizer.
        byte_vocab: Each token's bytes, by id. A row has one column per entry. The id of an image's
            or a soft prompt's position is no entry, but looking it up gives `b"<|input|>"`.
        str_vocab: Each token's text, by id.
        max_context_length: The most tokens that a context may have.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        start_engine: Callable[[int], Engine],
        options: Options,
    ) -> None:
        self.tokenizer = tokenizer
        self.byte_vocab, self.str_vocab = decode_vocab(tokenizer)
        engine = start_engine(len(self.byte_vocab))
        self._attach(engine, options, AdapterRegistry(engine))
        if is_models_own(tokenizer, engine.info.name):
            note_end_ids(tokenizer, self.end_ids)

    async def next_token_logprobs(
        self, token_ids: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The float32 logprob of every token after a context, of shape `[len(byte_vocab)]`."""
        return await self._front.rows.row(self._front.batches.one(token_ids, lora_name, ROW))

    async def batch_next_token_logprobs(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None = None
    ) -> torch.Tensor:
        """One row per context, in order, of shape `[contexts, len(byte_vocab)]`."""
        batch = self._front.batches.many(token_ids_list, lora_name, ROW)
        return await self._front.rows.matrix(batch)

    async def score(
        self,
        context: TokenIds,
        continuation: TokenIds,
        lora_name: str | None = None,
        *,
        stride: int | None = None,
    ) -> torch.Tensor:
        """The logprob of each continuation token, given the context and the tokens before it.

        Args:
            context: At least one token, such as BOS.
            continuation: The tokens to score. To score text whose join with the context you can't
                choose, encode each joined text, and take their common prefix as the context.
            lora_name: The adapter.
            stride: Allows a text of any length. A window of `max_context_length` tokens starts at
                the text's first token, and moves on by this many at a time. Each token is scored in
                the first window that holds the token before it. No BOS is added to later windows.
        """
        return (await self._front.score([(context, continuation)], lora_name, stride))[0]

    async def batch_score(
        self,
        pairs: Pairs,
        lora_name: str | None = None,
        progress: bool = False,
        *,
        stride: int | None = None,
    ) -> list[torch.Tensor]:
        """`score` for each `(context, continuation)` pair, with a progress bar on request."""
        return await self._front.score(pairs, lora_name, stride, progress)

    async def analyze(
        self,
        context: TokenIds,
        continuation: TokenIds,
        *,
        top_k: int = 0,
        lora_name: str | None = None,
        stride: int | None = None,
    ) -> Analysis:
        """`score`, with each token's entropy and rank, and the `top_k` likeliest in its place."""
        pairs = [(context, continuation)]
        return (await self._front.analyze(pairs, top_k, lora_name, stride, False))[0]

    async def batch_analyze(
        self,
        pairs: Pairs,
        *,
        top_k: int = 0,
        lora_name: str | None = None,
        progress: bool = False,
        stride: int | None = None,
    ) -> list[Analysis]:
        """`analyze` for each `(context, continuation)` pair, with a progress bar on request."""
        return await self._front.analyze(pairs, top_k, lora_name, stride, progress)

    async def top_logprobs(
        self, token_ids: TokenIds, k: int, lora_name: str | None = None
    ) -> TopLogprobs:
        """The `k` likeliest next tokens and their logprobs, best first.

        Tokens that tie may come in any order.
        """
        batch = self._front.batches.one(
            token_ids, lora_name, Top(check_int(k, "k", 1, self._front.width))
        )
        (top,) = await self._front.batcher.ask(batch)
        return TopLogprobs(*map(self._front.to_device, top))

    async def batch_top_logprobs(
        self, token_ids_list: Iterable[TokenIds], k: int, lora_name: str | None = None
    ) -> TopLogprobs:
        """`top_logprobs` for each context, as two tensors of shape `[contexts, k]`."""
        op = Top(check_int(k, "k", 1, self._front.width))
        tops = await self._front.batcher.ask(
            self._front.batches.many(token_ids_list, lora_name, op)
        )
        ids = self._front.stack([top.token_ids for top in tops], op.k, torch.int64)
        return TopLogprobs(ids, self._front.stack([top.logprobs for top in tops], op.k))

    async def token_logprobs(
        self, token_ids: TokenIds, candidates: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The logprob of each candidate as the next token, in order. Candidates may repeat."""
        op = Chosen(pack_ids(candidates, "candidates", self._front.width))
        batch = self._front.batches.one(token_ids, lora_name, op)
        return self._front.to_device((await self._front.batcher.ask(batch))[0])

    async def hidden_state(self, token_ids: TokenIds, lora_name: str | None = None) -> torch.Tensor:
        """The last layer's state after the final norm, which the output head reads, in float32."""
        return (await self._front.hidden_states([token_ids], lora_name, type(self).__name__))[0]

    async def batch_hidden_state(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None = None
    ) -> torch.Tensor:
        """`hidden_state` for each context, of shape `[contexts, hidden size]`."""
        return await self._front.hidden_states(token_ids_list, lora_name, type(self).__name__)

    async def sample_next(
        self,
        token_ids: TokenIds,
        allowed: Allowed | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        lora_name: str | None = None,
        *,
        bitmask: Bitmask | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> SampledToken:
        """Draw the next token. The row is biased, tempered, masked, and then cut.

        Args:
            token_ids: The context.
            allowed: Token ids, or a boolean mask with one entry per token, which is quicker for a
                large set. `None` allows all.
            temperature: At 0 the likeliest allowed token is taken, with `logprob` 0; `log_mass` is
                then 0 if that is the likeliest of all tokens, and `-inf` otherwise.
            seed: Makes this draw repeatable. Use another for each step and each particle.
            lora_name: The adapter.
            bitmask: The allowed tokens as llguidance and xgrammar pack them, in int32 words. With
                `allowed` too, a token must be in both.
            top_k: Keep this many of the likeliest tokens.
            top_p: Keep the fewest likeliest tokens that have this share of the probability. Unlike
                in transformers, tokens that tie at the edge all stay.
            min_p: Keep the tokens that have this share of the likeliest one's probability.
            logit_bias: A number to add to the logits of some ids, before the temperature. It shapes
                only the draw, and `log_weight` corrects for it. `-inf` bans a token.
        """
        context = self._front.batches.one(token_ids, lora_name, ROW)
        shaping = Shaping(temperature, top_k, top_p, min_p, logit_bias)
        draws = self._front.draws.draws(context, allowed, bitmask, shaping, seed)
        return (await self._front.batcher.ask(draws))[0]

    async def batch_sample_next(
        self,
        token_ids_list: Iterable[TokenIds],
        allowed: Allowed | Iterable[Allowed | None] | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        lora_name: str | None = None,
        *,
        bitmask: Bitmask | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> list[SampledToken]:
        """`sample_next` for each context. Give one mask for all, or a mask for each.

        Item `i`'s draw depends on the seed and on `i`, so equal contexts draw independently.
        """
        contexts = self._front.batches.many(token_ids_list, lora_name, ROW)
        shaping = Shaping(temperature, top_k, top_p, min_p, logit_bias)
        draws = self._front.draws.draws(contexts, allowed, bitmask, shaping, seed, is_batch=True)
        return await self._front.batcher.ask(draws)

    async def generate(
        self,
        token_ids: TokenIds,
        max_tokens: int,
        *,
        stop_ids: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        allowed: Allowed | None = None,
        seed: int | None = None,
        lora_name: str | None = None,
        grammar: Grammar | None = None,
        so_far: TokenIds = (),
        logit_bias: Mapping[int, float] | None = None,
    ) -> Generation:
        r"""Continue a prompt inside the engine, and return the tokens, their text and logprobs.

        It ends at a stop, after `max_tokens`, or when the context would pass `max_context_length`.

        Args:
            token_ids: The prompt.
            max_tokens: The most tokens to generate.
            stop_ids: Tokens that end it. `None` means the model's `end_ids`, and `[]` none.
            stop: Strings that end it. They are matched on the generated bytes, across tokens.
            temperature: As for `sample_next`.
            top_k: As for `sample_next`.
            top_p: As for `sample_next`.
            min_p: As for `sample_next`.
            allowed: As for `sample_next`, for every token.
            seed: Gives the same tokens whatever else the model is doing.
            lora_name: The adapter.
            grammar: Constrains the generated text, so that a result with `"stop"` is one of its
                texts.
            so_far: The tokens that earlier calls generated. They follow the prompt, and the
                grammar, the stop strings and the seed go on from them. If they end in a stop,
                nothing is added. The result's `text` includes them, but its tokens and weight
                don't.
            logit_bias: As for `sample_next`, for every token.

        Stops under a grammar:
            With `stop="\n"`, for example:

            - If the text is complete before the stop, as for `yes|no`, the stop ends it and is cut
              off. Its probability is part of `log_weight`.
            - If the stop completes the text, as for `(yes|no)\n`, it ends it and stays in `text`.
            - Otherwise it is text like the rest, as for `SELECT a\nFROM t`.
            - A token such as `}\n`, which holds both the text's end and a stop, is drawn only if
              the grammar ends with that stop.
            - If no stop is given or allowed, the text goes on for as long as it can. It then
              finishes with `"stop"`, and no further token.
        """
        shaping = Shaping(temperature, top_k, top_p, min_p, logit_bias)
        bounds = Bounds(max_tokens, stop_ids, stop, allowed, grammar, [so_far])
        batch, grammars = self._front.generations([token_ids], lora_name, shaping, bounds, seed)
        return (await self._front.generate(batch, grammars))[0]

    async def batch_generate(
        self,
        token_ids_list: Iterable[TokenIds],
        max_tokens: int,
        *,
        stop_ids: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        allowed: Allowed | None = None,
        seed: int | None = None,
        lora_name: str | None = None,
        progress: bool = False,
        grammar: Grammar | Iterable[Grammar | None] | None = None,
        so_far: Iterable[TokenIds] | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> list[Generation]:
        """`generate` for each prompt. Item `i`'s draws depend on the seed and on `i`.

        Give one `grammar` for all or one for each, and a `so_far` for each.
        """
        shaping = Shaping(temperature, top_k, top_p, min_p, logit_bias)
        bounds = Bounds(max_tokens, stop_ids, stop, allowed, grammar, so_far)
        batch, grammars = self._front.generations(
            token_ids_list, lora_name, shaping, bounds, seed, is_batch=True
        )
        return await self._front.generate(batch, grammars, progress)

    def stream(
        self,
        token_ids: TokenIds,
        max_tokens: int,
        *,
        stop_ids: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        allowed: Allowed | None = None,
        seed: int | None = None,
        lora_name: str | None = None,
        grammar: Grammar | None = None,
        so_far: TokenIds = (),
        logit_bias: Mapping[int, float] | None = None,
    ) -> AsyncIterator[StreamStep]:
        """`generate`, a token at a time, for `async for`. A token is drawn when it is read."""
        shaping = Shaping(temperature, top_k, top_p, min_p, logit_bias)
        bounds = Bounds(max_tokens, stop_ids, stop, allowed, grammar, [so_far])
        front = self._front
        batch, _ = front.generations([token_ids], lora_name, shaping, bounds, seed)
        return Stream(self, front.batcher, front.judge, batch, grammar, front.vocab)

    def stream_sync(
        self, token_ids: TokenIds, max_tokens: int, **options: Any
    ) -> Iterator[StreamStep]:
        """`stream`, for a plain `for`."""
        return cast(Stream, self.stream(token_ids, max_tokens, **options))

    async def smc(
        self,
        prompt: TokenIds,
        max_tokens: int,
        particles: int = 32,
        *,
        grammar: Grammar | None = None,
        potential: Potential | None = None,
        every: int | str | None = None,
        power: float = 1.0,
        draft: AsyncLM | None = None,
        resample_below: float = 0.5,
        temperature: float | None = None,
        stop_ids: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        allowed: Allowed | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        lora_name: str | None = None,
        progress: bool = False,
    ) -> Posterior:
        """Estimate a distribution over continuations by sequential Monte Carlo.

        The target gives a continuation `x` the mass `p(x | prompt) ** power * exp(potential(x))`,
        if `grammar` and `allowed` admit it. Its stop is paid for like any token. One that is cut at
        `max_tokens` or the context's limit counts as it is, but has no weight under a grammar.

        If the weights change between two rounds, it raises `BackendError`.

        Args:
            prompt: Token ids.
            max_tokens: The most tokens of a continuation, its stop included.
            particles: How many continuations grow side by side.
            grammar: As for `generate`.
            potential: A function, sync or async, from a list of distinct particles to a log value
                for each. `-inf` rules one out. It may call this model or another. A sync one holds
                up your event loop, so make a slow one async. `smc_sync` takes those too.
            every: The length of a round, after which the particles may be resampled: a number of
                tokens, or up to the token that completes a string. The potential then also gets
                unfinished particles. Those values only guide, and the final one counts once. By
                default a round is one choice of a token, and the potential runs at the end.
            power: Above 1, it favours the continuations that are likely as a whole.
            draft: A faster model with the same vocabulary. It proposes each round's tokens, by
                default 8, and this model scores them in one pass. The target stays the same, but
                forced text is spelled by the draft's tokenizer. A draft that rules out tokens which
                this model allows is refused. That is checked after the prompt only, except for a
                `CustomLM`, which is asked twice for each row.
            resample_below: Resample, systematically, when the effective sample size is below this
                share of `particles`. 0 is never.
            temperature: Of the draws, by default `1 / power`. The weights correct for it.
            stop_ids: As for `generate`.
            stop: As for `generate`.
            allowed: As for `generate`. Without a grammar, it must hold the stop too.
            logit_bias: Shapes the draws, and the weights correct for it. It cannot ban a token.
            seed: Gives the same particles whatever else the model is doing, up to rounding.
            lora_name: The adapter of this model. The draft runs without one.
            progress: Show a progress bar.
        """
        bounds = Bounds(max_tokens, stop_ids, stop, allowed, grammar)
        settings = Settings.check(particles, every, power, resample_below, seed)
        proposal = _front_of_draft(draft), temperature, logit_bias, lora_name
        sampler = Sampler(self._front, [prompt], bounds, settings, potential, *proposal)
        return (await sampler.run(progress))[0]

    async def batch_smc(
        self,
        prompts: Iterable[TokenIds],
        max_tokens: int,
        particles: int = 32,
        *,
        grammar: Grammar | Iterable[Grammar | None] | None = None,
        potential: Potential | Iterable[Potential | None] | None = None,
        every: int | str | None = None,
        power: float = 1.0,
        draft: AsyncLM | None = None,
        resample_below: float = 0.5,
        temperature: float | None = None,
        stop_ids: int | Iterable[int] | None = None,
        stop: str | Iterable[str] = (),
        allowed: Allowed | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        lora_name: str | None = None,
        progress: bool = False,
    ) -> list[Posterior]:
        """`smc` for each prompt, in shared steps. Item `i`'s draws depend on the seed and on `i`.

        Give one `grammar` and one `potential` for all, or one for each. A potential gets the
        particles of one prompt at a time.
        """
        bounds = Bounds(max_tokens, stop_ids, stop, allowed, grammar)
        settings = Settings.check(particles, every, power, resample_below, seed)
        proposal = _front_of_draft(draft), temperature, logit_bias, lora_name
        sampler = Sampler(self._front, prompts, bounds, settings, potential, *proposal, True)
        return await sampler.run(progress)

    async def sample(
        self,
        prompt_token_ids: TokenIds,
        max_tokens: int,
        eos_token_ids: int | Iterable[int] | None,
        temperature: float = 1.0,
        seed: int | None = None,
        lora_name: str | None = None,
    ) -> list[int]:
        """`generate`, for the ids alone and without the stop token. `None` means no stop token."""
        arguments = max_tokens, eos_token_ids, temperature, seed, lora_name
        return (await self._front.sample([prompt_token_ids], *arguments))[0]

    async def batch_sample(
        self,
        prompt_token_ids_list: Iterable[TokenIds],
        max_tokens: int,
        eos_token_ids: int | Iterable[int] | None,
        temperature: float = 1.0,
        seed: int | None = None,
        lora_name: str | None = None,
    ) -> list[list[int]]:
        """`sample` for each prompt. They share the seed, so equal seeded prompts end equally."""
        arguments = max_tokens, eos_token_ids, temperature, seed, lora_name
        return await self._front.sample(prompt_token_ids_list, *arguments)

    next_token_logprobs_sync = blocking(next_token_logprobs)
    batch_next_token_logprobs_sync = blocking(batch_next_token_logprobs)
    score_sync = blocking(score)
    batch_score_sync = blocking(batch_score)
    analyze_sync = blocking(analyze)
    batch_analyze_sync = blocking(batch_analyze)
    top_logprobs_sync = blocking(top_logprobs)
    batch_top_logprobs_sync = blocking(batch_top_logprobs)
    token_logprobs_sync = blocking(token_logprobs)
    hidden_state_sync = blocking(hidden_state)
    batch_hidden_state_sync = blocking(batch_hidden_state)
    sample_next_sync = blocking(sample_next)
    batch_sample_next_sync = blocking(batch_sample_next)
    generate_sync = blocking(generate)
    batch_generate_sync = blocking(batch_generate)
    smc_sync = blocking(smc)
    batch_smc_sync = blocking(batch_smc)
    sample_sync = blocking(sample)
    batch_sample_sync = blocking(batch_sample)

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end a generation, unless it is given other `stop_ids`."""
        return sorted(self._front.end_ids)

    @property
    def stats(self) -> Stats:
        """A snapshot of the model's counters."""
        batcher = self._front.batcher
        return self._engine.count_work().to_stats(batcher.rows_served, batcher.cache_hits)

    def cache_kv(self, prompt_tokens: TokenIds, lora_name: str | None = None) -> None:
        """Compute a prompt's KV state now, blocking. KV is reused without this call too.

        On transformers and MLX, such prompts are evicted last, for up to half of `kv_cache_bytes`.
        """
        self._front.batcher.ask_sync(self._front.batches.one(prompt_tokens, lora_name, Warm()))

    def clear_kv_cache(self) -> None:
        """Drop all KV state, and keep the cached rows."""
        self._engine.check_alive()
        self._engine.post(self._engine.clear_kv)

    def clear_cache(self) -> None:
        """Drop the cached rows and all KV state."""
        self.clear_kv_cache()
        self._front.batcher.clear_rows()
        self._front.batcher.refusal = None
        self._front.release_memory()

    def reset_async_queries(self) -> None:
        """Discard the queries that the engine has not begun; they raise `QueryResetError`."""
        self._engine.check_alive()
        self._front.batcher.reset()

    def add_new_lora(self, lora_path: AdapterSource, lora_name: str = "lora_1") -> None:
        """Register a LoRA adapter, with the weights that it has now.

        Registering a name again replaces its weights. Calls already made keep the old ones.

        It takes LoRA on linear layers and the input embedding, also with `rank_pattern`,
        `alpha_pattern` and rsLoRA, and on vLLM also on routed experts. Anything else raises
        `ValueError`. Weights for vision or audio are left out, and an adapter that has some for the
        vision tower can't read images. On transformers and MLX it is held in float32, not merged.

        Args:
            lora_path: A folder that peft saved, or a `PeftModel`, whose active adapter is copied.
                That may be wrapped, as by DDP or `torch.compile`. Under FSDP2, call this on every
                rank. Except on vLLM, the folder may also be mlx-lm's.
            lora_name: The name by which calls ask for it.
        """
        self._engine.check_alive()
        self._front.adapters.add(read_adapter(lora_path), lora_name)

    def remove_lora(self, lora_name: str) -> None:
        """Unregister an adapter. It is unloaded once the calls already made have finished."""
        self._front.adapters.remove(lora_name)

    def add_images(self, text: str, images: Image | Sequence[Image], **options: Any) -> list[int]:
        """Encode a prompt's images, blocking, and return the ids of the whole prompt.

        An image's positions get ids above the vocabulary. They may stand anywhere in a context,
        together and in order, until `remove_inputs`. While they are held, an equal image gets the
        same ids, and is not encoded again. They have no probability, so a continuation, candidates
        and `so_far` refuse them. If the vision tower's weights change, add the images again.

        Args:
            text: What the chat template of the model's processor wrote.
            images: A PIL image for each that the text marks. It is turned upright and into RGB, as
                by transformers' `load_image`. Some families, such as LLaVA-OneVision, take only
                one.
            **options: For the image processor, such as `size`.
        """
        self._front.batcher.freshness.check()
        return self._front.inputs.add_images(self._image_encoder, text, images, options)

    def add_embeddings(self, embeddings: torch.Tensor | NDArray[np.floating]) -> list[int]:
        """Hold a copy of a soft prompt, and return an id for each of its positions.

        The ids may stand anywhere in a context, in any order, until `remove_inputs`. While they
        are held, equal embeddings get the same ids.

        Args:
            embeddings: `[positions, embedding size]`, as transformers' `inputs_embeds` has them.
        """
        return self._front.inputs.add_embeddings(embeddings)

    def remove_inputs(self, token_ids: TokenIds) -> None:
        """Undo one add of each image and soft prompt that has an id in `token_ids`.

        After its last add is undone, its ids raise `ValueError`. Calls already made still finish.
        """
        self._front.inputs.remove(token_ids)

    def update_weights(self, source: WeightSource) -> None:
        """Replace some or all of the model's weights, blocking until that is done.

        Calls made before this get the old weights, and calls made after it the new. An `smc` with
        rounds to go raises, and a `stream` goes on with the new ones.

        Weights that do not fit raise `ValueError` before anything changes. After any other error or
        an interrupt, the model is wholly the old one or wholly the new, or else every call raises
        `EngineDeadError`. On transformers and MLX the weights are written into `lm.model`, which is
        your own object if you passed one in.

        Args:
            source: A checkpoint folder, or `(name, tensor)` pairs, named as in a transformers model
                or its checkpoint. Each tensor is copied before the next is asked for.

        Details:
            - Adapters, the tokenizer and settings that you overrode at loading stay. So does an
              adapter from the model's own folder, so give weights without that one.
            - The copies of pairs take as much memory as the tensors. A folder's files are mapped
              instead, so don't write to them meanwhile.
            - Under FSDP2, call this on every rank within 30 s, or give each weight's
              `full_tensor()`.
            - With a checkpoint's own names, give all of a layer's experts. On a GPU, vLLM needs
              room for a second copy of such a layer.
            - A vision tower that was loaded apart, as on vLLM, can't be updated. Once it is given
              other weights, images are refused.
            - Through a server, the weights wait in its temporary folder, which `TMPDIR` sets. Once
              uploaded, they go through even if you interrupt.
        """
        self._engine.check_may_wait()
        self._front.committer.commit(self._prepare_update(source), self.clear_cache)

    def cleanup(self) -> None:
        """Stop the engine and free its memory. Pending and later calls raise `ModelClosedError`."""
        self._close()

    def __repr__(self) -> str:
        info = self._engine.info
        model = info.name or getattr(self.tokenizer, "name_or_path", "")
        state = "" if self._engine.failure is None else ", stopped"
        return (
            f"<{type(self).__name__} {model!r}: backend={info.backend}, dtype={info.dtype}, "
            f"kv_reuse={info.kv_reuse}{state}>"
        )

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _original=self)  # the original owns the engine
        return duplicate

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cleanup()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cleanup()

    def _attach(
        self,
        engine: Engine,
        options: Options,
        adapters: AdapterRegistry,
        store: MakeStore = InputStore,
    ) -> None:
        """Put the calls in front of an engine. The tokenizer and the vocabularies must be set."""
        self._engine, info = engine, self._complete(engine.info)
        if info.embedding_size:
            self.byte_vocab = ByteVocab(self.byte_vocab)
        self._front = Front(engine, self.tokenizer, self.byte_vocab, info, options, adapters, store)
        self.max_context_length = self._front.info.max_context_length
        self._close = weakref.finalize(self, self._front.close)

    def _complete(self, info: ModelInfo) -> ModelInfo:
        """An engine's description of its model, with the special tokens of the tokenizer."""
        return info._replace(
            end_ids={*info.end_ids, *end_ids(self.tokenizer)},
            placeholder_ids=with_tokenizers_placeholders(info.placeholder_ids, self.tokenizer),
        )

    def _image_encoder(self) -> ImageEncoder:
        """Called by the first `add_images`, and again after `Front.drop_images` or an error."""
        raise ValueError(
            f"{type(self).__name__} cannot encode images; load a model that reads them, with "
            'backend="vllm" or backend="hf"'
        )

    def _prepare_update(self, source: WeightSource) -> Write:
        """Check new weights, and return the function that puts them in place."""
        raise ValueError(f"{type(self).__name__} has no weights that can be updated")


def _front_of_draft(draft: object) -> Front | None:
    if draft is None:
        return None
    if not isinstance(draft, AsyncLM):
        raise TypeError(
            f"draft must be a loaded model, not {type(draft).__name__}; use load_model_by_name"
        )
    return draft._front
