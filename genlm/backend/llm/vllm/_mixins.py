"""Builds our worker and scheduler classes on top of whichever ones vLLM or the user chose.

vLLM takes these classes by dotted name, and imports them in other processes. So the base class is
encoded in the name, and the mixin's module builds the class in its `__getattr__`.
"""

import functools
import importlib

PACKAGE = __package__


def mixed_name(module: str, base: str) -> str:
    return f"{PACKAGE}.{module}.{base.replace('.', '/')}"


@functools.cache
def mix(mixin: type, name: str) -> type:
    module, _, base = name.replace("/", ".").rpartition(".")
    if not module:
        raise AttributeError(name)
    stock_class = getattr(importlib.import_module(module), base)
    return type(base, (mixin, stock_class), {"stock_class": stock_class})
