"""Loads a transformers model by name, in the right dtype and with all its weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from .._checkpoints.layer_names import is_for_other_media
from .._checkpoints.load_options import dtype_name, nest
from .._checkpoints.precision import use_float32_on_cpu

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def parse_hf_opts(
    hf_opts: Mapping[str, object] | None, common: Mapping[str, Any]
) -> dict[str, Any]:
    """Arguments for `from_pretrained`, which have a `dtype` only if the user named one."""
    opts = {"device_map": "auto"} | dict(hf_opts or {})
    dtypes = {dtype_name(d) for key in ("dtype", "torch_dtype") if (d := opts.pop(key, None))}
    if len(dtypes) > 1:
        raise ValueError("hf_opts has both dtype and torch_dtype, and they differ; give one")
    opts = nest(common, "hf_opts", opts | ({"dtype": dtypes.pop()} if dtypes else {}))
    if opts.get("dtype", "auto") != "auto":
        opts["dtype"] = getattr(torch, str(opts["dtype"]))
    return opts


def load_model(
    name: str, opts: dict[str, object], config: dict[str, Any]
) -> tuple[PreTrainedModel, set[str]]:
    """Load a model. `opts` are for `from_pretrained`, and `config` is the model's as saved.

    Also returns the names of the weights for other media that were missing, and so are random.
    """
    loader = _auto_class(name, config)
    model, absent = _load_whole(loader, name, {"dtype": "auto"} | opts)
    if (
        "dtype" not in opts
        and model.dtype.itemsize < 4
        and not getattr(model, "is_quantized", False)
        and all(parameter.device.type in ("cpu", "meta") for parameter in model.parameters())
        and use_float32_on_cpu(model.num_parameters(), model.dtype)
    ):
        del model  # not cast, since the files may hold more bits than the config's dtype kept
        return _load_whole(loader, name, opts | {"dtype": torch.float32})
    return model, absent


def _auto_class(name: str, config: dict[str, Any]) -> type[PreTrainedModel]:
    """The auto class that loads a model. Most vision-language models have one of their own."""
    from transformers.models.auto import CONFIG_MAPPING, modeling_auto

    family = config.get("model_type")
    if (
        family not in CONFIG_MAPPING
        or family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or "AutoModelForCausalLM" in config.get("auto_map", ())
    ):
        return modeling_auto.AutoModelForCausalLM
    if family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return modeling_auto.AutoModelForImageTextToText
    raise ValueError(
        f"{name!r} is a {family!r} model, which transformers does not load as a causal language "
        "model; if it holds one, load it yourself and pass that part to AsyncTransformer"
    )


def _load_whole(
    loader: type[PreTrainedModel], name: str, opts: Mapping[str, object]
) -> tuple[PreTrainedModel, set[str]]:
    """Load a model, and refuse it if weights are missing. transformers would make those random."""
    from ._traits import keep_attention_whole

    # By default, transformers would fetch kernels from the hub for a GPU, and run them.
    opts = {"use_kernels": opts.get("kernel_config") is not None, **opts}
    model, report = loader.from_pretrained(name, **{**opts, "output_loading_info": True})
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if missing := [key for key in absent if not is_for_other_media(key)]:
        unused = report["unexpected_keys"]
        raise ValueError(
            f"the checkpoint {name!r} does not match {type(model).__name__}: {len(missing)} "
            f"weights, such as {min(missing)!r}, are missing and would be random"
            + (f"; it has unexpected keys instead, such as {min(unused)!r}" if unused else "")
        )
    keep_attention_whole(model)
    return model, absent
