"""Listens for clients of one model, and lets in those that have the token."""

import asyncio
import contextlib
import errno
import hmac
import logging
import os
import secrets
import socket
import ssl
import stat
from collections.abc import Callable, Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import msgspec
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from .._wire import encode
from ..base import AsyncLM
from ..errors import BackendError
from . import load_options, tokenizer_files
from .address import Address, token_in
from .checks import ProtocolError
from .gate import UpdateGate
from .inputs import ClientInputs, ClientStores
from .liveness import QUIET_LOG
from .owners import Owners
from .protocol import MAX_CONNECTIONS, MAX_MESSAGE, MAX_NAME, PROTOCOL, Greeting, Hello
from .session import ServerSocket, Session
from .trials import Trials

log = logging.getLogger("genlm.backend.server")

_GREETING_SECONDS = 10
_REASON_BYTES = 120  # that a close frame holds


class Listener:
    """A bound socket. It is made before the model is loaded, so that a bad address fails at once.

    Attributes:
        address: What clients connect to. Without a token in `given`, it has a fresh one.
    """

    def __init__(
        self, given: Address, tls: ssl.SSLContext | None = None, allow_unencrypted: bool = False
    ) -> None:
        if (given.scheme == "wss") != (tls is not None):
            raise ValueError("a wss:// address and --cert go together")
        if tls is None and not (given.is_local or allow_unencrypted):
            raise ValueError(
                f"{given.host} is not a loopback address, and without TLS anyone on the way could "
                "read the token and the traffic; add --cert, or listen on 127.0.0.1 behind an SSH "
                "tunnel, or add --allow-unencrypted if you trust the network"
            )
        self.tls = tls
        if given.scheme == "unix":
            self.socket, self.address = _bind_unix(given.path), replace(given, token="")
            return
        family = socket.AF_INET6 if ":" in given.host else socket.AF_INET
        bound = socket.create_server((given.host, given.port), family=family)
        # Only if the protocol is named does asyncio turn off Nagle's algorithm, which would hold a
        # step's second reply back for 40 ms.
        self.socket = socket.socket(proto=socket.IPPROTO_TCP, fileno=bound.detach())
        host = socket.gethostname() if given.host in ("0.0.0.0", "::") else given.host
        port, token = self.socket.getsockname()[1], given.token or secrets.token_urlsafe(24)
        self.address = replace(given, host=host, port=port, token=token)

    def close(self) -> None:
        self.socket.close()
        if self.address.scheme == "unix":
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.address.path)


