"""How two hosts show each other that they have the same secret, without sending it.

The first host sends a random challenge. The other replies with one of its own, and an HMAC of both.
Only if that is right does the first send its HMAC, so a stranger gets nothing to guess from.
"""

import contextlib
import hmac
import logging
import os
import secrets
import selectors
import socket
import time

from ..._served.address import TOKEN_VARIABLE
from ...errors import EngineStartError

log = logging.getLogger("genlm.backend")

_SIZE = 32  # bytes of a challenge, and of a proof
_REFUSAL = bytes(_SIZE)
_MAX_UNPROVEN = 128  # connections. The oldest makes room, and if it was a host's, that tries again.


def read_secret() -> bytes:
    if not (secret := os.environ.get(TOKEN_VARIABLE)):
        raise EngineStartError(
            f"several hosts need a secret by which to know each other: set {TOKEN_VARIABLE} to the "
            "same long random text on all, such as the output of `openssl rand -hex 32`"
        )
    return os.fsencode(secret)


class Gate:
    """The first host's side. It reads from all who connect at once, so none can hold up another.

    Attributes:
        refused: The address from which a wrong proof last came.
    """

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self.refused: str | None = None
        self._listener, self._secret = listener, secret
        # For each connection, oldest first: our challenge, and then what has come of the reply.
        self._unproven: dict[socket.socket, bytes] = {}
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def admit(self, deadline: float) -> socket.socket | None:
        """The next connection that proves the secret, or None at the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            ready = {key.fileobj for key, _ in self._selector.select(min(left, 60))}
            for connection in [each for each in self._unproven if each in ready]:
                try:
                    if self._read(connection):
                        return self._release(connection)
                except OSError:
                    self._release(connection).close()
            if self._listener in ready:
                self._accept()
        return None

    def close(self) -> None:
        self._selector.close()
        for each in (*self._unproven, self._listener):
            each.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # it has gone again, which a read will show
            connection, challenge = self._listener.accept()[0], secrets.token_bytes(_SIZE)
            if len(self._unproven) == _MAX_UNPROVEN:
                self._release(next(iter(self._unproven))).close()
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            self._unproven[connection] = challenge
            connection.sendall(challenge)

    def _read(self, connection: socket.socket) -> bool:
        """Whether its proof is now whole. Raises `OSError` if that is wrong, or will never come."""
        so_far = self._unproven[connection]
        so_far = self._unproven[connection] = so_far + _receive(connection, 3 * _SIZE - len(so_far))
        if len(so_far) < 3 * _SIZE:
            return False
        challenges, proof = so_far[: 2 * _SIZE], so_far[2 * _SIZE :]
        if hmac.compare_digest(proof, _proof(self._secret, b"further", challenges)):
            connection.sendall(_proof(self._secret, b"first", challenges))
            return True
        is_first, self.refused = self.refused is None, connection.getpeername()[0]
        if is_first:
            log.warning("refused %s, which lacks this host's %s", self.refused, TOKEN_VARIABLE)
        connection.sendall(_REFUSAL)
        raise PermissionError

    def _release(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._unproven[connection]
        return connection


def prove(connection: socket.socket, secret: bytes) -> None:
    """A further host's side. Raises `OSError` if trying again may help."""
    challenges = _receive_whole(connection) + secrets.token_bytes(_SIZE)
    connection.sendall(challenges[_SIZE:] + _proof(secret, b"further", challenges))
    reply = _receive_whole(connection)
    if reply == _REFUSAL:
        raise EngineStartError(
            f"the first host refused this one, since their {TOKEN_VARIABLE} differs; "
            "set it to the same on all hosts"
        )
    if not hmac.compare_digest(reply, _proof(secret, b"first", challenges)):
        raise PermissionError(f"what answers there lacks this host's {TOKEN_VARIABLE}")


def _proof(secret: bytes, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(secret, b"genlm %b host %b" % (role, challenges), "sha256")


def _receive(connection: socket.socket, most: int) -> bytes:
    if not (data := connection.recv(most)):
        raise ConnectionError("the connection was closed")
    return data


def _receive_whole(connection: socket.socket) -> bytes:
    data = b""
    while len(data) < _SIZE:
        data += _receive(connection, _SIZE - len(data))
    return data
