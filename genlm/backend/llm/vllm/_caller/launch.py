"""Starts and stops an `AsyncLLM`, its processes and the event loop that it lives on."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import EngineStartError
from .config import default_environment, make_config, on_one_host
from .hosting import CAUSES, SCRATCH, hosting_vllm, quiet_vllm

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    import psutil

    from .._internals.caller import OwnedAsyncLLM

_SHUTDOWN_SECONDS = 5
_MAX_SOCKET_FOLDER = 66  # bytes; leaves a Unix socket's path room for vLLM's file name


class Launch:
    """A running `AsyncLLM`. Use `llm` only on `loop`, which has a thread of its own."""

    def __init__(
        self, model_name: str, opts: Mapping[str, object], why_by_block: str | None
    ) -> None:
        self.scratch = _make_scratch(on_one_host(opts))
        self.processes: list[psutil.Process] = []  # the engine cores and their workers
        self.on_stop: Callable[[], None] = lambda: None  # runs on the loop's thread
        self._children: list[BaseProcess] = []  # which must be joined
        try:
            self.llm = self._start(model_name, opts, why_by_block)
        except BaseException:
            self._clear_away()
            raise
        import uvloop  # comes with vLLM

        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self._serve, name="genlm-vllm", daemon=True)
        self.thread.start()

    def cause(self) -> str | None:
        """The first exception that the engine's processes logged."""
        try:
            return (self.scratch / CAUSES).read_text(encoding="utf-8").partition("\n")[0]
        except FileNotFoundError:
            return None

    def close(self) -> None:
        """Stop everything and wait for it. It takes no lock, so a signal handler may call it."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self.thread:
            self.thread.join(3 * _SHUTDOWN_SECONDS)
            self._clear_away()  # in case that thread is stuck on a lock that this one holds

    def _start(
        self, model_name: str, opts: Mapping[str, object], why_by_block: str | None
    ) -> OwnedAsyncLLM:
        defaults = default_environment(opts)
        if on_one_host(opts):
            defaults["VLLM_RPC_BASE_PATH"] = str(self.scratch)
        with hosting_vllm(defaults | {SCRATCH: str(self.scratch)}):
            from .._internals.caller import OwnedAsyncLLM

            try:
                config = make_config(model_name, opts, why_by_block)
            except OSError as error:
                raise EngineStartError(f"could not load {model_name}: {error}") from error
            others = set(multiprocessing.active_children())
            try:
                return OwnedAsyncLLM.from_vllm_config(
                    config, disable_log_stats=opts.get("disable_log_stats", True)
                )
            except RuntimeError as error:
                raise EngineStartError(f"vLLM could not start: {self.cause() or error}") from error
            finally:
                started = set(multiprocessing.active_children()) - others
                self._children = [c for c in started if "EngineCore" in c.name or "DP" in c.name]
                self.processes = _with_descendants([child.pid for child in self._children])

    def _serve(self) -> None:
        asyncio.set_event_loop(self.loop)
        try:
            self.loop.run_forever()
        finally:
            self.on_stop()
            self._shut_down()

    def _shut_down(self) -> None:
        try:
            with quiet_vllm():
                tasks = asyncio.all_tasks(self.loop)
                for task in tasks:
                    task.cancel()
                with contextlib.suppress(RuntimeError):  # a second `close` has stopped the loop
                    self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
                self.llm.shutdown(timeout=_SHUTDOWN_SECONDS)
                # vLLM closes its sockets in a callback on the loop. If they stayed open, a later
                # garbage collection could block for ever in their ZeroMQ context's finalizer.
                with contextlib.suppress(RuntimeError):
                    self.loop.run_until_complete(asyncio.sleep(0))
                del self.llm
        finally:
            self.loop.close()
            self._clear_away()

    def _clear_away(self) -> None:
        import psutil

        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # also if its id has been reused
                process.kill()
        for child in self._children:
            child.join(_SHUTDOWN_SECONDS)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for process in self.processes:  # the others are not our children, so can only be watched
            with contextlib.suppress(psutil.NoSuchProcess):
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.01)
        shutil.rmtree(self.scratch, ignore_errors=True)


def _make_scratch(holds_sockets: bool) -> Path:
    """A private folder: in the temporary directory, or /tmp if that is too long for a socket."""
    prefix = f"genlm-{os.getpid()}-"
    longest = os.fsencode(os.path.join(tempfile.gettempdir(), prefix + "12345678"))
    too_long = holds_sockets and len(longest) > _MAX_SOCKET_FOLDER
    return Path(tempfile.mkdtemp(prefix=prefix, dir="/tmp" if too_long else None))


def _with_descendants(pids: list[int | None]) -> list[psutil.Process]:
    import psutil

    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            processes += [process, *process.children(recursive=True)]
    return processes
