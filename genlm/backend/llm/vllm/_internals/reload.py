"""For the workers: vLLM's layer-by-layer reload of weights, and what it derives from them."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import layerwise, meta

from .._replacing import replaced
from .common import on_cpu

if TYPE_CHECKING:
    from vllm.model_executor.model_loader.reload.types import LayerReloadingInfo
    from vllm.v1.worker.gpu_worker import Worker

is_attention: Callable[[nn.Module], bool] = is_deferred_attention_layer
Wrapper = Callable[[Callable[[], None], nn.Module], None]  # gets vLLM's own step, and its module


class ReloadHooks(NamedTuple):
    # Whether vLLM is to rebuild a layer. The others are written in place.
    is_rebuilt: Callable[[nn.Module], bool]
    # Gets a rebuilt layer once it has new memory, its old tensors, the names of those that it
    # is given values for, and whether those fill it.
    on_allocated: Callable[[nn.Module, dict[str, torch.Tensor], set[str], bool], None]
    around_processing: Wrapper  # of a rebuilt layer, once it has its values


def why_not_reloadable(model: nn.Module) -> str | None:
    if hasattr(model, "_ckpt_param_names"):
        return "vLLM's direct reload takes only whole checkpoints; set VLLM_RELOAD_MODE=layerwise"
    runs_hooks = hasattr(layerwise, "finalize_model_weights")  # from 0.35
    if hasattr(model, "process_weights_after_loading") and not runs_hooks:
        return "this vLLM does not redo all that it derives from them; load the model again"
    return None


def has_tied_head(model: nn.Module) -> bool:
    names = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    heads = [layer for layer in model.modules() if isinstance(layer, ParallelLMHead)]
    return any(names.count(id(head.weight)) > 1 for head in heads)


class Reload:
    """One run of a worker's own `reload_weights`, with hooks around its steps."""

    def __init__(self, worker: Worker, hooks: ReloadHooks) -> None:
        self._worker, self._hooks = worker, hooks
        self._patches = contextlib.ExitStack()
        self._copied: dict[nn.Module, dict[str, torch.Tensor]] = defaultdict(dict)
        self._names: Iterable[str] | None = None

    def run(self, tensors: Mapping[str, torch.Tensor]) -> Iterable[str] | None:
        """Load the tensors. Returns the names of the parameters that the model says it loaded."""
        worker = self._worker
        with self._patches:
            self._wrap(layerwise, "restore_layer_on_meta", self._if_rebuilt)
            self._wrap(layerwise, "initialize_online_processing", self._if_rebuilt)
            self._wrap(layerwise, "materialize_layer", self._allocate)
            self._wrap(worker.get_model(), "load_weights", self._load)
            if hasattr(worker, "set_kv_cache_reclaimable"):  # 0.35 may borrow the KV's memory
                worker.set_kv_cache_reclaimable(True)
                self._patches.callback(worker.set_kv_cache_reclaimable, False)
            worker.reload_weights(weights_iterator=iter(tensors.items()))
        return self._names

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Until the run ends, a call of `owner.name` goes to `wrapper(original, ...)`."""
        wrapped = functools.partial(wrapper, getattr(owner, name))
        self._patches.enter_context(replaced(owner, name, wrapped))

    def _if_rebuilt(self, step: Callable[..., None], layer: nn.Module, *args: object) -> None:
        if self._hooks.is_rebuilt(layer):
            step(layer, *args)

    def _load(self, load_weights: Callable[..., Iterable[str] | None], weights: object) -> object:
        # Until it has its values, a rebuilt layer is on the meta device, where a copy does
        # nothing. gpt-oss copies its experts by itself, so put those copies off.
        for layer in filter(is_experts, self._worker.get_model().modules()):
            for name, parameter in layer.named_parameters(recurse=False):
                if parameter.is_meta:
                    self._wrap(parameter, "copy_", functools.partial(self._put_off, layer, name))
        self._names = load_weights(weights)
        return self._names

    def _put_off(self, layer: nn.Module, name: str, _: object, value: torch.Tensor) -> None:
        self._copied[layer][name] = value
        info = layerwise.get_layerwise_info(layer)
        info.load_numel = max(info.load_numel, 1)  # so that vLLM rebuilds it at the end

    def _allocate(
        self, materialize: Callable[..., None], layer: Any, info: LayerReloadingInfo
    ) -> None:
        materialize(layer, info)
        for parameter in layer.parameters(recurse=False):
            vars(parameter).pop("copy_", None)
        parameters, buffers = info.kernel_tensors
        copied = self._copied.pop(layer, {})
        given = {*copied, *(name for name, _ in info.loaded_weights)}
        is_whole = info.load_numel >= info.load_numel_total
        self._hooks.on_allocated(layer, parameters | buffers, given, is_whole)
        for name, value in copied.items():
            getattr(layer, name).copy_(value)
        method = layer.quant_method  # which layers may share
        process = functools.partial(type(method).process_weights_after_loading, method, layer)
        self._wrap(
            method,
            "process_weights_after_loading",
            lambda *_: self._hooks.around_processing(process, layer),
        )


def find_parameters(
    model: nn.Module, names: Iterable[str] | None
) -> dict[str, tuple[nn.Module, str]]:
    """The layer and attribute of each parameter that `load_weights` has named, or else of all."""
    places = {
        f"{prefix}.{attribute}".replace(".base_layer.", "."): (layer, attribute)
        for prefix, layer in model.named_modules(remove_duplicate=False)
        for attribute, _ in layer.named_parameters(recurse=False)
    }
    plain = places if names is None else (name.replace(".base_layer.", ".") for name in names)
    return {name: places[name] for name in plain if name in places}


def stays_in_place(attribute: str) -> bool:
    """Whether even a rebuilt layer keeps this tensor, as it does a bias."""
    return attribute in meta.SKIP_TENSORS


def is_processed(layer: nn.Module) -> bool:
    """Whether vLLM gets a chance to repack the layer after loading it."""
    return getattr(layer, "quant_method", None) is not None and not is_attention(layer)


def is_experts(layer: nn.Module) -> bool:
    return hasattr(layer, "w2_weight") and is_processed(layer) and "w2_weight" in layer._parameters


def has_packed_copy(layer: nn.Module) -> bool:
    """Whether a CPU kernel multiplies by a copy of the layer's weight."""
    return vars(layer).get("cpu_linear") is not None


