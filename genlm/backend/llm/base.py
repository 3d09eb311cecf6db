"""The calls that every backend offers."""

import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch

from ..tokenization import decode_vocab
from ._checkpoints.locating import end_ids
from ._checkpoints.weights.pairs import WeightSource
from ._front.batcher import Batcher
from ._front.blocking import blocking
from ._front.draws import Allowed, Bitmask, DrawBuilder, Shaping
from ._front.generation import Stream, make_generation
from ._front.options import Options
from ._front.row_cache import default_capacity
from ._front.validation import QueryBuilder, TokenIds, check_int, pack_ids
from ._front.weight_updates import Committer, Write
from ._seam.engine import Engine
from ._seam.jobs import Adapter, Query
from ._seam.ops import ROW, Analyze, Answer, Chosen, Hidden, Score, Top, Warm
from ._seam.transfer import exclusive
from .results import Analysis, Generation, SampledToken, Stats, StreamStep, TopLogprobs

Result = TypeVar("Result", Analysis, Generation)
Pairs = Iterable[tuple[TokenIds, TokenIds]]


class AsyncLM:
    """A language model that answers concurrent queries in shared forward steps.

    Get one from `load_model_by_name` or a backend's `from_name`. It may be used from any number of
    event loops and threads. Each `_sync` method blocks, also inside a running loop.

    A context is a list, tuple, array or tensor of token ids, used as given: no BOS is added.
    `lora_name` picks an adapter registered with `add_new_lora`; `None` is the base model.

    Attributes:
        tokenizer: The Hugging Face tokenizer.
        byte_vocab: Each token's bytes, by id. A row has one column per entry.
        str_vocab: Each token's text, by id.
        max_context_length: The most tokens that a context may have.
    """

    def __init__(
        self, tokenizer: Any, start_engine: Callable[[int], Engine], options: Options
    ) -> None:
        self.tokenizer = tokenizer
        self.byte_vocab, self.str_vocab = decode_vocab(tokenizer)
        self._width = len(self.byte_vocab)
        self._device = options.device
        self._engine = engine = start_engine(self._width)
        rows = default_capacity(self._width) if options.cache_size is None else options.cache_size
        self._batcher = Batcher(engine, self._width, rows)
        self._close = weakref.finalize(self, self._batcher.close)
        self.max_context_length = engine.max_context_length
        self._build = QueryBuilder(
            self._width,
            engine.num_embeddings,
            engine.max_context_length,
            engine.allows_empty_context,
        )
        ends = {*engine.end_ids, *end_ids(tokenizer)}
        self._draws = DrawBuilder(
            self._width, engine.num_embeddings, engine.max_context_length, ends
        )
        engine.vocab = self._vocab = tuple(self.byte_vocab)
        self._committer = Committer(engine, self._batcher)
        self._adapter_ids = itertools.count(1)

    async def next_token_logprobs(
        self, token_ids: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The float32 logprob of every token after a context, of shape `[len(byte_vocab)]`."""
        (row,) = await self._batcher.ask([self._build.query(token_ids, lora_name, ROW)])
        return self._tensor(row)

    async def batch_next_token_logprobs(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None = None
    ) -> torch.Tensor:
        """One row per context, in order, of shape `[contexts, len(byte_vocab)]`."""
        queries = self._build.batch(token_ids_list, lora_name, ROW)
        return self._tensor(await self._batcher.ask_rows(queries))

    async def score(
        self, context: TokenIds, continuation: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The logprob of each continuation token, given the context and the tokens before it."""
        queries = self._build.pairs([(context, continuation)], lora_name, Score)
        return self._tensor(*await self._batcher.ask(queries))

    async def batch_score(
        self, pairs: Pairs, lora_name: str | None = None, progress: bool = False
    ) -> list[torch.Tensor]:
        """`score` for each `(context, continuation)` pair, with a progress bar on request."""
        queries = self._build.pairs(pairs, lora_name, Score)
        scores = await self._batcher.ask(queries, "scoring" if progress else None)
        return list(map(self._tensor, scores))

    async def analyze(
        self,
        context: TokenIds,
        continuation: TokenIds,
        *,
        top_k: int = 0,
        lora_name: str | None = None,
    ) -> Analysis:
        """The logprob, entropy and rank of each continuation token, and the `top_k` likeliest."""
        return (await self._analyze([(context, continuation)], top_k, lora_name, False))[0]

    async def batch_analyze(
        self, pairs: Pairs, *, top_k: int = 0, lora_name: str | None = None, progress: bool = False
    ) -> list[Analysis]:
        """`analyze` for each `(context, continuation)` pair, with a progress bar on request."""
        return await self._analyze(pairs, top_k, lora_name, progress)

    async def top_logprobs(
        self, token_ids: TokenIds, k: int, lora_name: str | None = None
    ) -> TopLogprobs:
        """The `k` likeliest next tokens and their logprobs, best first."""
        query = self._build.query(token_ids, lora_name, Top(check_int(k, "k", 1, self._width)))
        (top,) = await self._batcher.ask([query])
        return TopLogprobs(*map(self._tensor, top))

    async def batch_top_logprobs(
        self, token_ids_list: Iterable[TokenIds], k: int, lora_name: str | None = None
    ) -> TopLogprobs:
        """`top_logprobs` for each context, as two tensors of shape `[contexts, k]`."""
        op = Top(check_int(k, "k", 1, self._width))
        tops = await self._batcher.ask(self._build.batch(token_ids_list, lora_name, op))
        ids = self._stack([top.token_ids for top in tops], op.k, torch.int64)
        return TopLogprobs(ids, self._stack([top.logprobs for top in tops], op.k))

    async def token_logprobs(
        self, token_ids: TokenIds, candidates: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The logprob of each candidate as the next token, in order. Candidates may repeat."""
        op = Chosen(pack_ids(candidates, "candidates", self._width))
        return self._tensor(*await self._batcher.ask([self._build.query(token_ids, lora_name, op)]))

    async def hidden_state(self, token_ids: TokenIds, lora_name: str | None = None) -> torch.Tensor:
        """The last layer's state after the final norm, which the output head reads, in float32."""
        self._hidden_size()
        query = self._build.query(token_ids, lora_name, Hidden())
        return self._tensor(*await self._batcher.ask([query]))

    async def batch_hidden_state(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None = None
    ) -> torch.Tensor:
        """`hidden_state` for each context, of shape `[contexts, hidden size]`."""
        size = self._hidden_size()
        queries = self._build.batch(token_ids_list, lora_name, Hidden())
        return self._stack(await self._batcher.ask(queries), size)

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
    ) -> SampledToken:
        """Draw the next token. The row is tempered, masked, and cut by `top_k`, `top_p`, `min_p`.

        Args:
            token_ids: The context.
            allowed: Token ids, or a boolean mask with one entry per token. `None` allows all.
            temperature: At 0 the likeliest allowed token is taken, with `logprob` 0; `log_mass` is
                then 0 if that is the likeliest of all tokens, and `-inf` otherwise.
            seed: Makes this draw repeatable. Use another for each step and each particle.
            lora_name: The adapter.
            bitmask: The allowed tokens as llguidance and xgrammar pack them, in int32 words.
            top_k: Keep this many of the likeliest tokens.
            top_p: Keep the fewest likeliest tokens that have this share of the probability.
            min_p: Keep the tokens that have this share of the likeliest one's probability.
        """
        context = self._build.query(token_ids, lora_name, ROW)
        masks, shaping = (
            self._draws.masks(1, allowed, bitmask),
            Shaping(temperature, top_k, top_p, min_p),
        )
        return (await self._batcher.ask(self._draws.draws([context], masks, shaping, seed)))[0]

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
    ) -> list[SampledToken]:
        """`sample_next` for each context. A mask is one for all, or has a row for each.

        Item `i` draws from a stream made of the seed and `i`, so equal contexts draw independently.
        """
        contexts = self._build.batch(token_ids_list, lora_name, ROW)
        masks = self._draws.masks(len(contexts), allowed, bitmask, is_batch=True)
        shaping = Shaping(temperature, top_k, top_p, min_p)
        return await self._batcher.ask(self._draws.draws(contexts, masks, shaping, seed))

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
    ) -> Generation:
        """Continue a prompt inside the engine, and return the tokens, their text and logprobs.

        It ends at a stop, after `max_tokens`, or when the context would pass `max_context_length`.

        Args:
            token_ids: The prompt.
            max_tokens: The most tokens to generate.
            stop_ids: Tokens that end it. `None` means the model's own end tokens, `[]` none.
            stop: Strings that end it. They are matched on the generated bytes, across tokens.
            temperature: As for `sample_next`.
            top_k: As for `sample_next`.
            top_p: As for `sample_next`.
            min_p: As for `sample_next`.
            allowed: As for `sample_next`, for every token.
            seed: Gives the same tokens whatever else the model is doing.
            lora_name: The adapter.
        """
        shaping = Shaping(temperature, top_k, top_p, min_p)
        queries = self._generations(
            [token_ids], lora_name, allowed, shaping, seed, max_tokens, stop_ids, stop
        )
        return (await self._generate(queries))[0]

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
    ) -> list[Generation]:
        """`generate` for each prompt. Item `i` draws from a stream made of the seed and `i`."""
        shaping = Shaping(temperature, top_k, top_p, min_p)
        queries = self._generations(
            token_ids_list,
            lora_name,
            allowed,
            shaping,
            seed,
            max_tokens,
            stop_ids,
            stop,
            is_batch=True,
        )
        return await self._generate(queries, progress)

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
    ) -> AsyncIterator[StreamStep]:
        """`generate`, a token at a time, for `async for`. A token is computed when it is read."""
        shaping = Shaping(temperature, top_k, top_p, min_p)
        queries = self._generations(
            [token_ids], lora_name, allowed, shaping, seed, max_tokens, stop_ids, stop
        )
        return Stream(self, self._batcher, queries[0], self._vocab)

    def stream_sync(
        self, token_ids: TokenIds, max_tokens: int, **options: Any
    ) -> Iterator[StreamStep]:
        """`stream`, for a plain `for`."""
        return cast(Stream, self.stream(token_ids, max_tokens, **options))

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
        return (await self._sample([prompt_token_ids], *arguments))[0]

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
        return await self._sample(prompt_token_ids_list, *arguments)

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
    sample_sync = blocking(sample)
    batch_sample_sync = blocking(batch_sample)

    @property
    def stats(self) -> Stats:
        """A snapshot of the model's counters."""
        return Stats(
            rows_served=self._batcher.rows_served,
            cache_hits=self._batcher.cache_hits,
            **vars(self._engine.count_work()),
        )

    def cache_kv(self, prompt_tokens: TokenIds, lora_name: str | None = None) -> None:
        """Compute a prompt's KV state now, blocking. KV is reused without this call too."""
        self._batcher.ask_sync([self._build.query(prompt_tokens, lora_name, Warm())])

    def clear_kv_cache(self) -> None:
        """Drop all KV state, and keep the cached rows."""
        self._engine.check_alive()
        self._engine.post(self._engine.clear_kv)

    def clear_cache(self) -> None:
        """Drop the cached rows and all KV state."""
        self.clear_kv_cache()
        self._batcher.clear_rows()

    def reset_async_queries(self) -> None:
        """Discard the queries that the engine has not begun; they raise `QueryResetError`."""
        self._engine.check_alive()
        self._batcher.reset()

    def add_new_lora(self, lora_path: str | os.PathLike[str], lora_name: str = "lora_1") -> None:
        """Register the PEFT LoRA adapter in a folder, with the weights that it holds now.

        Registering a name again replaces its weights. Calls already made keep the old ones.
        """
        self._engine.check_alive()
        if not isinstance(lora_name, str):
            raise TypeError(f"lora_name must be a string, not {type(lora_name).__name__}")
        path = Path(lora_path).expanduser()
        if not (path / "adapter_config.json").is_file():
            raise ValueError(
                f"no LoRA adapter at {str(path)!r}: give the folder with adapter_config.json that "
                "peft's save_pretrained or huggingface_hub.snapshot_download made"
            )
        adapter = Adapter(next(self._adapter_ids))
        self._engine.load_adapter(adapter.id, path)
        unload = functools.partial(self._engine.unload_adapter, adapter.id)
        weakref.finalize(adapter, self._engine.post, unload).atexit = False
        self._build.adapters[lora_name] = adapter

    def remove_lora(self, lora_name: str) -> None:
        """Unregister an adapter. It is unloaded once the calls already made have finished."""
        self._engine.check_alive()
        if self._build.adapter(lora_name) is None:
            raise TypeError("lora_name must be a string, not None")
        self._build.adapters.pop(lora_name, None)

    def update_weights(self, source: WeightSource) -> None:
        """Replace some or all of the model's weights, blocking until that is done.

        Calls made before this get the old weights, and calls made after it the new. Weights that do
        not fit raise `ValueError` before anything changes. After any other error or an interrupt,
        the model is wholly the old one or wholly the new, or else every call raises
        `EngineDeadError`. On transformers and MLX the weights are written into `lm.model`, which is
        your own object if you passed one in.

        Args:
            source: A checkpoint folder, or `(name, tensor)` pairs, named as in a transformers model
                or its checkpoint. Each tensor is copied before the next is asked for.
        """
        self._engine.check_may_wait()
        self._committer.commit(self._prepare_update(source), self.clear_cache)

    def cleanup(self) -> None:
        """Stop the engine and free its memory. Pending and later calls raise `ModelClosedError`."""
        self._close()

    def __repr__(self) -> str:
        about = self._engine.describe()
        model = about.model or getattr(self.tokenizer, "name_or_path", "")
        state = "" if self._engine.failure is None else ", stopped"
        return (
            f"<{type(self).__name__} {model!r}: backend={about.backend}, dtype={about.dtype}, "
            f"kv_reuse={about.kv_reuse}{state}>"
        )

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _original=self)  # the engine lives as long as that does
        return duplicate

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cleanup()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cleanup()

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device is None:
            return tensor
        with exclusive(self._device):
            return tensor.to(self._device)

    def _stack(
        self, rows: list[torch.Tensor], size: int, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        return self._tensor(torch.stack(rows) if rows else torch.empty(0, size, dtype=dtype))

    def _placed(self, result: Result) -> Result:
        """The result, with its tensors on the model's `device`."""
        tensors = {k: self._tensor(v) for k, v in vars(result).items() if torch.is_tensor(v)}
        return dataclasses.replace(result, **tensors)  # type: ignore[arg-type]

    def _hidden_size(self) -> int:
        if self._engine.hidden_size is None:
            raise ValueError(f"this {type(self).__name__} has no hidden states to give")
        return self._engine.hidden_size

    def _prepare_update(self, source: WeightSource) -> Write:
        """Check new weights, and return the function that puts them in place."""
        raise ValueError(f"{type(self).__name__} has no weights that can be updated")

    async def _analyze(
        self, pairs: Pairs, top_k: int, lora_name: str | None, progress: bool
    ) -> list[Analysis]:
        k = check_int(top_k, "top_k", 0, self._width)
        queries = self._build.pairs(pairs, lora_name, lambda targets: Analyze(targets, k))
        return list(
            map(self._placed, await self._batcher.ask(queries, "analysing" if progress else None))
        )

    def _generations(
        self,
        token_ids_list: Iterable[TokenIds],
        lora_name: str | None,
        allowed: Allowed | None,
        shaping: Shaping,
        seed: int | None,
        max_tokens: int,
        stop_ids: int | Iterable[int] | None,
        stop: str | Iterable[str],
        is_batch: bool = False,
    ) -> list[Query[Answer]]:
        prompts = self._build.batch(token_ids_list, lora_name, ROW)
        masks, ids = (
            self._draws.masks(len(prompts), allowed, is_batch=is_batch),
            self._draws.stop_ids(stop_ids, "stop_ids"),
        )
        return self._draws.generations(prompts, masks, shaping, seed, max_tokens, ids, stop)

    async def _generate(
        self, queries: list[Query[Answer]], progress: bool = False
    ) -> list[Generation]:
        answers = await self._batcher.ask(queries, "generating" if progress else None)
        return [
            self._placed(make_generation(query, draws, self._vocab))
            for query, draws in zip(queries, answers, strict=True)
        ]

    async def _sample(
        self,
        token_ids_list: Iterable[TokenIds],
        max_tokens: int,
        eos_token_ids: int | Iterable[int] | None,
        temperature: float,
        seed: int | None,
        lora_name: str | None,
    ) -> list[list[int]]:
        prompts = self._build.batch(token_ids_list, lora_name, ROW)
        ids = self._draws.stop_ids(() if eos_token_ids is None else eos_token_ids, "eos_token_ids")
        queries = self._draws.generations(
            prompts,
            [None] * len(prompts),
            Shaping(temperature),
            seed,
            max_tokens,
            ids,
            share_seed=True,
        )
        generations = await self._generate(queries)
        return [g.token_ids[: -1 if g.finish_reason == "stop" else None] for g in generations]
