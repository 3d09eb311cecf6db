"""Gives a vLLM engine images and soft prompts, once it has shown that it reads them rightly."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..._batch import Batch
from ..._calls.rounding import distance, passes, rounding_limit
from ..._checkpoints.weights.layout import empty_model
from ..._inputs import Input
from ..._reduce.ops import ROW, Op
from ..._tokens import Tokens
from ...errors import NonFiniteError
from .dtypes import precision_of

if TYPE_CHECKING:
    from .engine import VllmEngine

_TRIED = 6  # tokens whose embeddings a trial gives as inputs
_TOP_ID = (1 << 31) - 1  # a trial's ids count down from here


class InputLoader:
    """Its methods may be called on any thread but the engine's, and block."""

    ask: Callable[[Batch[Op[torch.Tensor]]], list[torch.Tensor]]  # set once the model takes calls

    def __init__(self, engine: VllmEngine, width: int) -> None:
        self._engine, self._width = engine, width
        self._config = engine.launch.llm.vllm_config
        self._trials = itertools.count(1)
        self._checked: set[bool] = set()  # the values of `is_two_way` that have passed

    def load(self, inputs: Sequence[Input]) -> None:
        for each in inputs:
            self._check_input(each)
        for is_two_way in sorted({False, *(each.is_two_way for each in inputs)} - self._checked):
            self._check_engine(is_two_way)
            self._checked.add(is_two_way)
        self._send(inputs)

    def _refusal(self, cause: object) -> ValueError:
        return ValueError(
            f"vLLM cannot give this model these images or embeddings exactly: {cause}. "
            "Or load it with backend='hf'"
        )

    def _check_input(self, each: Input) -> None:
        text, report = self._config.model_config.hf_text_config, self._engine.report
        # transformers interleaves this family's axes whatever the config says.
        interleaves = each.positions is not None and text.model_type.startswith("qwen3")
        if interleaves and not text.rope_parameters.get("mrope_interleaved"):
            raise self._refusal("add mrope_interleaved=true to its config's rope_parameters")
        if not each.is_two_way:
            return
        if report.why_by_block or report.recurrent:
            raise self._refusal(
                "an image's positions attend to each other, which needs KV state to be reused by "
                f"token, but {report.why_by_block or 'the model has recurrent layers'}"
            )
        if (length := len(each.ids)) > report.step_tokens:
            raise self._refusal(
                f"an image's {length} positions attend to each other, but a step holds only "
                f"{report.step_tokens}; raise max_num_batched_tokens in engine_opts"
            )

    def _check_engine(self, is_two_way: bool) -> None:
        if self._config.kv_transfer_config is not None:
            raise self._refusal("a KV connector would mistake them for another engine's")
        if is_two_way:
            self._on_workers("genlm_on_inputs", "allow_two_way", self._engine.report.block_size)
        else:
            self._on_workers("genlm_open_inputs", self._embedding_scale())
        if not passes(functools.partial(self._trial, is_two_way)):
            raise self._refusal("tokens' own embeddings did not give those tokens' row")
        self._on_workers("genlm_on_inputs", "end_trials")

    def _embedding_scale(self) -> float:
        """What transformers multiplies a row of the embedding table by, for `inputs_embeds`."""
        model = self._config.model_config
        if model.hf_text_config.model_type == "falcon_h1":
            raise self._refusal("it scales the embeddings of tokens outside its embedding layer")
        try:
            layer = empty_model(model.hf_config).get_input_embeddings()
        except ValueError as error:
            raise self._refusal("transformers has no class that says what they mean") from error
        scale = getattr(layer, "scalar_embed_scale", getattr(layer, "embed_scale", None))
        if type(layer) is not nn.Embedding and not isinstance(scale, int | float):
            raise self._refusal(f"its {type(layer).__name__} does more than scale a table's rows")
        return float(scale or 1)

    def _trial(self, is_two_way: bool) -> bool:
        """Whether a context keeps its row when its last tokens are given as embeddings.

        Each is an input of its own, so that two-way attention must give what causal attention does.
        """
        engine, number = self._engine, next(self._trials)
        length = _TRIED + 2 + (engine.report.block_size if is_two_way else 0)
        vocabulary = range(1, min(self._width, engine.info.num_embeddings))
        tokens = random.Random(number).choices(
            vocabulary, k=min(length, engine.info.max_context_length)
        )
        head, tail = tokens[:-_TRIED], tokens[-_TRIED:]
        rows = torch.tensor(max(self._on_workers("genlm_on_inputs", "embed", tail), key=len))
        if rows.shape[1] != engine.info.embedding_size:
            raise self._refusal(f"its embedding table has {rows.shape[1]} columns")
        ids = range(_TOP_ID - number * _TRIED, _TOP_ID)[: len(tail)]
        pairs = zip(ids, rows, strict=True)
        inputs = [Input(range(i, i + 1), row[None], None, is_two_way) for i, row in pairs]
        contexts = [Tokens.from_ids([*head, *end]) for end in (tail, ids, [0] * len(tail))]
        self._send(inputs)
        try:
            plain, given, other = self.ask(
                Batch(contexts, [ROW] * 3, [None] * 3, [0] * 3, None, True)
            )
        except NonFiniteError:
            return False
        finally:
            self._take_back(inputs)
        limit = rounding_limit(plain, precision_of(self._config), contrast=distance(other, plain))
        return distance(given, plain) <= limit

    def _send(self, inputs: Sequence[Input]) -> None:
        engine, tensors = self._engine, {}
        for each in inputs:
            tensors[f"{each.ids.start}"] = each.embeddings
            if each.positions is not None:
                tensors[f"{each.ids.start}.positions"] = torch.tensor(each.positions)
        starts = [(each.ids.start, each.is_two_way) for each in inputs]
        try:
            engine.send_tensors(-inputs[0].ids.start, tensors)
            self._on_workers("genlm_on_inputs", "add", starts)
            engine.call(lambda: engine.add_two_way([i.ids for i in inputs if i.is_two_way]))
        except BaseException:
            self._take_back(inputs)
            raise

    def _take_back(self, inputs: Sequence[Input]) -> None:
        for each in inputs:
            self._engine.post(functools.partial(self._engine.unload_input, each.ids))

    def _on_workers(self, method: str, *args: object) -> list[Any]:
        errors, results = zip(*self._engine.on_workers(method, *args), strict=True)
        if error := next(filter(None, errors), None):
            raise self._refusal(error)
        return list(results)
