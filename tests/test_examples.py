"""Runs the examples and the code in the docs as a user would."""

import json
import re
import subprocess
import sys

import pytest

from .support.pages import ROOT, blocks


def python(*args):
    return subprocess.check_output([sys.executable, *args], cwd=ROOT, text=True)


def test_next_tokens():
    printed = python("examples/next_tokens.py")
    assert "on the vllm backend" in printed
    assert re.search(r"One, two, three,\n +\d+\.\d%  ' four'", printed)


def test_constrained_smc():
    lines = python("examples/constrained_smc.py").splitlines()
    assert len(lines) == 3
    assert all(re.fullmatch(r"[01]\.\d\d [^eE]{14,}", line) for line in lines)


def test_with_genlm_control():
    assert re.fullmatch(r"([01]\.\d\d ' \d{4}\.'\n)+", python("examples/with_genlm_control.py"))


def test_multiple_choice():
    assert python("examples/multiple_choice.py").splitlines()[0].endswith("honey.")


def test_json_smc():
    answer = json.loads(python("examples/json_smc.py"))
    assert {key: type(value) for key, value in answer.items()} == {"city": str, "is_capital": bool}


def test_power_sampling():
    assert re.fullmatch(
        r"The best way to learn a language is .{5,}\n",
        python("examples/power_sampling.py"),
        re.DOTALL,
    )


def test_surprisal():
    coloured, remark = python("examples/surprisal.py").splitlines()
    assert (
        re.sub(r"\033\[[\d;]+m", "", coloured)
        == "She stirred her coffee with a small silver giraffe."
    )
    assert len(set(re.findall(r"\033\[[\d;]+m", coloured))) > 5
    assert re.fullmatch(r"' (gir|stirred).*' has rank \d{2,}; the model expected '.+'", remark)


@pytest.mark.parametrize("page", ["README.md", "docs/samplers.md", "docs/research.md"])
def test_a_pages_code_prints_what_the_page_shows(page):
    assert python("-c", "".join(blocks(page, "python"))) == "".join(blocks(page, "text")) != ""
