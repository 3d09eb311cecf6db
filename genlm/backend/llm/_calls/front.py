"""Everything between `AsyncLM`'s methods and its engine, put together for one model."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from .._batch import Batch
from .._grammars.named_tokens import NamedTokens
from .._grammars.vocabulary import TokenizerFacts
from .._reduce.ops import ROW, Analyze, Generate, Hidden, Op, Score
from .._reduce.transfer import exclusive
from .._schedule.engine import Engine, ModelInfo
from .._schedule.row_cache import default_capacity
from ..grammar import Grammar
from ..results import Analysis, Generation
from .adapters import AdapterRegistry
from .batcher import Batcher
from .batches import BatchBuilder, Pairs
from .draws import Bounds, DrawBuilder, Shaping
from .generation import make_generation
from .inputs import MakeStore
from .options import Options
from .rows import RowFetcher
from .validation import TokenIds, check_int
from .verdicts import Judge
from .weight_updates import Committer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
Result = TypeVar("Result", Analysis, Generation)


class Front:
    """Builds batches from arguments, asks the engine, and puts the results on the user's device."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: "PreTrainedTokenizerBase",
        vocab: Sequence[bytes],
        info: ModelInfo,
        options: Options,
        adapters: AdapterRegistry,
        make_store: MakeStore,
    ) -> None:
        """`info` is `engine.info`, plus the special tokens that the engine does not know of."""
        self._tokenizer = tokenizer
        self.engine = engine
        self.info = info = options.limit(info)
        self.vocab = engine.vocab = tuple(vocab)
        self.width = width = len(vocab)
        rows = default_capacity(width) if options.cache_size is None else options.cache_size
        self.batcher = Batcher(engine, width, rows)
        self.adapters = adapters
        self.inputs = make_store(engine, info, options.max_input_bytes)
        self.batches = BatchBuilder(width, info, self.adapters, self.inputs)
        self.committer = Committer(engine, self.batcher)
        self.end_ids = {token for token in info.end_ids if 0 <= token < width}
        readable = min(width, info.num_embeddings)
        named_tokens = functools.partial(NamedTokens.of, tokenizer, self.vocab, readable)
        self.draws = DrawBuilder(self.vocab, info, self.end_ids, named_tokens)
        self.judge = Judge()
        self._device = options.device
        self.rows = RowFetcher(self.batcher, width, options.device)

    async def score(
        self,
        pairs: Pairs,
        lora_name: str | None,
        stride: int | None,
        progress: bool = False,
        make_op: Callable[[bytes], Op[torch.Tensor]] = Score,
    ) -> list[torch.Tensor]:
        texts = self.batches.pairs(pairs, lora_name, make_op, stride)
        scores = await self._ask_windows(*texts, torch.cat, "scoring" if progress else None)
        return list(map(self.to_device, scores))

    async def hidden_states(
        self, contexts: Iterable[TokenIds], lora_name: str | None, model_name: str
    ) -> torch.Tensor:
        if (size := self.engine.info.hidden_size) is None:
            raise ValueError(f"this {model_name} has no hidden states to give")
        batch = self.batches.many(contexts, lora_name, Hidden())
        return self.stack(await self.batcher.ask(batch), size)

    async def analyze(
        self, pairs: Pairs, top_k: int, lora_name: str | None, stride: int | None, progress: bool
    ) -> list[Analysis]:
        k = check_int(top_k, "top_k", 0, self.width)
        texts = self.batches.pairs(pairs, lora_name, lambda ids: Analyze(ids, k), stride)
        label = "analysing" if progress else None
        results = await self._ask_windows(*texts, _join_analyses, label)
        return list(map(self._with_tensors_on_device, results))

    def generations(
        self,
        prompts: Iterable[TokenIds],
        lora_name: str | None,
        shaping: Shaping,
        bounds: Bounds,
        seed: int | None,
        is_batch: bool = False,
    ) -> tuple[Batch[Generate], list[Grammar | None]]:
        """Check the arguments, and return the batch and the grammars to pass to `generate`."""
        contexts = self.batches.many(prompts, lora_name, ROW)
        asked = self.draws.generations(contexts, shaping, bounds, seed, is_batch)
        if bounds.grammar is not None:
            self.prepare_for_grammars()
        return asked

    def prepare_for_grammars(self) -> None:
        """Give the engine the facts about the tokenizer that grammars need, if it lacks them."""
        if self.engine.matches_grammars and self.engine.tokenizer_facts is None:
            readable = min(self.width, self.engine.info.num_embeddings)
            self.engine.tokenizer_facts = TokenizerFacts.of(self._tokenizer, self.vocab, readable)

    async def generate(
        self, batch: Batch[Generate], grammars: list[Grammar | None], progress: bool = False
    ) -> list[Generation]:
        answers = await self.batcher.ask(batch, "generating" if progress else None)
        generations = [
            self._with_tensors_on_device(make_generation(*each, self.vocab))
            for each in zip(batch.contexts, batch.ops, answers, strict=True)
        ]
        return await self.judge.review(generations, grammars)

    async def sample(
        self,
        prompts: Iterable[TokenIds],
        max_tokens: int,
        eos_token_ids: int | Iterable[int] | None,
        temperature: float,
        seed: int | None,
        lora_name: str | None,
    ) -> list[list[int]]:
        batch = self.batches.many(prompts, lora_name, ROW)
        bounds = Bounds(max_tokens, () if eos_token_ids is None else eos_token_ids)
        generations = await self.generate(
            *self.draws.generations(batch, Shaping(temperature), bounds, seed, is_sample=True)
        )
        return [g.token_ids[: -1 if g.finish_reason == "stop" else None] for g in generations]

    def drop_images(self, cause: str) -> None:
        """Make the images that were added so far unusable, once their encoder has changed.

        `cause` completes "was dropped because". Any thread may call this.
        """
        if self.inputs.drop_images(cause):
            self.batcher.outdate_rows()

    def release_memory(self) -> None:
        """Free what is kept only to make the caller's side of later calls faster."""
        self.rows.memory.release()
        self.batches.forget_prefixes()
        self.inputs.finder.forget()
        self.judge.forget()

    def close(self) -> None:
        self.batcher.close()
        self.inputs.close()
        self.release_memory()

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device is None:
            return tensor
        with exclusive(self._device):
            return tensor.to(self._device)

    def stack(
        self, rows: list[torch.Tensor], size: int, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """The rows as one matrix on the user's device. `size` and `dtype` are for an empty one."""
        return self.to_device(torch.stack(rows) if rows else torch.empty(0, size, dtype=dtype))

    async def _ask_windows(
        self,
        batch: Batch[Op[T]],
        texts: list[list[range | None]],
        join: Callable[[list[T]], T],
        progress: str | None,
    ) -> list[T]:
        """Get the batch's results, and join those of each text's windows into one."""
        parts = list(itertools.chain(*texts))
        results = iter(await self.batcher.ask(batch, progress, parts if any(parts) else ()))
        return [
            join([next(results) for _ in windows]) if len(windows) > 1 else next(results)
            for windows in texts
        ]

    def _with_tensors_on_device(self, result: Result) -> Result:
        if self._device is None:
            return result
        tensors = {k: self.to_device(v) for k, v in vars(result).items() if torch.is_tensor(v)}
        return dataclasses.replace(result, **tensors)  # type: ignore[arg-type]


def _join_analyses(parts: list[Analysis]) -> Analysis:
    return Analysis(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
