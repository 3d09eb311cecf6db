"""`python -m genlm.backend sample`, on a served model so that each case starts at once."""

import io
import json
import math
import sys

import pytest

from genlm.backend.__main__ import main

from ..support.bigram import TABLE, Bigram, probability
from ..support.serving import serving

SCHEMA = '{\n  "description": "Café",\n  "enum": [1, 10]\n}\n'
LARK = '// Café\nstart: "1"\n     | "10"\n'
GBNF = '# Café\nroot ::= one "0"?\none ::= "1"\n'


@pytest.fixture(scope="module")
def address():
    with Bigram(TABLE | {"é": {"$": 1}, "!": {"é": 1}}) as lm:
        lm.tokenizer.chat_template = "{{messages[0].content}}{{'?' if add_generation_prompt}}"
        with serving(lm) as server:
            yield server.address


@pytest.fixture
def sample(address, capfd):
    """`sample(prompt, *flags)` gives the exit status, the output and the errors."""
    return lambda *flags: (main(["sample", address, *map(str, flags)]), *capfd.readouterr())


@pytest.mark.parametrize(
    ("flag", "name", "text", "encoding", "newline"),
    [
        ("--schema", "a b.json", SCHEMA, "utf-8-sig", "\r\n"),
        ("--schema", None, SCHEMA, None, None),
        ("--regex", "a.txt", "10?\n\n", "utf-8-sig", "\r\n"),
        ("--regex", None, "10?", None, None),
        ("--grammar", "a.lark", LARK, "utf-8-sig", "\r\n"),
        ("--grammar", "a.txt", LARK.rstrip(), "utf-8", "\r"),
        ("--grammar", "A.GBNF", GBNF, "utf-8", "\r\n"),
        ("--grammar", "a", GBNF, "utf-8", "\n"),
    ],
)
def test_it_reads_files_as_people_save_them(sample, tmp_path, flag, name, text, encoding, newline):
    if name:
        (tmp_path / name).write_text(text, encoding, newline=newline)
    status, out, _ = sample("?", flag, tmp_path / name if name else text, "--json", "--seed", 0)
    result = json.loads(out)
    assert status == 0 and result["probabilities"].keys() == {"1", "10"}
    evidence = probability("1$") + probability("10$")
    assert result["log_evidence"] == pytest.approx(math.log(evidence), abs=0.1)


def test_it_prints_the_posterior_that_the_call_gives(sample):
    with Bigram(TABLE | {"é": {"$": 1}, "!": {"é": 1}}) as lm:
        expected = lm.smc_sync(lm.encode("2?"), 3, 9, power=2, seed=5)
    flags = "2", "--chat", "--max-tokens", 3, "--particles", 9, "--power", 2, "--seed", 5
    assert sample(*flags)[:2] == (0, f"{expected}\n")
    result = json.loads(sample(*flags, "--json")[1])
    assert result["particles"] == list(map(vars, expected.particles))
    assert result["ess"] == expected.ess


def test_it_escapes_what_the_terminal_cannot_show(sample, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert sample("!")[0] == 0 and b"1.000  '\\" in sys.stdout.buffer.getvalue()


def test_an_empty_posterior_is_a_failure_with_its_cause(sample):
    status, out, err = sample("?", "--regex", "10", "--max-tokens", 2, "--json")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["probabilities"], result["log_evidence"]) == (1, {}, None)
    assert "raise max_tokens" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--schema", "missing.json"], "No such file or directory: 'missing.json'"),
        (["--schema", "latin"], "latin is not in UTF-8"),
        (["--regex", "wide"], "wide is not in UTF-8"),
        (["--schema", "{'type': 'string'}"], "JSON"),
        (["--grammar", "empty"], "start"),
        (["--schema", "marked"], "marked is not in UTF-8"),
        (["--particles", "0"], "particles must be at least 1"),
        (["--power", "nan"], "power must be"),
    ],
)
def test_mistakes_are_reported_before_the_model_loads(flags, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin").write_text(SCHEMA, "latin-1")
    (tmp_path / "wide").write_text("10?", "utf-16-le")
    (tmp_path / "marked").write_text(SCHEMA, "utf-16")
    (tmp_path / "empty").touch()
    assert main(["sample", str(tmp_path), "?", *flags]) == 2
    assert message in capfd.readouterr().err


def test_chat_needs_a_template(tiny_model, capfd):
    assert main(["sample", tiny_model, "Hello", "--backend", "mock", "--chat"]) == 2
    assert "leave out --chat" in capfd.readouterr().err
