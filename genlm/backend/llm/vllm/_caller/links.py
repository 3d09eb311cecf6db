"""The first host's connection to each further host: to agree, to start, and to learn of a death.

It joins two processes that run no model, and their kernels keep it alive. So it ends only when a
process or a host does, however long a step takes. After the handshake, its messages are lines of
JSON.
"""

import contextlib
import multiprocessing.connection
import socket
import threading
import time
from collections.abc import Callable
from typing import Literal

import msgspec

from ...errors import EngineStartError
from .._stores import listen_on
from .cluster import Cluster, Facts, disagreement
from .handshake import TOKEN_VARIABLE, Gate, log, prove, read_secret

_MAX_LINE = 1 << 24
_GREETING_SECONDS = 5
# A host that does not answer the kernel's probes is given up after 9 s.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 9000}


class Note(msgspec.Struct):
    """A further host says "hello" and may say "died". The first says the others."""

    kind: Literal["hello", "died", "refused", "start", "again", "end"]
    text: str | None = None  # a cause, or for "start" why KV is reused by block
    rank: int = 0
    facts: Facts = {}


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, connection.makefile("rb")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, note: Note) -> None:
        with contextlib.suppress(OSError):  # `receive` tells of that
            self._socket.sendall(msgspec.json.encode(note) + b"\n")

    def receive(self, seconds: float | None = None) -> Note | None:
        """The next note, or None if the link has ended, stays silent, or carries something else."""
        try:
            self._socket.settimeout(seconds)
            return msgspec.json.decode(self._lines.readline(_MAX_LINE), type=Note)
        except (OSError, ValueError, RecursionError):
            return None

    def has_ended(self) -> bool:
        """For a link on which nothing is due."""
        return bool(multiprocessing.connection.wait([self._socket], 0))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also for a forked child's copy
        self._socket.close()


class FurtherHosts:
    """The first host's side of the links.

    Attributes:
        failure: Which host failed first, and how.
        on_failure: Called then, on another thread.
        may_restart: Whether every host is still there to start another engine.
    """

    def __init__(self) -> None:
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.may_restart = True
        self._links: dict[int, Link] = {}  # by rank

    def gather(self, cluster: Cluster, facts: Facts, seconds: float) -> None:
        """Wait until each further host has joined. Raises if one disagrees, or comes too late."""
        secret = read_secret()
        try:
            listener = listen_on(cluster.address, cluster.port)
        except OSError as error:
            raise EngineStartError(
                f"could not listen for the other hosts at {cluster.address}, port {cluster.port} "
                f"(master_port + 1): {error}. master_addr must be this host's"
            ) from error
        deadline, ranks = time.monotonic() + seconds, set(range(1, cluster.hosts))
        with contextlib.closing(Gate(listener, secret)) as gate:
            while missing := sorted(ranks - self._links.keys()):
                waiting = (
                    f"the hosts of rank {missing} to run `python -m genlm.backend join`, and reach "
                    f"{listener.getsockname()[0]} at port {cluster.port}"
                )
                log.warning("waiting up to %.0f s for %s", deadline - time.monotonic(), waiting)
                if (joined := _next_greeting(gate, deadline)) is None:
                    if gate.refused:
                        waiting += f"; {gate.refused} came, but lacked this host's {TOKEN_VARIABLE}"
                    raise EngineStartError(f"waited {seconds:g} s (join_timeout) for {waiting}")
                link, hello = joined
                for rank in [rank for rank, each in self._links.items() if each.has_ended()]:
                    self._links.pop(rank).close()  # its `join` may be started again
                why = disagreement(facts, hello.facts)
                if why is None and hello.rank not in ranks - self._links.keys():
                    why = "its rank, which another host has"
                if why is not None:
                    why = f"the host of rank {hello.rank} disagrees on {why}"
                    self._links[-1] = link
                    self.close(Note("refused", why))
                    raise EngineStartError(why)
                self._links[hello.rank] = link

    def start(self, why_by_block: str | None) -> None:
        for rank, link in self._links.items():
            link.send(Note("start", why_by_block))
            name = f"genlm-host-{rank}"
            threading.Thread(target=self._watch, args=[rank, link], name=name, daemon=True).start()

    def close(self, last: Note) -> None:
        links, self._links = self._links, {}
        for link in links.values():
            link.send(last)
            link.close()

    def _watch(self, rank: int, link: Link) -> None:
        note = link.receive()
        if self._links and self.failure is None:
            self.may_restart = note is not None
            cause = note.text if note else "its `join` was killed, or it cannot be reached"
            self.failure = f"the host of rank {rank} failed: {cause}"
            self.on_failure()


def _next_greeting(gate: Gate, deadline: float) -> tuple[Link, Note] | None:
    while (connection := gate.admit(deadline)) is not None:
        link = Link(connection)
        note = link.receive(_GREETING_SECONDS)
        if note is not None and note.kind == "hello":
            return link, note
        link.close()  # it was stopped as it joined
    return None


def reach_first_host(cluster: Cluster, seconds: float) -> Link:
    secret = read_secret()
    deadline, place = time.monotonic() + seconds, f"{cluster.address}, port {cluster.port}"
    log.warning("waiting up to %g s for the first host, at %s", seconds, place)
    while True:
        try:
            with contextlib.ExitStack() as on_failure:
                connection = socket.create_connection((cluster.address, cluster.port), timeout=2)
                on_failure.enter_context(connection).settimeout(_GREETING_SECONDS)
                prove(connection, secret)
                on_failure.pop_all()
                return Link(connection)
        except OSError as error:
            if time.monotonic() > deadline:
                raise EngineStartError(
                    f"waited {seconds:g} s (join_timeout) for the first host, at {place}: {error}"
                ) from error
            time.sleep(0.25)
