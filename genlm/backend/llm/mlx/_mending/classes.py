"""Changes what single modules of an MLX model do."""

from mlx import nn

_OWN_PACKAGE = __name__.rpartition("._mending")[0]
_MIXED: dict[tuple[type, type], type] = {}  # one class for each, so that copies have one structure


def extend(module: nn.Module, mixin: type[nn.Module], **attributes: object) -> None:
    """Put a mixin's methods before those of the module's class. Copies of the module have them too.

    Start the name of an array with `_`, or MLX takes it for a weight.
    """
    if not isinstance(module, mixin):
        if (bases := (mixin, type(module))) not in _MIXED:
            _MIXED[bases] = type(type(module).__name__, bases, {})
        module.__class__ = _MIXED[bases]
    for name, value in attributes.items():
        setattr(module, name, value)


def classes_of(module: nn.Module) -> list[type]:
    """The classes whose code a call of the module may run."""
    return [kind for kind in type(module).__mro__ if nn.Module in kind.__mro__[1:]]


def is_library_class(kind: type) -> bool:
    """Whether a class is MLX's, mlx-lm's or this backend's, and so not a user's."""
    return kind.__module__.startswith(("mlx.", "mlx_lm.", f"{_OWN_PACKAGE}."))


def is_stock(module: nn.Module) -> bool:
    return all(map(is_library_class, classes_of(module)))
