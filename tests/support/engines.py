"""Shared by the tests that start engines of their own."""

import asyncio
import time
from pathlib import Path

import psutil
import torch

from genlm.backend import AsyncVirtualLM
from genlm.backend.llm import EngineDeadError

from .internals import engine_of

BLOCK_BYTES = 32 * 2 * 2 * 64 * 4  # of the tiny model


def start(model, engine_opts=None, **options):
    defaults = {"dtype": "float32", "kv_cache_memory_bytes": 100 * BLOCK_BYTES}
    return AsyncVirtualLM.from_name(model, defaults | (engine_opts or {}), **options)


def engine_processes(lm):
    return list(engine_of(lm).launch.processes)


async def once_the_engine_is_busy(lm, calls):
    """Start the calls, and return their tasks when a pass has run for them."""
    before, tasks = lm.stats.forward_steps, [asyncio.create_task(call) for call in calls]
    while lm.stats.forward_steps == before:
        await asyncio.sleep(0.001)
    return tasks


async def assert_answered_or_dead(tasks):
    """Each call that the engine had not answered when it died must say so."""
    async with asyncio.timeout(10):
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} - {torch.Tensor} == {EngineDeadError}


def shared_files(processes):
    """What they have mapped from shared memory, whether or not it has been unlinked since."""
    mapped = {area.path for process in processes for area in process.memory_maps()}
    return [Path(p.removesuffix(" (deleted)")) for p in mapped if p.startswith("/dev/shm/")]


def sockets_of(lm):
    """If they outlive the model, a garbage collection can block for ever on their context."""
    context = engine_of(lm).launch.llm.engine_core.ctx
    return [socket for socket in context._sockets if not socket.closed]


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.05)
