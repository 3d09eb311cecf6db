"""Starts and stops an `AsyncLLM`, its processes and the event loop that it lives on."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing.util
import os
import shutil
import tempfile
import threading
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ...errors import EngineStartError, ModelClosedError
from .config import default_environment, make_config, on_one_host
from .hosting import CAUSES, SCRATCH, hosting_vllm, quiet_vllm

T = TypeVar("T")

_SHUTDOWN_SECONDS = 5
_MAX_SOCKET_FOLDER = 66  # bytes; leaves a Unix socket's path room for vLLM's file name


class Launch:
    """`llm` may only be used on `loop`, which has a thread of its own."""

    def __init__(self, model_name: str, opts: Mapping[str, Any]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix=f"genlm-{os.getpid()}-"))
        self._closing = threading.Lock()
        self._closed = False
        self._processes: list[Any] = []
        try:
            self.llm = self._start(model_name, opts)
        except BaseException:
            self._clear_away()
            raise
        import uvloop  # comes with vLLM

        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="genlm-vllm", daemon=True)
        self._thread.start()
        # At exit multiprocessing waits for its children for ever. This runs just before that.
        self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=10)

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and wait for it."""
        with self._closing:
            if self._closed:
                coroutine.close()
                raise ModelClosedError("the model has been cleaned up")
            future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise ModelClosedError("the model has been cleaned up") from None

    def cause(self) -> str | None:
        """The first exception that the engine's processes logged."""
        try:
            return (self.scratch / CAUSES).read_text(encoding="utf-8").partition("\n")[0]
        except FileNotFoundError:
            return None

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
        self._at_exit.cancel()
        self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start(self, model_name: str, opts: Mapping[str, Any]) -> Any:
        defaults = default_environment(opts)
        if on_one_host(opts) and len(os.fsencode(self.scratch)) <= _MAX_SOCKET_FOLDER:
            defaults["VLLM_RPC_BASE_PATH"] = str(self.scratch)
        with hosting_vllm(defaults | {SCRATCH: str(self.scratch)}):
            from .. import _internals

            try:
                config = make_config(model_name, opts)
            except OSError as error:
                raise EngineStartError(f"could not load {model_name}: {error}") from error
            others = set(multiprocessing.active_children())
            try:
                return _internals.OwnedAsyncLLM.from_vllm_config(
                    config, disable_log_stats=opts.get("disable_log_stats", True)
                )
            except RuntimeError as error:
                raise EngineStartError(f"vLLM could not start: {self.cause() or error}") from error
            finally:
                started = set(multiprocessing.active_children()) - others
                self._processes = _with_descendants(
                    [
                        child.pid
                        for child in started
                        if "EngineCore" in child.name or "DP" in child.name
                    ]
                )

    def _serve(self) -> None:
        asyncio.set_event_loop(self.loop)
        self.loop.run_forever()
        try:
            with quiet_vllm():
                self.loop.run_until_complete(self._shut_down())
        finally:
            self.loop.close()
            self._clear_away()

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.llm.shutdown(timeout=_SHUTDOWN_SECONDS)
        del self.llm

    def _clear_away(self) -> None:
        if self._processes:
            import psutil

            for process in self._processes:
                with contextlib.suppress(psutil.NoSuchProcess):  # also if its id has been reused
                    process.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)


def _with_descendants(pids: list[int | None]) -> list[Any]:
    import psutil

    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            processes += [process, *process.children(recursive=True)]
    return processes
