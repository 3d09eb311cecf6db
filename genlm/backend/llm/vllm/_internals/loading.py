"""For the workers: hooks around the first load of a model, and mends to its layers on a CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedConfig
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader

_Pair = tuple[torch.Tensor, torch.Tensor]


@contextlib.contextmanager
def hooked_loader(
    config: LoadConfig,
    load_and_check: Callable[[Callable[[], None], nn.Module, PreTrainedConfig], None],
    on_read: Callable[[nn.Module], None],
    on_repacked: Callable[[], None],
) -> Iterator[None]:
    """Register a subclass of the loader that vLLM would use, until the block ends.

    Args:
        config: Says which loader that is.
        load_and_check: Gets a function that reads the weights, the model and its text config. It is
            skipped where vLLM's own check is: by other loaders, and `enable_weights_track=False`.
        on_read: Gets the model while its weights are as the checkpoint has them.
        on_repacked: Is called once vLLM has also rearranged them for its kernels.
    """

    def hooks(stock: type[BaseModelLoader]) -> dict[str, Callable[..., object]]:
        read, read_and_repack = stock.load_weights, stock.load_model

        def load_weights(loader: object, model: nn.Module, model_config: ModelConfig) -> None:
            load = functools.partial(read, loader, model, model_config)
            is_default = isinstance(loader, DefaultModelLoader)
            if is_default and getattr(loader, "enable_weights_track", None) is not False:
                load_and_check(load, model, model_config.hf_text_config)
            else:
                load()
            on_read(model)

        def load_model(loader: object, *args: object, **kwargs: object) -> object:
            model = read_and_repack(loader, *args, **kwargs)
            on_repacked()
            return model

        return {"load_weights": load_weights, "load_model": load_model}

    stock = model_loader._LOAD_FORMAT_TO_MODEL_LOADER.get(config.load_format)
    with contextlib.ExitStack() as stack:
        if stock is not None:
            register = model_loader.register_model_loader(config.load_format)
            register(type(stock.__name__, (stock,), hooks(stock)))
            stack.callback(register, stock)
        if stock is None or not issubclass(stock, DefaultModelLoader):
            # Such a loader may fall back on the default one, which it builds without the registry.
            for name, hook in hooks(DefaultModelLoader).items():
                stack.enter_context(patch.object(DefaultModelLoader, name, hook))
        yield


def unquantised_parts(layer: nn.Module) -> list[int] | None:
    """The rows of each fused part of a plain linear or embedding layer; `None` for any other."""
    method = type(getattr(layer, "quant_method", None)).__name__
    if method not in ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"):
        return None
    return list(getattr(layer, "output_partition_sizes", ()))


def flatten_rotary_inputs(model: nn.Module) -> None:
    """Give the CPU's rotary kernel [tokens, heads * size] inputs.

    It rotates [tokens, heads, size] ones, as LFM2 passes them, by the wrong positions.
    `CustomOp.register_oot` goes by exact class name, and so would miss subclasses such as YaRN's.
    """

    def flattened(
        rotate: Callable[..., _Pair],
        positions: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor | None = None,
        **options: object,
    ) -> _Pair:
        if query.ndim != 3 or key is None or positions.ndim != 1:
            return rotate(positions, query, key, **options)
        rotated = rotate(positions, query.flatten(1), key.flatten(1), **options)
        return rotated[0].view_as(query), rotated[1].view_as(key)

    for attributes in map(vars, model.modules()):
        rotate = attributes.get("_forward_method")
        if rotate and getattr(rotate, "__qualname__", None) == "RotaryEmbedding.forward_cpu":
            attributes["_forward_method"] = functools.partial(flattened, rotate)
