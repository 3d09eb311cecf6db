"""Mends a whole model, by its saved config or else by the part of that which mlx-lm has kept."""

import dataclasses
from collections.abc import Iterator

from mlx import nn
from mlx_lm.models.rope_utils import SuScaledRoPE

from ..._checkpoints import positions
from ..._local.network import UnsupportedModelError
from .._config import Config
from .activations import mend_activations
from .arithmetic import mend_constants, mend_formulas
from .rope import mend_ropes
from .settings import dropped_settings, transformers_config
from .windows import ALL_WINDOWED, has_windows, mend_windows


def mend(model: nn.Module, saved: Config | None, *, keep_edits: bool) -> None:
    """Change a model in place, so that it follows the settings that mlx-lm ignores. Done only once.

    Args:
        model: Any MLX model. One of the user's own design is left as it is.
        saved: Its whole config, if that is known.
        keep_edits: Whether the user may have changed the model since mlx-lm built it.

    Raises:
        UnsupportedModelError: If a setting can't be followed.
    """
    if vars(model).get("is_mended") or not dataclasses.is_dataclass(getattr(model, "args", None)):
        return
    if not any(kind.__module__.startswith("mlx_lm.") for kind in type(model).__mro__):
        return
    mend_formulas(model)
    if saved is None:
        ignored = list(_mend_by_arguments(model))
        remedy = "load it with AsyncMlxLM.from_name, which knows its config, or use backend='hf'"
    else:
        ignored = list(_mend_by_config(model, saved, keep_edits))
        remedy = "use backend='hf'"
    if ignored:
        raise UnsupportedModelError(
            f"mlx-lm ignores {', and '.join(ignored)}, so this {model.args.model_type!r} model's "
            f"rows would be wrong; {remedy}"
        )
    model.is_mended = True


def _mend_by_config(model: nn.Module, saved: Config, keep_edits: bool) -> Iterator[str]:
    if (config := transformers_config(saved)) is None:
        yield from _check_unknown_family(model, saved)
        return
    yield from mend_ropes(model, config, keep_edits)
    yield from mend_windows(model, config)
    yield from mend_activations(model, config)
    yield from dropped_settings(config, {*_arguments(model), *mend_constants(model, config)})
    if config.model_type == "gpt_bigcode" and not config.multi_query:
        yield "the order of attention's weights under multi_query=False"
    if config.model_type == "minicpm3" and "lm_head" not in model and config.logits_scaling != 1:
        yield "dim_model_base when the head is tied"


def _mend_by_arguments(model: nn.Module) -> Iterator[str]:
    """A setting that mlx-lm has not kept is not guessed, except Gemma 2's window of 4,096."""
    settings = {key: value for key, value in _arguments(model).items() if value is not None}
    family = settings.get("model_type")
    if family == "glm" and "partial_rotary_factor" not in settings:
        yield "its partial_rotary_factor"
    if family in ALL_WINDOWED:
        settings = {"sliding_window": None} | settings | {"layer_types": None}
    if (config := transformers_config(settings | {"pad_token_id": None})) is None:
        yield from _check_unknown_family(model, settings)
        return
    is_alike = "rope_type" in (getattr(config, "rope_parameters", None) or {})  # in all layers
    if positions.scalings(settings) and is_alike:
        yield from mend_ropes(model, config, keep_edits=True)
    if family in (*ALL_WINDOWED, "gemma2") and not has_windows(model):
        yield from mend_windows(model, config)


def _check_unknown_family(model: nn.Module, settings: Config) -> Iterator[str]:
    """Look for the scalings that mlx-lm is known to drop, where transformers can't be asked."""
    settings = settings.get("text_config") or settings
    rotary = [module for module in model.modules() if "rope" in type(module).__name__.lower()]
    is_plain = rotary and all(type(each) is nn.RoPE and each.scale == 1 for each in rotary)
    for rope in positions.rope_settings(settings):
        kind = positions.rope_type(rope)
        if is_plain and kind not in ("default", "mrope", "dynamic") and rope.get("factor") != 1:
            yield f"its {kind!r} RoPE scaling"
        elif kind == "yarn" and (rope.get("attention_factor") or rope.get("truncate") is False):
            yield "YaRN's attention_factor and truncate"
        elif rope.get("short_factor") != rope.get("long_factor") and any(
            isinstance(each, SuScaledRoPE) for each in rotary
        ):
            yield "LongRoPE's short_factor"


def _arguments(model: nn.Module) -> Config:
    """What mlx-lm has kept of the config of a model's text."""
    return dict(vars(getattr(getattr(model, "language_model", model), "args", model.args)))
