"""For the workers: the places in a model runner and its model where a step gets its inputs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from .._replacing import replaced

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

# Gets a step's request ids in the order of their tokens, and the positions on the device.
OnBatch = Callable[[Sequence[str], torch.Tensor | None], None]


class RunnerHooks:
    """Lets a step's embeddings, positions and attention be changed, on Runner V1 or V2."""

    def __init__(self, worker: Worker) -> None:
        self._runner = runner = worker.model_runner
        self._is_v2 = hasattr(runner, "req_states")
        self._module = sys.modules[runner.execute_model.__module__]
        config = runner.model_config
        self.axes: int = config.mrope_num_dims if config.uses_mrope else 1  # of a position
        # If this vLLM lacks a place, that is better found now than in a step.
        with self.uncompiled(), self.watching_batch(lambda *_: None):
            pass

    def embedding_layer(self) -> tuple[nn.Module | None, nn.Module | None]:
        """The layer that the model calls, and its table, which differ under LoRA.

        Both are None on the later stages of a pipeline.
        """
        if not get_pp_group().is_first_rank:
            return None, None
        modules = list(self._runner.get_model().modules())
        tables = [
            module
            for module in modules
            if isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead)
        ]
        if len(tables) != 1:
            raise ValueError(f"it looks each token up in {len(tables)} tables, and not in one")
        (table,) = tables
        wrappers = (each for each in modules if getattr(each, "base_layer", None) is table)
        return next(wrappers, table), table

    def attention_layers(self) -> list[tuple[Attention, int]]:
        """This worker's layers, each with its group's index. They must be of the plain kind."""
        layers = self._runner.vllm_config.compilation_config.static_forward_context
        found = [
            (layers[name], index)
            for index, group in enumerate(self._runner.kv_cache_config.kv_cache_groups)
            for name in group.layer_names
            if name in layers
        ]
        for layer, _ in found:
            if type(layer) is not Attention or layer.kv_sharing_target_layer_name is not None:
                raise ValueError("not all of its layers are plain attention")
            extras = (getattr(layer.impl, name, None) for name in ("sinks", "alibi_slopes"))
            if getattr(layer.impl, "logits_soft_cap", 0) or any(e is not None for e in extras):
                raise ValueError("its attention has a soft cap, sinks or ALiBi")
            if layer.kv_cache.dtype != self._runner.model_config.dtype:
                raise ValueError("its KV cache is quantised; leave kv_cache_dtype at 'auto'")
        return found

    def watching_batch(self, on_batch: OnBatch) -> contextlib.AbstractContextManager[None]:
        """Have a step call `on_batch` before it embeds its tokens, or uses their positions.

        On V2, it is called for each of the two.
        """
        return self._watching_v2(on_batch) if self._is_v2 else self._watching_v1(on_batch)

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Have a step run the model's Python code, and not a compiled or a CUDA graph."""
        graphs = (
            (self._module, "dispatch_cg_and_sync_dp", "need_eager")
            if self._is_v2
            else (self._runner, "_determine_batch_execution_and_padding", "force_eager")
        )
        with (
            _forcing(*graphs),
            _forcing(self._module, "set_forward_context", "skip_compiled"),
            # Compilation mode 1 calls torch's `Module.compile`, which ignores that flag.
            replaced(self._runner.get_model(), "_compiled_call_impl", None),
        ):
            yield

    def _watching_v1(self, on_batch: OnBatch) -> contextlib.AbstractContextManager[None]:
        runner = self._runner

        def notify(*_: object) -> None:
            positions = runner.mrope_positions.gpu if self.axes > 1 else None
            on_batch(runner.input_batch.req_ids, positions)

        return after_each_call(runner, "_prepare_inputs", notify)

    @contextlib.contextmanager
    def _watching_v2(self, on_batch: OnBatch) -> Iterator[None]:
        def with_order(batch: Any, *_: object) -> None:
            on_batch(batch.req_ids, None)

        def with_positions(inputs: Any, batch: Any, *_: object) -> None:
            if self.axes > 1:
                on_batch(batch.req_ids, inputs["positions"])

        with (
            after_each_call(self._runner, "prepare_inputs", with_order),
            after_each_call(self._runner.model_state, "prepare_inputs", with_positions),
        ):
            yield


def after_each_call(
    owner: object, name: str, notify: Callable[..., None]
) -> contextlib.AbstractContextManager[None]:
    """Until the block ends, give `notify` a method's result and its positional arguments.

    Unlike torch's hooks, this also sees a layer's `forward` when that is called by name.
    """
    method = getattr(owner, name)

    def call(*args: object, **kwargs: object) -> object:
        notify(result := method(*args, **kwargs), *args)
        return result

    return replaced(owner, name, call)


def _forcing(owner: object, name: str, flag: str) -> contextlib.AbstractContextManager[None]:
    function = getattr(owner, name)
    inspect.signature(function).bind_partial(**{flag: True})
    return replaced(owner, name, lambda *args, **kwargs: function(*args, **kwargs | {flag: True}))


def new_requests(step: SchedulerOutput) -> Iterator[tuple[NewRequestData, NDArray[np.int32]]]:
    """Each of a step's new requests, with all its tokens."""
    for request in step.scheduled_new_reqs:
        yield request, np.asarray(request.prompt_token_ids, np.int32)


def set_tokens(request: NewRequestData, ids: NDArray[np.int32]) -> None:
    """The old ones are not written to, since the scheduler may be in this process."""
    request.prompt_token_ids = request.prefill_token_ids = array("i", ids.tobytes())


class PagedKv:
    """Reads a layer's keys and values back from its cache.

    Each attention backend has its own order within a block. This learns it by having the layer
    store numbered values in a spare one.
    """

    def __init__(self, layer: Attention) -> None:
        block = torch.zeros_like(layer.kv_cache[:1])
        self._heads = layer.num_kv_heads, layer.head_size
        self._tokens = block.numel() // (2 * layer.num_kv_heads * layer.head_size)  # in a block
        count = functools.partial(torch.arange, device=block.device)
        numbers = count(block.numel()).view(2, self._tokens, *self._heads)
        found = torch.zeros(block.numel(), dtype=torch.int64, device=block.device)
        for shift in range(0, block.numel().bit_length(), 7):  # bfloat16 holds 7 bits exactly
            keys, values = (numbers >> shift & 127).to(block.dtype)
            layer.impl.do_kv_cache_update(layer, keys, values, block, count(self._tokens))
            found += block.flatten().long() << shift
        found, self._order = found.sort()
        if not torch.equal(found, numbers.flatten()):
            raise ValueError(f"the KV cache of {type(layer.impl).__name__} cannot be read back")

    def read(self, layer: Attention, blocks: torch.Tensor, block_size: int) -> torch.Tensor:
        """`[2, heads, tokens, head size]`: the keys and values in these blocks of the scheduler."""
        parts = block_size // self._tokens  # a backend may split them
        own = (blocks[:, None] * parts + torch.arange(parts, device=blocks.device)).flatten()
        ordered: torch.Tensor = layer.kv_cache[own].flatten(1)[:, self._order]
        return ordered.view(-1, 2, self._tokens, *self._heads).permute(1, 3, 0, 2, 4).flatten(2, 3)
