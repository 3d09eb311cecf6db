"""For the workers: hooks around the first load of a model, and mends to its layers on a CPU."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    DefaultModelLoader,
    RunaiModelStreamerLoader,
)

from .._replacing import replaced

_Pair = tuple[torch.Tensor, torch.Tensor]
_Load = Callable[[], Set[str] | None]
_NO_KERNEL = re.compile(r"No .* MoE backend supports|Failed to find a kernel")


@contextlib.contextmanager
def hooked_loader(
    config: LoadConfig,
    load_and_check: Callable[[_Load, nn.Module, PreTrainedConfig], None],
    around_reading: Callable[[nn.Module], contextlib.AbstractContextManager[None]],
    on_repacked: Callable[[], None],
) -> Iterator[None]:
    """Register a subclass of the loader that vLLM would use, until the block ends.

    Args:
        config: Says which loader that is.
        load_and_check: Gets a function that reads the weights and returns their names, the model
            and its text config. It is skipped by loaders that don't read a plain checkpoint, and
            with `enable_weights_track=False`.
        around_reading: Gets the model. At its end, the weights are as the checkpoint has them.
        on_repacked: Is called once vLLM has also rearranged them for its kernels.
    """

    def hooks(stock: type[BaseModelLoader]) -> dict[str, Callable[..., object]]:
        read, read_and_repack = stock.load_weights, stock.load_model

        def load_weights(loader: object, model: nn.Module, model_config: ModelConfig) -> None:
            load = functools.partial(read, loader, model, model_config)
            is_plain = isinstance(loader, DefaultModelLoader | RunaiModelStreamerLoader)
            with around_reading(model):
                if is_plain and getattr(loader, "enable_weights_track", None) is not False:
                    load_and_check(
                        lambda: _names_loaded(load, model), model, model_config.hf_text_config
                    )
                else:
                    load()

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
                stack.enter_context(replaced(DefaultModelLoader, name, hook))
        yield


def _names_loaded(load: Callable[[], None], model: Any) -> Set[str] | None:
    """Call `load`, and return what the model's `load_weights` tells it."""
    load_weights, reports = model.load_weights, []

    def load_and_note(*args: object, **kwargs: object) -> Iterable[str] | None:
        reports.append(names := load_weights(*args, **kwargs))
        return names

    with replaced(model, "load_weights", load_and_note):
        load()
    return None if not reports or None in reports else set().union(*reports)


@contextlib.contextmanager
def explaining_missing_kernels() -> Iterator[None]:
    """Add a remedy to vLLM's error for a model that none of its kernels can run on this CPU."""
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        if not _NO_KERNEL.match(str(error)):
            raise
        raise ValueError(
            "vLLM has no kernel for this model's weights on this CPU. Try backend='hf', or use a "
            f"checkpoint that is not quantised ({error})"
        ) from error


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
