"""The package as users get it: from a wheel or a git URL, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAIN_JOB = """
import asyncio, sys, genlm.backend
assert genlm.backend.__file__.startswith(sys.argv[1]), genlm.backend.__file__
lm = genlm.backend.load_model_by_name(sys.argv[2], sys.argv[3])
print(asyncio.run(lm.next_token_logprobs([1, 2, 3])).argmax().item())
"""


def uv(*args):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, args)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("genlm_backend-0.4.0-*.whl"))


def test_the_wheel_is_a_typed_part_of_a_namespace(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "genlm/backend/py.typed" in names
    assert all(name.startswith(("genlm/backend/", "genlm_backend-")) for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "backend"), [("wheel", "vllm"), ("git", "hf")])
def test_an_installed_copy_runs(wheel, tmp_path, tiny_model, tiny_oracle, source, backend):
    site = str(tmp_path / "site")
    requirement = wheel if source == "wheel" else f"genlm-backend @ git+{ROOT.as_uri()}"
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", site, requirement)
    printed = subprocess.check_output(
        [sys.executable, "-c", MAIN_JOB, site, tiny_model, backend],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": site},
    )
    assert int(printed) == tiny_oracle.row([1, 2, 3]).argmax()


def test_installing_the_clients_leaves_our_files_in_place(wheel, tmp_path):
    venv, pins = tmp_path / "venv", ROOT / "requirements"
    install = "pip", "install", "--python", venv, "--link-mode", "symlink"
    uv("venv", "--python", sys.executable, venv)
    uv(*install, wheel, "--constraints", pins / "cpu-overrides.txt")
    uv(*install, "genlm-control", "llamppl", "genlm-bytes", "--constraints", pins / "dev.txt")
    (site,) = venv.glob("lib/*/site-packages")
    assert (site / "genlm/control").is_dir()
    assert [path.name for path in site.glob("genlm_backend-*")] == ["genlm_backend-0.4.0.dist-info"]
    with zipfile.ZipFile(wheel) as archive:
        ours = {name: archive.read(name) for name in archive.namelist() if "genlm/" in name}
    installed = [path for path in (site / "genlm/backend").rglob("*") if path.is_file()]
    assert {str(path.relative_to(site)): path.read_bytes() for path in installed} == ours


def test_importing_loads_no_model_code_and_no_engine():
    code = (
        "import sys, genlm.backend.llm, genlm.backend.tokenization, genlm.backend.trie;"
        "print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"transformers.modeling_utils", "peft", "mlx", "vllm", "llama_cpp", "genlm.control"}
    assert not heavy & {*imported}
