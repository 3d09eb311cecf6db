"""Gives a model's MLPs the activation that its config names. mlx-lm fixes one for each family."""

from collections.abc import Callable, Iterator

import mlx.core as mx
from mlx import nn
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU
from transformers import PreTrainedConfig

from ..._local.network import plain_attributes
from .classes import extend, is_stock
from .settings import ACTIVATION_KEYS, is_read

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
_FUNCTIONS: dict[str, Callable[[mx.array], mx.array]] = {
    **dict.fromkeys(("gelu", "gelu_python"), nn.gelu),
    **dict.fromkeys(_TANH_GELUS, nn.gelu_approx),
    **dict.fromkeys(("silu", "swish"), nn.silu),
    **{"quick_gelu": nn.gelu_fast_approx, "relu": nn.relu, "relu2": nn.relu2},
}
# An MLP's layers: the one before the activation, any that multiplies its result, and the last.
_LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),  # whose two halves are the first two
    ("up_proj", "down_proj"),
    ("c_fc", "c_proj"),
    ("fc1", "fc2"),
    ("fc_in", "fc_out"),
    ("dense_h_to_4h", "dense_4h_to_h"),
)


class _Mlp(nn.Module):
    activation_name: str
    layer_names: str

    def __call__(self, x: mx.array) -> mx.array:
        first, *others, last = self.layer_names.split()
        inner, factors = self[first](x), [self[name](x) for name in others]
        if first == "gate_up_proj":
            inner, *factors = mx.split(inner, 2, axis=-1)
        inner = _FUNCTIONS[self.activation_name](inner)
        return self[last](inner * factors[0] if factors else inner)


class _ExpertActivation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.activation_name = name

    def __call__(self, x: mx.array, gate: mx.array) -> mx.array:
        return _FUNCTIONS[self.activation_name](gate) * x


def mend_activations(model: nn.Module, config: PreTrainedConfig) -> Iterator[str]:
    """Change the activation of each MLP that has another. Yield what can't be mended."""
    key = next((key for key in ACTIVATION_KEYS if is_read(config, key)), None)
    if key is None:
        return
    name, usual = getattr(config, key), getattr(type(config), key, "")
    is_usual = _FUNCTIONS.get(name, name) == _FUNCTIONS.get(usual, usual)
    modules = [module for module in model.modules() if is_stock(module)]
    known: dict[object, object] = {}
    mended = [_mend(m, name, is_usual, known) for m in modules] if name in _FUNCTIONS else []
    if not is_usual and (False in mended or True not in mended):
        yield f"{key}={name!r}"


def _mend(module: nn.Module, name: str, is_usual: bool, known: dict[object, object]) -> bool | None:
    """Whether the module now has this activation, or None if it has none.

    `known` remembers the activation of each kind of MLP.
    """
    if type(module).__name__ == "Conv1d" or "per_layer_input_gate" in module:
        return False  # the layer around it applies the activation
    if isinstance(module, SwitchGLU):
        if not is_usual and type(module.activation) is SwiGLU:
            module.activation = _ExpertActivation(name)
        return isinstance(module.activation, _ExpertActivation)
    layout = next((names for names in _LAYOUTS if all(each in module for each in names)), None)
    if layout is None:
        return None
    if (kind := (type(module), plain_attributes(module), *module)) not in known:
        known[kind] = _activation_of(module, layout)
    own = known[kind]
    if own is not None and own is not _FUNCTIONS[name]:
        extend(module, _Mlp, activation_name=name, layer_names=" ".join(layout))
    return own is not None


def _activation_of(module: nn.Module, layout: tuple[str, ...]) -> object:
    """Tell an MLP's activation by running it without its layers. None if it does more than that."""
    if any(name not in layout for name, child in module.items() if _has_weights(child)):
        return None
    bare = dict.__new__(type(module))
    vars(bare).update(vars(module))
    dict.update(bare, module | dict.fromkeys(layout, nn.Identity()))
    x = mx.linspace(-4, 4, 16)[None, None]
    factor = x if layout[0].startswith("gate") else 1
    got = bare(mx.concatenate([x, x], -1) if layout[0] == "gate_up_proj" else x)
    functions = dict.fromkeys(_FUNCTIONS.values())
    return next((f for f in functions if mx.allclose(got, f(x) * factor, atol=1e-5)), None)


def _has_weights(child: object) -> bool:
    return not isinstance(child, nn.Module) or bool(child.parameters())
