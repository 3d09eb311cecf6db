"""Checks the public names and signatures against those of each release.

`releases/` has each release's list, and those files are never edited. `public_api.txt` is today's
list, so that nothing becomes public by accident. After adding to the API, rewrite it with
`python -m tests.test_public_api`. At a release, copy it to `releases/`.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("public_api.txt")
RELEASES = Path(__file__).with_name("releases")
MODULES = [
    "",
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


def parameters(text):
    """The positional and keyword-only `(name, default)` pairs, and the stars, of a signature."""
    args = ast.parse(f"def f{text.removesuffix(' async')}: pass").body[0].args
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults + args.kw_defaults
    pairs = [
        (each.arg, default and ast.unparse(default))
        for each, default in zip(args.args + args.kwonlyargs, defaults, strict=True)
    ]
    positional = [pair for pair in pairs[: len(args.args)] if pair[0] not in ("cls", "_cls")]
    stars = {star for star in ("vararg", "kwarg") if getattr(args, star)}
    return positional, pairs[len(args.args) :], stars


def takes_every_call(new, old):
    """Whether each call that fitted the old signature means the same under the new one."""
    (positional, keywords, stars), (old_positional, old_keywords, old_stars) = map(
        parameters, (new, old)
    )
    others = {*positional[len(old_positional) :], *keywords}
    return (
        new.endswith("async") == old.endswith("async")
        and positional[: len(old_positional)] == old_positional
        and others >= set(old_keywords)
        and all(default is not None for _, default in others - set(old_keywords))
        and stars >= old_stars
    )


def still_holds(line, module):
    """Whether a line of a release's list, about a name in `module`, is true today."""
    name, member, rest = re.fullmatch(r"(\w+)(?:\.(\w+))?(.*)", line).groups()
    value = getattr(module, name)
    if rest.startswith(" < "):
        bases = {base for base in rest[3:].split(", ") if not base.startswith("_")}
        return bases <= {base.__name__ for base in value.__mro__}
    if not rest:
        return hasattr(value, member) or member in inspect.get_annotations(value)
    return takes_every_call(signature(getattr(value, member) if member else value), rest)


@pytest.mark.parametrize("release", ["870dc63", "100f7f5"])
def test_programs_written_against_a_release_still_fit(release):
    for line in (RELEASES / f"{release}.txt").read_text().splitlines():
        if line.startswith("genlm."):
            name, _, names = line.partition(": ")
            module = importlib.import_module(name)
            assert set(names.split()) <= set(module.__all__)
        else:
            assert still_holds(line, module), line


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(a, b=1, d=3, *, c=2, e=4, **options)", True),
        ("(a, b=1, c=2, **options)", True),
        ("(a, b=1, *, c=2, **options) async", False),
        ("(a, b=2, *, c=2, **options)", False),
        ("(a, d=3, b=1, *, c=2, **options)", False),
        ("(a, *, b=1, c=2, **options)", False),
        ("(a, b=1, *, c=2, d, **options)", False),
        ("(a, b=1, **options)", False),
        ("(a, b=1, *, c=2)", False),
    ],
)
def test_which_changes_to_a_signature_break_programs(new, fits):
    assert takes_every_call(new, "(a, b=1, *, c=2, **options)") == fits


def test_the_public_api_is_as_pinned():
    assert describe() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n")
