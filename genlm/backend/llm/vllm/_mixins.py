"""Names for a mixin of ours on top of whichever class vLLM or the user chose.

vLLM takes its worker and scheduler by dotted name and imports them in other processes. The base is
spelled into the name, and the mixin's module builds the class in its `__getattr__`.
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
