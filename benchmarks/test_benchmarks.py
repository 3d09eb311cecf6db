"""Tests of the benchmarks themselves."""

import json
import subprocess
import sys
from argparse import Namespace

import pytest

from tests.support import save_tiny_model
from tests.support.pages import ROOT

from .__main__ import COMMANDS, main
from .commands.speed import engine_options


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_imports_and_lists_its_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: python -m benchmarks {command} [-h]" in capsys.readouterr().out


@pytest.mark.slow
def test_the_benchmark_command(tmp_path):
    tiny_model = save_tiny_model(tmp_path / "model")
    arguments = f"--backend hf --workloads smc single cold --repeats 1 --models {tiny_model}"
    command = [sys.executable, "-m", "benchmarks", *arguments.split(), "--out", tmp_path / "run"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    assert table.count("lockstep") == 3
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    # The baseline normalises over this model's padding columns too, which the checker must notice.
    assert [result["max_error"] < 1e-3 for result in results] == [True, False] * 3
    assert max(result["max_error"] for result in results) < 0.05
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_host_command():
    arguments = "host --backend hf --sizes 4 --lengths 120 --repeats 1"
    command = [sys.executable, "-m", "benchmarks", *arguments.split()]
    headings, _, row = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert row.startswith("| 4 | 120 |") and row.count("|") == headings.count("|") == 10


def test_the_benchmarks_engines_fit_on_one_gpu():
    def share(on_gpu=True, **changes):
        args = {"backend": "vllm", "workloads": ["smc"], "without": [], "incumbent": None}
        return engine_options(Namespace(**args | changes), on_gpu).get("gpu_memory_utilization")

    assert share() == pytest.approx(0.3)
    assert share(without=["plain capture"]) == pytest.approx(0.45)
    assert share(workloads=["control"]) == pytest.approx(0.9)
    assert share(on_gpu=False) is None