def _bind_unix(path: str) -> socket.socket:
    """A socket for its owner alone. One that a dead server has left is replaced."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
    bound = socket.socket(socket.AF_UNIX)
    try:
        bound.bind(path)
        os.chmod(path, 0o600)  # nobody can connect before `listen`
        bound.listen()
    except OSError:
        bound.close()
        raise
    return bound


class Server:
    """Serves a loaded model. Make it and `run` it on one event loop.

    `options` are those that it was loaded with, which a client may then give too.
    """

    def __init__(
        self,
        lm: AsyncLM,
        listener: Listener,
        allow_updates: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.sessions: set[Session] = set()
        self._lm, self._listener, self._allow_updates = lm, listener, allow_updates
        self._gate, self._owners = UpdateGate(), Owners(lm._front.adapters)
        self._stores = ClientStores(lm._front.inputs)
        self._trials = Trials(lm._front.prepare_for_grammars)
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._connections = 0  # those that have shown the token
        files, info = tokenizer_files.save_files(lm.tokenizer), lm._front.info
        window = info.model_length or lm._engine.info.max_context_length
        info = info._replace(kv_option=f"the server's {info.kv_option}", model_length=window)
        name = info.name or getattr(lm.tokenizer, "name_or_path", "")
        self._hello = Hello(
            secrets.token_hex(8),
            info._replace(name=name, end_ids=lm.end_ids, placeholder_ids=[*info.placeholder_ids]),
            len(lm.byte_vocab),
            tokenizer_files.digest(lm.byte_vocab),
            files,
            tokenizer_files.flags(lm.tokenizer),
            tokenizer_files.probe_ids(lm.tokenizer),
            load_options.digests(options or {}),
        )

    def stop(self) -> None:
        """Make `run` return. Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._stopping.set)

    async def run(self, on_ready: Callable[[], object]) -> None:
        """Serve until `stop`. If the model's engine dies first, raise its error."""
        engine = self._lm._engine
        engine.on_failure.add(self.stop)
        try:
            engine.check_alive()
            server = await serve(
                self._handle,
                sock=self._listener.socket,
                unix=self._listener.address.scheme == "unix",
                ssl=self._listener.tls,
                process_request=self._admit,
                server_header=None,
                compression=None,
                ping_interval=None,
                close_timeout=1,
                max_size=MAX_MESSAGE,
                max_queue=2,
                logger=QUIET_LOG,
                create_connection=ServerSocket,
            )
            on_ready()
            await self._stopping.wait()
            server.close(close_connections=False)
            why = str(engine.failure or "it was stopped")
            await asyncio.gather(*[_close(each, why) for each in server.connections])
            engine.check_alive()
        finally:
            engine.on_failure.discard(self.stop)
            self._owners.close()
            self._trials.close()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        path, _, query = request.path.partition("?")
        is_stopping = self._stopping.is_set()
        if path == "/health":
            status = HTTPStatus.SERVICE_UNAVAILABLE if is_stopping else HTTPStatus.OK
            return connection.respond(status, f"{status.phrase}\n")
        headers, token = request.headers, self._listener.address.token.encode()
        offered = [each.removeprefix("Bearer ") for each in headers.get_all("Authorization")]
        offered.append(token_in(query))
        if "Origin" in headers:
            status, why = HTTPStatus.FORBIDDEN, "web pages may not connect"
        elif token and not any(hmac.compare_digest(_bytes(each), token) for each in offered):
            status, why = HTTPStatus.UNAUTHORIZED, "the token is missing or wrong"
        elif is_stopping or self._connections >= MAX_CONNECTIONS:
            status, why = HTTPStatus.SERVICE_UNAVAILABLE, "the server is full or stopping"
        else:
            return None
        log.info("%s was refused: %s", _peer(connection), why)
        return connection.respond(status, f"{why}\n")

    async def _handle(self, connection: ServerConnection) -> None:
        assert isinstance(connection, ServerSocket)
        peer = _peer(connection)
        session = None
        log.info("%s connected", peer)
        self._connections += 1
        try:
            if self._connections > MAX_CONNECTIONS:  # several were admitted at once
                raise ProtocolError(f"the server has {MAX_CONNECTIONS} clients already")
            owner, client = await self._greet(connection)
            shared = self._gate, self._trials, self._owners
            inputs = ClientInputs(self._lm, self._stores, client or secrets.token_hex(16))
            session = Session(self._lm, connection, *shared, owner, inputs, self._allow_updates)
            self.sessions.add(session)
            await session.run()
        except ConnectionClosed as closed:
            why = (closed.sent and closed.sent.reason) or "it closed the connection"
        except (ProtocolError, BackendError) as error:
            await _close(connection, why := str(error), CloseCode.POLICY_VIOLATION)
        except Exception as error:
            log.exception("serving %s failed", peer)
            await _close(connection, why := repr(error), CloseCode.INTERNAL_ERROR)
        finally:
            self._connections -= 1
            if session is not None:
                self.sessions.discard(session)
        log.info("%s left after %d queries: %r", peer, session.queries if session else 0, why[:200])

    async def _greet(self, connection: ServerSocket) -> tuple[str, str]:
        """Returns the owners of the client's adapters and of its inputs."""
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                greeting = msgspec.msgpack.decode(await connection.recv(False), type=Greeting)
        except (TimeoutError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"expected the greeting of protocol {PROTOCOL}") from error
        if greeting.protocol != PROTOCOL:
            raise ProtocolError(
                f"the client speaks protocol {greeting.protocol} and the server protocol "
                f"{PROTOCOL}; install one version on both"
            )
        await connection.send(encode(self._hello))
        return greeting.owner[:MAX_NAME], greeting.client[:MAX_NAME]


async def _close(connection: ServerConnection, why: str, code: int = CloseCode.GOING_AWAY) -> None:
    reason = _bytes(why)[:_REASON_BYTES].decode(errors="ignore")
    try:
        async with asyncio.timeout(2):  # a client that is not reading would hold it up
            await connection.close(code, reason)
    except TimeoutError:
        connection.transport.abort()


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _peer(connection: ServerConnection) -> str:
    where = connection.remote_address
    place = f"{where[0]}:{where[1]}" if isinstance(where, tuple) else "the Unix socket"
    return f"client {connection.id.hex[:6]} at {place}"
