"""Writes new weights into an mlx-lm model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from .._front.weights import Weights, check_weight


def prepare_update(model: Any, source: Path | Weights) -> Callable[[], None]:
    """Check the weights, and return the function that writes them."""
    own = dict(tree_flatten(model.parameters()))
    if any(name.endswith(".scales") for name in own):
        raise ValueError("a quantised model's weights can't be updated; load it again")
    if isinstance(source, Path):
        files: list[Any] = [mx.load(str(file)) for file in source.glob("model*.safetensors")]
        given = {name: array for arrays in files for name, array in arrays.items()}
    else:
        given = {name: mx.array(tensor.float().cpu().numpy()) for name, tensor in source.items()}
    # This gives them mlx-lm's names and layouts, and drops a tied head.
    weights = model.sanitize(dict(given)) if hasattr(model, "sanitize") else given
    for name, array in weights.items():
        check_weight(name, array, own[name].shape if name in own else None)
    if isinstance(source, Path) and (missing := own.keys() - weights.keys()):
        raise ValueError(f"in the checkpoint {str(source)!r}, {min(missing)!r} is missing")
    head = given.get("lm_head.weight")
    if head is not None and not any(name.endswith("lm_head.weight") for name in own):
        same_shape = (array for array in weights.values() if array.shape == head.shape)
        if not any(mx.array_equal(array, head) for array in same_shape):
            raise ValueError(
                "the model ties 'lm_head.weight' to its embedding; give that the value"
            )
    pairs = [(name, array.astype(own[name].dtype)) for name, array in weights.items()]
    mx.eval([array for _, array in pairs])
    return lambda: model.load_weights(pairs, strict=False)
