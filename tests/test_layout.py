"""Tests share code through `tests/support` alone."""

import ast
import importlib.util

from .support.pages import ROOT


def imports_of(file):
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_tests_import_neither_each_other_nor_conftest_nor_the_benchmarks():
    forbidden = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in (ROOT / "tests").rglob("*.py")
        for name in imports_of(file)
        if name.split(".")[0] in ("tests", "benchmarks")
        and name.split(".")[:2] != ["tests", "support"]
    ]
    assert not forbidden
