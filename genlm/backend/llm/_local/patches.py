"""Finds the functions that a model's code calls, to tell whether any has been patched."""

import functools
import itertools
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from .bytecode import with_inner

# Functions in these modules are read for the names that they call. Others are taken whole.
_READ = (
    *("transformers.models.", "transformers.activations", "transformers.masking_utils"),
    *("transformers.modeling_layers", "transformers.modeling_rope_utils"),
    *("transformers.pytorch_utils", "transformers.integrations.moe"),
    *("transformers.integrations.sdpa_attention", "torch.nn.modules.", "peft.tuners.lora."),
    *("mlx.nn.", "mlx_lm.models."),
)
# What that code calls when nobody has patched it. `unittest` is here only for its mocks.
_LIBRARIES = {
    *(sys.stdlib_module_names - {"unittest"}),
    *("torch", "transformers", "peft", "accelerate", "numpy", "mlx", "mlx_lm", "nanobind"),
    *("bitsandbytes", "compressed_tensors", "torchao", "huggingface_hub", "packaging"),
    *("kernels", "triton", "einops", "flash_attn", "fla", "mamba_ssm", "causal_conv1d"),
    *("pybind11_builtins", "typing_extensions", "genlm"),
}

Binding = tuple[Mapping[str, Any], str]  # a scope, and a name in it


class Calls:
    """The callables that some code names, directly or through others, as they are bound now.

    Args:
        roots: Functions, and the classes of torch's or MLX's modules.
        choices: The keys that the code looks up in registries, such as `"sdpa"`.

    Attributes:
        fingerprint: A hash that changes when one of the callables is replaced.
        patched: The name of a callable that comes from no known library, if there is one.
        foreign: All such callables.
        bindings: Where the callables were looked up, each place once.
    """

    def __init__(self, roots: Iterable[object], choices: Collection[str] = ()) -> None:
        self.patched: str | None = None
        self.foreign: list[object] = []
        self.bindings: dict[tuple[int, str], Binding] = {}
        self._choices = choices
        self._seen: dict[tuple[int, type | None], object] = {}
        self._found: list[object] = []
        for root in roots:
            if isinstance(root, type):
                for kind, name in itertools.product(root.__mro__[:-1], ("__call__", "forward")):
                    self.bindings[id(kind), name] = vars(kind), name
                self._visit(root.__call__, None)  # torch's is one for all classes
                self._visit(getattr(root, "forward", root.__call__), root)
            else:
                self._visit(root, None)
        self.fingerprint = hash(tuple(self._found))

    def _visit(self, value: object, owner: type | None) -> None:
        """`owner` is the class of `self`, if the value is a method."""
        if (id(value), owner) not in self._seen:
            self._seen[id(value), owner] = value  # kept, so that its id is not used again
            for each, its_owner in self._callees(value, owner):
                if callable(each) or isinstance(each, property | classmethod):
                    self._visit(each, its_owner)

    def _callees(self, value: Any, owner: type | None) -> Iterator[tuple[object, type | None]]:
        """Record one callable, and yield what it may call."""
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            yield value.__func__, owner
        elif isinstance(value, property):
            yield value.fget, owner
        elif isinstance(value, functools.partial):
            given = [*value.args, *value.keywords.values()]
            self._found += (each for each in given if isinstance(each, int | float | str))
            yield from ((each, owner) for each in (value.func, *given))
        elif isinstance(value, type | types.BuiltinFunctionType):
            self._found.append(value)
        elif hasattr(value, "__globals__"):  # a function, which MLX may have compiled
            module = value.__globals__.get("__name__", "")
            code, is_read = value.__code__, module.startswith(_READ)
            if is_read and code.co_filename.startswith("<"):  # edited, and run again by `exec`
                module = code.co_filename
            self._record(value, code, module, code.co_qualname)
            yield from ((each, owner) for each in _enclosed(value))
            if is_read:
                yield from self._named_by(value, owner)
        else:
            kind = type(value)
            self._record(value, kind, kind.__module__, kind.__name__)
            yield getattr(value, "__wrapped__", None), owner
            yield kind.__call__, kind

    def _record(self, value: object, identity: object, module: str, name: str) -> None:
        self._found.append(identity)
        if not is_library(module):
            self.foreign.append(value)
            self.patched = self.patched or f"{module}.{name}"

    def _named_by(
        self, function: types.FunctionType, owner: type | None
    ) -> Iterator[tuple[object, type | None]]:
        """Yield everything that a name in a function's code may refer to.

        That is a method of `owner` or of a tensor, a global, or an attribute of a module that the
        function uses.
        """
        names = [name for code in with_inner(function.__code__) for name in code.co_names]
        for kind in owner.__mro__ if owner else ():
            yield from ((value, owner) for value in self._look_up(kind, vars(kind), names))
        # A patch to a tensor's method adds it to this class, which has inherited it.
        for name in vars(torch._C.TensorBase).keys() & names:
            self.bindings[id(torch.Tensor), name] = vars(torch.Tensor), name
        scopes: list[Any] = [function.__globals__, torch.Tensor]
        for scope in scopes:
            for value in self._look_up(scope, scope if type(scope) is dict else vars(scope), names):
                if isinstance(value, types.ModuleType):
                    if not any(vars(value) is each for each in scopes):
                        scopes.append(vars(value))
                elif isinstance(value, Mapping):
                    yield from ((each, None) for each in self._look_up(value, value, self._choices))
                else:
                    yield value, None

    def _look_up(
        self, holder: object, scope: Mapping[str, Any], names: Iterable[str]
    ) -> list[object]:
        found = {name: value for name in names if (value := scope.get(name)) is not None}
        for name, value in found.items():
            if callable(value):
                self.bindings[id(holder), name] = scope, name
        return list(found.values())


def is_library(module: str) -> bool:
    """Whether the Python module of this name belongs to a library that models call."""
    return module.partition(".")[0] in _LIBRARIES


def own_callables(module: object) -> list[object]:
    """The functions that are set on one torch or MLX module, and not on its class."""
    return [value for value in vars(module).values() if callable(value)]


def _enclosed(function: types.FunctionType) -> Iterator[object]:
    """Yield the values in a function's closure, such as the function that a decorator wraps."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that has no value yet
            continue