def is_only_packed(name: str, tensor: torch.Tensor) -> bool:
    """Whether a CPU kernel holds this tensor's values, and the layer just an empty stand-in."""
    return name == "weight" and not tensor.numel()


def layer_name(layer: nn.Module) -> str:
    return getattr(layer, "prefix", type(layer).__name__)


def derived_tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    """What a layer holds beside its parameters, such as a router's split weight on ROCm."""
    held = vars(layer) | layer._buffers if is_processed(layer) else {}
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}


def repack(layer: Any) -> None:
    """Derive a layer's copies anew. Tensors keep their memory, which captured graphs read."""
    before = derived_tensors(layer)
    layer.quant_method.process_weights_after_loading(layer)
    for name, old in before.items():
        if (new := getattr(layer, name)) is not old:
            setattr(layer, name, old.copy_(new))


def refresh_fused_gates(model: nn.Module) -> None:
    """Join each router's weight to its shared expert's gate again. vLLM 0.32 does so only once."""
    for layer in model.modules():
        if (joined := vars(layer).get("_combined_gate_weight")) is not None:
            runner: Any = layer
            with torch.inference_mode():  # in which it was made
                joined.copy_(torch.cat([runner.gate.weight, runner.shared_expert_gate.weight]))


def multiply(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """A linear layer's product on this rank, with no bias."""
    product: torch.Tensor = layer.quant_method.apply(layer, inputs, None)
    return product


def unpacked(layer: nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """One of a layer's tensors as it was loaded. Some CPUs repack a convolution's weight."""
    return getattr(layer, "_cpu_unpacked_conv_weight", tensor) if name == "weight" else tensor


@contextlib.contextmanager
def repacking_experts(layer: Any) -> Iterator[None]:
    """Hide a layer's expert kernel. On a CPU, vLLM repacks only experts that have none."""
    if not (is_experts(layer) and on_cpu()):
        yield
        return
    method = layer.quant_method
    kept = method.moe_kernel, method.moe_quant_config  # these refer to the layer's lasting tensors
    method.moe_kernel = None
    try:
        yield
    finally:
        method.moe_kernel, method.moe_quant_config = kept
