"""Runs a further host's part of an engine, for as long as the first host runs its own."""

import contextlib
import multiprocessing
import multiprocessing.connection
import queue
import shutil
import threading
from collections.abc import Mapping
from typing import Any

from ..._checkpoints.locating import locate
from ...errors import EngineDeadError, EngineStartError
from .._messages import SCRATCH
from .cluster import Cluster, facts_of
from .config import (
    JOIN_SECONDS,
    check_engine_opts,
    check_join_timeout,
    default_environment,
    make_config,
)
from .handshake import log, read_secret
from .hosting import hosting_vllm, require_vllm
from .links import Link, Note, reach_first_host
from .processes import abort_start, first_cause, kill_new_children, make_scratch

_VERDICT_SECONDS = 30  # for the first host to say whether it will start again, after a death here
# That process frees what killed workers leave behind, and would warn of it at every exit.
_QUIET_TRACKER = {"PYTHONWARNINGS": "ignore::UserWarning:multiprocessing.resource_tracker"}


def join(model_name: str, llm_opts: Mapping[str, Any], rank: int) -> None:
    """Returns when the first host cleans up its model. Raises if anything else ends the engine."""
    require_vllm()
    opts = check_engine_opts(llm_opts.get("engine_opts"), dict(llm_opts))
    if (cluster := Cluster.of(opts)) is None:
        raise ValueError('these options are for one host; give {"engine_opts": {"nnodes": ...}}')
    opts, name = cluster.options_of(rank, opts), locate(model_name)
    seconds = check_join_timeout(llm_opts.get("join_timeout", JOIN_SECONDS))
    read_secret()  # to refuse at once
    with hosting_vllm(default_environment(opts)):
        facts = facts_of(make_config(name, opts, None), opts)
    while True:
        with contextlib.closing(reach_first_host(cluster, seconds)) as link:
            link.send(Note("hello", rank=rank, facts=facts))
            note = link.receive()
            if note is None or note.kind != "start":
                raise EngineStartError((note and note.text) or "the first host gave up")
            if not _run_engine(name, opts, note.text, link):
                return


def _run_engine(name: str, opts: Mapping[str, Any], why_by_block: str | None, link: Link) -> bool:
    """Run this host's processes until they or the link end. Returns whether to start again."""
    scratch, others = make_scratch(False), set(multiprocessing.active_children())
    last_notes: queue.SimpleQueue[Note | None] = queue.SimpleQueue()
    has_ended = threading.Event()

    def watch() -> None:
        last_notes.put(link.receive())
        abort_start(others, has_ended)

    threading.Thread(target=watch, name="genlm-first-host", daemon=True).start()
    cause = None
    try:
        with hosting_vllm(default_environment(opts) | _QUIET_TRACKER | {SCRATCH: str(scratch)}):
            from .._internals.caller import headless

            with headless(make_config(name, opts, why_by_block)):
                log.warning("joined; this host runs until the first one ends")
                if children := set(multiprocessing.active_children()) - others:
                    multiprocessing.connection.wait([child.sentinel for child in children])
                cause = first_cause(scratch) or "one of its processes was killed"
                link.send(Note("died", cause))
                kill_new_children(others)
    except Exception as error:  # noqa: BLE001 - vLLM raises plain `Exception`; raised again below
        cause = cause or first_cause(scratch) or repr(error)
        link.send(Note("died", cause))
    finally:
        has_ended.set()
        kill_new_children(others)
        shutil.rmtree(scratch, ignore_errors=True)
    try:
        note = last_notes.get(timeout=_VERDICT_SECONDS)
    except queue.Empty:
        raise EngineDeadError(f"the engine has died ({cause})") from None
    if note is None:
        raise EngineDeadError("the first host's process was killed, or it cannot be reached")
    if note.kind != "again" and note.text is not None:
        raise EngineDeadError(note.text)
    return note.kind == "again"
