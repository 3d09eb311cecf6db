"""vLLM's processes on this host, and the folder in which they leave the cause of a failure."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterable, Set
from pathlib import Path
from typing import TYPE_CHECKING

from .hosting import CAUSES

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    import psutil

_MAX_SOCKET_FOLDER = 66  # bytes; leaves a Unix socket's path room for vLLM's file name


def make_scratch(holds_sockets: bool) -> Path:
    """A private folder: in the temporary directory, or /tmp if that is too long for a socket."""
    prefix = f"genlm-{os.getpid()}-"
    longest = os.fsencode(os.path.join(tempfile.gettempdir(), prefix + "12345678"))
    too_long = holds_sockets and len(longest) > _MAX_SOCKET_FOLDER
    return Path(tempfile.mkdtemp(prefix=prefix, dir="/tmp" if too_long else None))


def first_cause(scratch: Path) -> str | None:
    """The first exception that the engine's processes logged."""
    try:
        return (scratch / CAUSES).read_text(encoding="utf-8").partition("\n")[0]
    except FileNotFoundError:
        return None


def new_children(others: Set[BaseProcess]) -> list[BaseProcess]:
    """vLLM's children of this process, apart from `others`. The user may have some of their own."""
    started = set(multiprocessing.active_children()) - others
    return [
        c for c in started if any(part in c.name for part in ("EngineCore", "DP", "VllmWorker"))
    ]


def with_descendants(children: Iterable[BaseProcess]) -> list[psutil.Process]:
    import psutil

    processes = []
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(child.pid)
            processes += [process, *process.children(recursive=True)]
    return processes


def kill(processes: Iterable[psutil.Process]) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # also if its id has been reused
            process.kill()


def kill_new_children(others: Set[BaseProcess]) -> None:
    kill(with_descendants(new_children(others)))


def abort_start(others: Set[BaseProcess], has_ended: threading.Event) -> None:
    """Kill vLLM's processes as they appear, since a start that has lost a host would never end."""
    while not has_ended.is_set():
        kill_new_children(others)
        has_ended.wait(0.2)
