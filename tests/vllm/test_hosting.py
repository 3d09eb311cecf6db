"""The backend in other people's processes: scripts, `python -c`, notebooks and signals."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from ..support.engines import alive, shared_files, wait_until
from ..support.pages import ROOT
from ..support.scripts import INTERRUPTED, TERMINATED

LOAD = """
from genlm.backend import AsyncVirtualLM
lm = AsyncVirtualLM.from_name({model!r}, {opts!r})
"""

UNGUARDED = """
import atexit
atexit.register(lambda: after_our_exit_handlers())
import asyncio, logging, os, random, sys
import numpy as np, torch
import rich.style  # vLLM imports it where it is installed, and its import draws from `random`

print("ran", flush=True)
torch.set_num_threads(2)
torch.ones(500, 500) @ torch.ones(500, 500)  # starts OpenMP's threads, which a fork would lose
logging.basicConfig(filename="log", filemode="w", level=logging.WARNING)

def state():
    root = logging.getLogger()
    return (
        random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), dict(os.environ), sys.modules["__main__"],
        root.level, root.handlers[:], logging.getLogRecordFactory(),
    )

def after_our_exit_handlers():
    try:
        lm.next_token_logprobs_sync([5])
    except RuntimeError as error:
        print(error)

before = state()
import genlm.backend
assert not {{"vllm", "mlx", "peft"}} & set(sys.modules)
assert state() == before
{load}
after = state()
assert after == before, [(a, b) for a, b in zip(before, after) if a != b]
logging.warning("still logging")
assert "still logging" in open("log").read()

for context in ([1, 2], [1, 2, 3]):
    print(tuple(asyncio.run(lm.next_token_logprobs(context)).shape))

if os.fork() == 0:
    try:
        lm.next_token_logprobs_sync([4])
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""

BUSY = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
{load}
try:
    print(flush=True)
    for n in range(10**9):
        lm.next_token_logprobs_sync([n % 500, n // 500 % 500, n // 250000])
except KeyboardInterrupt:
    print(tuple(lm.next_token_logprobs_sync([7]).shape), flush=True)
    raise
"""


@pytest.fixture
def load(tiny_model):
    return LOAD.format(model=tiny_model, opts=None)


@contextlib.contextmanager
def python(*args, cwd, **env):
    process = subprocess.Popen(
        [sys.executable, *args],
        cwd=cwd,
        env=os.environ | env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_an_unguarded_script_runs_once_keeps_its_state_and_exits_quietly(load, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED.format(load=load))
    with (
        tempfile.TemporaryDirectory(prefix="x" * 150, dir="/tmp") as long_path,
        python("script.py", cwd=tmp_path, PYTHONUNBUFFERED="1", TMPDIR=long_path) as process,
    ):
        out, err = process.communicate(timeout=300)  # which also waits for the engine's processes
    assert (err, process.returncode) == ("", 0)
    assert out.splitlines() == [
        "ran",
        "(500,)",
        "(500,)",
        "a model does not survive a fork; load it in the child process",
        "the model has been cleaned up",
    ]


@pytest.mark.slow
def test_ctrl_c_spares_the_engine_until_the_program_ends(load, tmp_path):
    with python("-c", BUSY.format(load=load), cwd=tmp_path) as process:
        assert process.stdout.readline() == "\n", process.stderr.read()
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        out, err = process.communicate(timeout=20)
    assert out == "(500,)\n"
    assert err.count("Traceback") == 1
    assert err.endswith("KeyboardInterrupt\n")
    wait_until(lambda: not alive(children), 5)


@pytest.mark.slow
def test_random_interrupts_and_cleanup_from_a_signal_handler(load):
    with python("-c", load + INTERRUPTED + TERMINATED, cwd=ROOT) as process:
        out, err = process.communicate(timeout=300)
    assert (out, err, process.returncode) == ("whole\nclosed\n", "", 0)


@pytest.mark.slow
def test_a_killed_caller_leaves_no_process_and_no_file(tiny_model, tmp_path):
    load = LOAD.format(model=tiny_model, opts={"distributed_executor_backend": "mp"})
    with python("-c", BUSY.format(load=load), cwd=tmp_path) as process:
        assert process.stdout.readline() == "\n", process.stderr.read()
        caller = psutil.Process(process.pid)
        children = caller.children(recursive=True)
        files = shared_files([caller, *children])
        files += Path(os.environ.get("TMPDIR", "/tmp")).glob(f"genlm-{process.pid}-*")
        assert len(children) >= 2
        assert sum(file.name.startswith("genlm-") for file in files) == 2
        process.kill()
        wait_until(lambda: not alive(children) and not any(f.exists() for f in files), 20)


@pytest.mark.slow
def test_a_notebook_with_top_level_await(load, tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))
    printed = []

    def run(cell):
        reply = client.execute_interactive(
            cell, timeout=300, output_hook=lambda m: printed.append(m["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", reply["content"]

    try:
        run(load)
        run("print((await lm.next_token_logprobs([1])).shape, lm.score_sync([1], [2, 3]).shape)")
        run("lm.cleanup()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "torch.Size([500]) torch.Size([2])" in "".join(printed)


@pytest.mark.slow
def test_a_broken_vllm_is_not_called_missing(load, tmp_path):
    (tmp_path / "vllm.py").write_text("import a_library_that_vllm_needs")
    with python("-c", load, cwd=tmp_path) as process:
        _, err = process.communicate(timeout=300)
    assert err.endswith("No module named 'a_library_that_vllm_needs'\n")
