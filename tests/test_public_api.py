"""Pins the public names and signatures, so that none changes or becomes public by accident.

After changing the API, rewrite `public_api.txt` with `python -m tests.test_public_api`.
"""

import importlib
import inspect
from pathlib import Path

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "",
    ".control",
    ".harness",
    ".llm",
    ".llm.hf",
    ".llm.llama_cpp",
    ".llm.mlx",
    ".llm.vllm",
    ".tokenization",
    ".trie",
    ".words",
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"{bare}{' async' if inspect.iscoroutinefunction(function) else ''}"


def members(cls):
    yield f"{cls.__name__} < {', '.join(base.__name__ for base in cls.__bases__)}"
    for name in sorted({*vars(cls), *vars(cls).get("__annotations__", ())}):
        member = getattr(cls, name, None)
        if name.startswith("_") and name not in ("__init__", "__new__"):
            continue
        is_function = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{cls.__name__}.{name}{signature(member) if is_function else ''}"


def describe():
    lines, seen = [], set()
    for module in (importlib.import_module(f"genlm.backend{name}") for name in MODULES):
        lines.append(f"{module.__name__}: {' '.join(sorted(module.__all__))}")
        for name in sorted(set(module.__all__) - seen):
            seen.add(name)
            value = getattr(module, name)
            lines += members(value) if inspect.isclass(value) else [name + signature(value)]
    return lines


def test_the_public_api_is_as_pinned():
    assert describe() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n")
