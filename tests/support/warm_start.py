"""Starts the tests' vLLM engines from a process that has already imported vLLM.

Imports are most of an engine's start. So the engine core is forked from multiprocessing's fork
server instead of being spawned, and forks its workers. It is the same engine otherwise.
The tests that run a script in a new process cover the way that users' engines start.
"""

import multiprocessing
import os
from multiprocessing import context, popen_forkserver, spawn
from unittest.mock import patch

from genlm.backend.llm.vllm._caller import launch
from genlm.backend.llm.vllm._caller.hosting import PARENT_PID

IMPORTED = [
    "vllm.v1.engine.core",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
]


def inspecting_models_here():
    """Otherwise vLLM starts a process to inspect each model class that it has not met before."""
    return patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run())


def install():
    spawn_process, make_config = context.SpawnProcess._Popen, launch.make_config

    def start(process):
        is_vllms = "EngineCore" in process.name or "Coordinator" in process.name
        return _fork_from_server(process) if is_vllms else spawn_process(process)

    def make_config_here(*args):
        with inspecting_models_here():
            return make_config(*args)

    multiprocessing.set_forkserver_preload(IMPORTED)
    context.SpawnProcess._Popen, launch.make_config = staticmethod(start), make_config_here


def _fork_from_server(process):
    data = spawn.get_preparation_data(process.name) | {"environment": _Environment()}
    with patch.object(spawn, "get_preparation_data", return_value=data):
        return popen_forkserver.Popen(process)


class _Environment:
    """Unpickling this gives the child our environment, which spawning would have done."""

    def __reduce__(self):
        return exec, (_ADOPT, {"environment": dict(os.environ), "parent": PARENT_PID})


# As text, since the child can't import the tests yet. Without the pipe that it closes, the server
# ends when pytest does, and the engine follows its parent.
_ADOPT = """
import os, sys
from multiprocessing import forkserver
os.environ.clear()
os.environ.update(environment | {parent: str(os.getppid()), "VLLM_WORKER_MULTIPROC_METHOD": "fork"})
os.register_at_fork(after_in_child=lambda: sys.modules["__mp_main__"]._set_up())
os.close(forkserver._forkserver._forkserver_alive_fd)
"""
