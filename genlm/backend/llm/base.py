"""The calls that every backend offers."""

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from tqdm.auto import tqdm

from ..tokenization import decode_vocab
from ._front.batcher import Batcher
from ._front.options import Options
from ._front.row_cache import default_capacity
from ._front.sampling import sample_continuations
from ._front.validation import (
    Allowed,
    QueryBuilder,
    TokenIds,
    check_int,
    check_seed,
    check_temperature,
)
from ._seam.engine import Engine
from ._seam.jobs import Adapter
from ._seam.ops import ROW, Warm
from ._seam.transfer import exclusive
from .results import SampledToken, Stats, TopLogprobs

T = TypeVar("T")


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
        self._adapter_ids = itertools.count(1)

    async def next_token_logprobs(
        self, token_ids: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The float32 logprob of every token after a context, of shape `[len(byte_vocab)]`."""
        (row,) = await self._batcher.ask([self._build.query(token_ids, lora_name, ROW)])
        return self._tensor(row)

    def next_token_logprobs_sync(
        self, token_ids: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """`next_token_logprobs`, blocking."""
        (row,) = self._batcher.ask_sync([self._build.query(token_ids, lora_name, ROW)])
        return self._tensor(row)

    async def batch_next_token_logprobs(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None = None
    ) -> torch.Tensor:
        """One row per context, in order, of shape `[contexts, len(byte_vocab)]`."""
        queries = self._build.rows(token_ids_list, lora_name)
        return self._tensor(await self._batcher.ask_rows(queries))

    def batch_next_token_logprobs_sync(
        self, token_ids_list: Iterable[TokenIds], lora_name: str | None = None
    ) -> torch.Tensor:
        """`batch_next_token_logprobs`, blocking."""
        queries = self._build.rows(token_ids_list, lora_name)
        return self._tensor(self._batcher.ask_rows_sync(queries))

    async def score(
        self, context: TokenIds, continuation: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The logprob of each continuation token, given the context and the tokens before it."""
        return (await self.batch_score([(context, continuation)], lora_name))[0]

    def score_sync(
        self, context: TokenIds, continuation: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """`score`, blocking."""
        return self.batch_score_sync([(context, continuation)], lora_name)[0]

    async def batch_score(
        self,
        pairs: Iterable[tuple[TokenIds, TokenIds]],
        lora_name: str | None = None,
        progress: bool = False,
    ) -> list[torch.Tensor]:
        """`score` for each `(context, continuation)` pair, with a progress bar on request."""
        batches = _in_batches(self._build.scores(pairs, lora_name), progress)
        return [self._tensor(a) for batch in batches for a in await self._batcher.ask(batch)]

    def batch_score_sync(
        self,
        pairs: Iterable[tuple[TokenIds, TokenIds]],
        lora_name: str | None = None,
        progress: bool = False,
    ) -> list[torch.Tensor]:
        """`batch_score`, blocking."""
        batches = _in_batches(self._build.scores(pairs, lora_name), progress)
        return [self._tensor(a) for batch in batches for a in self._batcher.ask_sync(batch)]

    async def top_logprobs(
        self, token_ids: TokenIds, k: int, lora_name: str | None = None
    ) -> TopLogprobs:
        """The `k` likeliest next tokens and their logprobs, best first."""
        return self._top(*await self._batcher.ask([self._build.top(token_ids, k, lora_name)]))

    def top_logprobs_sync(
        self, token_ids: TokenIds, k: int, lora_name: str | None = None
    ) -> TopLogprobs:
        """`top_logprobs`, blocking."""
        return self._top(*self._batcher.ask_sync([self._build.top(token_ids, k, lora_name)]))

    async def token_logprobs(
        self, token_ids: TokenIds, candidates: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """The logprob of each candidate as the next token, in order. Candidates may repeat."""
        query = self._build.chosen(token_ids, candidates, lora_name)
        return self._tensor(*await self._batcher.ask([query]))

    def token_logprobs_sync(
        self, token_ids: TokenIds, candidates: TokenIds, lora_name: str | None = None
    ) -> torch.Tensor:
        """`token_logprobs`, blocking."""
        query = self._build.chosen(token_ids, candidates, lora_name)
        return self._tensor(*self._batcher.ask_sync([query]))

    async def sample_next(
        self,
        token_ids: TokenIds,
        allowed: Allowed | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        lora_name: str | None = None,
    ) -> SampledToken:
        """Draw the next token from the tempered distribution, restricted to `allowed`.

        Args:
            token_ids: The context.
            allowed: Token ids, or a boolean mask with one entry per token. `None` allows all.
            temperature: At 0 the likeliest allowed token is taken, with `logprob` 0; `log_mass` is
                then 0 if that is the likeliest of all tokens, and `-inf` otherwise.
            seed: Makes this draw repeatable. Use another for each step and each particle.
            lora_name: The adapter.
        """
        query = self._build.draw(token_ids, allowed, temperature, seed, lora_name)
        return (await self._batcher.ask([query]))[0]

    def sample_next_sync(
        self,
        token_ids: TokenIds,
        allowed: Allowed | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        lora_name: str | None = None,
    ) -> SampledToken:
        """`sample_next`, blocking."""
        query = self._build.draw(token_ids, allowed, temperature, seed, lora_name)
        return self._batcher.ask_sync([query])[0]

    async def sample(
        self,
        prompt_token_ids: TokenIds,
        max_tokens: int,
        eos_token_ids: int | Iterable[int] | None,
        temperature: float = 1.0,
        seed: int | None = None,
        lora_name: str | None = None,
    ) -> list[int]:
        """Sample a continuation, and return its ids without the prompt or the stop token.

        It ends at one of `eos_token_ids`, after `max_tokens`, or when the context would pass
        `max_context_length`. Temperature 0 is greedy. A seed gives the same tokens whatever else
        the model is doing, and touches no global generator.
        """
        samples = await self.batch_sample(
            [prompt_token_ids], max_tokens, eos_token_ids, temperature, seed, lora_name
        )
        return samples[0]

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
        self._engine.check_alive()
        return await sample_continuations(
            self._batcher,
            self._build.rows(prompt_token_ids_list, lora_name),
            max_tokens=check_int(max_tokens, "max_tokens", 0),
            max_context_length=self.max_context_length,
            stop_ids=self._build.stop_ids(eos_token_ids, "eos_token_ids"),
            temperature=check_temperature(temperature),
            seed=check_seed(seed),
        )

    @property
    def stats(self) -> Stats:
        """A snapshot of the model's counters."""
        return Stats(
            rows_served=self._batcher.rows_served,
            cache_hits=self._batcher.cache_hits,
            **vars(self._engine.work),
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

    def _top(self, top: TopLogprobs) -> TopLogprobs:
        return TopLogprobs(*map(self._tensor, top))


def _in_batches(queries: list[T], progress: bool) -> Iterator[list[T]]:
    if not progress:
        yield queries
        return
    size = max(16, len(queries) // 100)
    with tqdm(total=len(queries), desc="scoring", unit="pair") as bar:
        for start in range(0, len(queries), size):
            batch = queries[start : start + size]
            yield batch
            bar.update(len(batch))
