"""Each page's Python blocks are one program, which must print the page's text blocks."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncLM

from .support.pages import ROOT, blocks
from .support.serving import serving

PAGES = [
    page
    for page in ["README.md", *sorted(f"docs/{file.name}" for file in ROOT.glob("docs/*.md"))]
    if blocks(page, "python") and page != "docs/servers.md"
]


def program_of(page, folder):
    (file := folder / "page.py").write_text("".join(blocks(page, "python")))
    return file


def shown_by(page):
    shown = "".join(blocks(page, "text"))
    assert shown
    return shown


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md")) for page in PAGES]
)
def test_a_pages_program_prints_what_the_page_shows(
    page, tiny_model, tmp_path, monkeypatch, capsys
):
    (tmp_path / "model.gguf").symlink_to(Path(tiny_model, "model.gguf"))
    monkeypatch.chdir(tmp_path)
    for value in runpy.run_path(str(program_of(page, tmp_path)), run_name="__main__").values():
        if isinstance(value, AsyncLM):
            value.cleanup()
    assert capsys.readouterr().out == shown_by(page)


@pytest.mark.slow
def test_the_program_of_a_servers_clients(tmp_path):
    file = program_of(page := "docs/servers.md", tmp_path)
    with load_model_by_name("HuggingFaceTB/SmolLM2-135M") as lm, serving(lm) as server:
        address, token = server.address.split("/?token=")
        file.write_text(file.read_text().replace("ws://127.0.0.1:8765", address))
        environment = os.environ | {"GENLM_TOKEN": token}
        printed = subprocess.check_output([sys.executable, file], env=environment, text=True)
    assert printed == shown_by(page)
