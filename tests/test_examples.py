"""The examples. To save time, only the first gets a new process."""

import ast
import json
import re
import runpy
import subprocess
import sys

import pytest

from genlm.backend.llm import AsyncLM

from .support import TOLERANCE, load_plain, with_lora
from .support.backends import with_weights
from .support.pages import ROOT


@pytest.fixture
def run(capsys, monkeypatch):
    """`run(script)` runs a file as `python` would, and returns what it printed."""

    def run_script(script, *arguments):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        for value in runpy.run_path(str(script), run_name="__main__").values():
            if isinstance(value, AsyncLM):
                value.cleanup()
        return capsys.readouterr().out

    return run_script


@pytest.mark.slow
def test_next_tokens():
    """What `make example` runs."""
    printed = subprocess.check_output(
        [sys.executable, "examples/next_tokens.py"], cwd=ROOT, text=True
    )
    assert "on the vllm backend" in printed
    assert re.search(r"One, two, three,\n +\d+\.\d%  ' four'", printed)


@pytest.mark.slow
def test_constrained_smc(run):
    lines = run("examples/constrained_smc.py").splitlines()
    assert len(lines) == 3
    assert all(re.fullmatch(r"[01]\.\d\d [^eE]{14,}", line) for line in lines)


@pytest.mark.slow
def test_with_genlm_control(run):
    assert re.fullmatch(r"([01]\.\d\d ' \d{4}\.'\n)+", run("examples/with_genlm_control.py"))


@pytest.mark.slow
def test_multiple_choice(run):
    assert run("examples/multiple_choice.py").splitlines()[0].endswith("honey.")


@pytest.mark.slow
def test_json_smc(run):
    answer = json.loads(ast.literal_eval(run("examples/json_smc.py").splitlines()[1][13:]))
    assert {key: type(value) for key, value in answer.items()} == {"city": str, "is_capital": bool}


@pytest.mark.slow
def test_picture_smc(run):
    likeliest = run("examples/picture_smc.py").splitlines()[1]
    assert likeliest.endswith("""'{"shape": "triangle", "color": "blue"}'""")


@pytest.mark.slow
def test_power_sampling(run):
    assert re.fullmatch(
        r"The best way to learn a language is .{5,}\n",
        run("examples/power_sampling.py"),
        re.DOTALL,
    )


@pytest.mark.slow
def test_text_to_sql(run):
    printed = run("examples/text_to_sql.py")
    assert "country = 'Italy'; gives [('Rome',), ('Milan',)]" in printed
    assert "gives None" not in printed and "gives []" not in printed


def test_text_to_sql_runs_only_short_reads(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/text_to_sql.py"))
    database, run_query = example["make_database"](), example["run_query"]
    for query in (
        "SELECT town FROM cities",
        "DELETE FROM cities",
        "SELECT 1; DROP TABLE cities",
        f"ATTACH '{tmp_path / 'new.db'}' AS new",
        "SELECT zeroblob(100000000)",
        "SELECT count(*) FROM " + ", ".join(["cities"] * 30),
    ):
        assert run_query(database, query, seconds=0.01) is None
    assert run_query(database, "SELECT * FROM cities", seconds=60) == example["ROWS"]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_surprisal(run):
    text = "Her  naïve café,\n\n日本 giraffe "
    printed = run("examples/surprisal.py", text)
    assert re.sub(r"\033\[[\d;]+m", "", printed).startswith(text + "\n")
    assert len(set(re.findall(r"\033\[[\d;]+m", printed))) > 3
    assert len(re.findall(r"\d+\.\d nats  \S+\n", printed)) == 3


def test_grpo(run, tiny_model):
    steps = re.findall(r"reward (.+), logprobs differ by (.+)", run("examples/grpo.py", tiny_model))
    assert len(steps) == 8 and all(float(gap) < TOLERANCE for _, gap in steps)


@with_weights
def test_grpo_raises_the_reward_on_each_backend(lm, tiny_model):
    train = runpy.run_path(str(ROOT / "examples/grpo.py"))["train"]
    policy = with_lora(load_plain(tiny_model), target_modules="all-linear", init_lora_weights=True)
    rewards, gaps = zip(*train(lm, policy, [5, 6, 7], rate=0.03), strict=True)
    lm.remove_lora("policy")
    assert rewards[-1] > rewards[0] + 0.1 and max(gaps) < TOLERANCE
