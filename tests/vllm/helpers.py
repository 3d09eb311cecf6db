"""Shared by the tests that start engines of their own."""

import time
from pathlib import Path

import psutil

from genlm.backend import AsyncVirtualLM

BLOCK_BYTES = 32 * 2 * 2 * 64 * 4  # of the tiny model


def start(model, engine_opts=None, **options):
    defaults = {"dtype": "float32", "kv_cache_memory_bytes": 100 * BLOCK_BYTES}
    return AsyncVirtualLM.from_name(model, defaults | (engine_opts or {}), **options)


def assert_idle_and_whole(lm):
    """No order, slot or KV block has leaked."""
    engine = lm._engine
    wait_until(lambda: not lm._batcher._waves_running, 60)
    assert not lm._batcher._queued
    assert not lm._batcher._running
    assert {(report.open_orders, report.lost_blocks) for report in engine.reports()} == {(0, 0)}
    assert engine.slots.free.count(0) == engine.slots.lent


def engine_processes(lm):
    return list(lm._engine.launch._processes)


def shared_files(processes):
    """What they have mapped from shared memory, whether or not it has been unlinked since."""
    mapped = {area.path for process in processes for area in process.memory_maps()}
    return [Path(p.removesuffix(" (deleted)")) for p in mapped if p.startswith("/dev/shm/")]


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
