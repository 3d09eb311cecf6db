"""Starts and stops an `AsyncLLM`, its processes and the event loop that it lives on."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ...errors import EngineStartError
from .._messages import SCRATCH
from .cluster import Cluster, facts_of
from .config import default_environment, make_config, on_one_host
from .handshake import read_secret
from .hosting import hosting_vllm, quiet_vllm
from .links import FurtherHosts, Note
from .processes import (
    abort_start,
    first_cause,
    kill,
    make_scratch,
    new_children,
    with_descendants,
)

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    import psutil

    from .._internals.caller import OwnedAsyncLLM

_SHUTDOWN_SECONDS = 5


class Launch:
    """A running `AsyncLLM`. Use `llm` only on `loop`, which has a thread of its own."""

    def __init__(
        self,
        model_name: str,
        opts: Mapping[str, object],
        why_by_block: str | None,
        join_seconds: float,
    ) -> None:
        self.scratch = make_scratch(on_one_host(opts))
        self.further_hosts = FurtherHosts()
        self.processes: list[psutil.Process] = []  # the engine cores and their workers
        self.on_stop: Callable[[], None] = lambda: None  # runs on the loop's thread
        self._children: list[BaseProcess] = []  # which must be joined
        try:
            self.llm = self._start(model_name, opts, why_by_block, join_seconds)
        except BaseException as error:
            self.further_hosts.close(Note("end", f"the first host failed: {error!r}"))
            self._clear_away()
            raise
        import uvloop  # comes with vLLM

        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self._serve, name="genlm-vllm", daemon=True)
        self.thread.start()

    def cause(self) -> str | None:
        """Why the engine failed, if a further host or one of its processes here has said."""
        return self.further_hosts.failure or first_cause(self.scratch)

    def close(self) -> None:
        """Stop everything and wait for it. It takes no lock, so a signal handler may call it."""
        self.further_hosts.close(Note("end"))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self.thread:
            self.thread.join(3 * _SHUTDOWN_SECONDS)
            self._clear_away()  # in case that thread is stuck on a lock that this one holds

    def _start(
        self,
        model_name: str,
        opts: Mapping[str, object],
        why_by_block: str | None,
        join_seconds: float,
    ) -> OwnedAsyncLLM:
        if (cluster := Cluster.of(opts)) is not None:
            read_secret()  # to refuse at once
        defaults = default_environment(opts)
        if on_one_host(opts):
            defaults["VLLM_RPC_BASE_PATH"] = str(self.scratch)
        with hosting_vllm(defaults | {SCRATCH: str(self.scratch)}):
            from .._internals.caller import OwnedAsyncLLM

            try:
                config = make_config(model_name, opts, why_by_block)
            except OSError as error:
                raise EngineStartError(f"could not load {model_name}: {error}") from error
            if cluster is not None:
                self.further_hosts.gather(cluster, facts_of(config, opts), join_seconds)
            others, has_ended = set(multiprocessing.active_children()), threading.Event()
            self.further_hosts.on_failure = lambda: abort_start(others, has_ended)
            self.further_hosts.start(why_by_block)
            try:
                return OwnedAsyncLLM.from_vllm_config(
                    config, disable_log_stats=opts.get("disable_log_stats", True)
                )
            except RuntimeError as error:
                raise EngineStartError(f"vLLM could not start: {self.cause() or error}") from error
            finally:
                has_ended.set()
                self._children = new_children(others)
                self.processes = with_descendants(self._children)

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

        kill(self.processes)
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
