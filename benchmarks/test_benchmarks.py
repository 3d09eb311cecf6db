"""Tests of the benchmarks themselves."""

import json
import subprocess
import sys
from argparse import Namespace

import pytest

from genlm.backend import decode_vocab
from tests.support import Oracle, load_plain, make_tokenizer, save_tiny_model
from tests.support.grammars import END, spellings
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


@pytest.mark.filterwarnings("ignore:Common vocabulary")
def test_the_commands_that_compare_samplers(tmp_path, capsys):
    tiny_model = save_tiny_model(tmp_path / "model")
    texts = ["he is", "to run", "lad"]  # with fewer letters, AWRS fails an assertion of its own
    common = "--backend", "hf", "--particles", "2"
    main(
        [
            "smc-control",
            *common,
            "--models",
            tiny_model,
            "--pattern",
            "|".join(texts),
            "--repeats",
            "1",
        ]
    )
    assert capsys.readouterr().out.splitlines()[2].count("(") == 4

    options = "--model", tiny_model, "--seconds", "0", "--out", str(tmp_path / "run")
    main(["smc-error", *common, *options, "--prompt", "so", "--texts", *texts])
    results = json.loads((tmp_path / "run.json").read_text())
    assert len(results["points"]) == 5
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    tokenizer, oracle = make_tokenizer(), Oracle(load_plain(tiny_model))
    prompt, vocab = tokenizer.encode("so"), decode_vocab(tokenizer)[0]
    masses = [
        sum(
            oracle.score(prompt, [*ids, END]).sum().exp().item()
            for ids in spellings(text.encode(), vocab)
        )
        for text in texts
    ]
    expected = [mass / sum(masses) for mass in masses]
    assert list(results["exact"].values()) == pytest.approx(
        expected, abs=1e-5 + results["exact_within"]
    )


def test_the_benchmarks_engines_fit_on_one_gpu():
    def share(on_gpu=True, **changes):
        args = {"backend": "vllm", "workloads": ["smc"], "without": [], "incumbent": None}
        return engine_options(Namespace(**args | changes), on_gpu).get("gpu_memory_utilization")

    assert share() == pytest.approx(0.3)
    assert share(without=["plain capture"]) == pytest.approx(0.45)
    assert share(workloads=["control"]) == pytest.approx(0.9)
    assert share(on_gpu=False) is None
