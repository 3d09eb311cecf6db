"""Opens a client's connection to a server, or says why it cannot."""

from http import HTTPStatus

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from .._wire import encode
from ..errors import EngineStartError
from .address import TOKEN_VARIABLE, Address
from .liveness import QUIET_LOG, Listening
from .protocol import MAX_CONNECTIONS, MAX_QUERY, PROTOCOL, Greeting, Hello

_REFUSALS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: (
        "the token is missing or wrong; use the whole address that `serve` printed, "
        f"or set {TOKEN_VARIABLE}"
    ),
    HTTPStatus.SERVICE_UNAVAILABLE: f"it has {MAX_CONNECTIONS} clients already, or is stopping",
}


class ClientSocket(Listening, ClientConnection):
    pass


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc  # the token is for this server alone


async def open_socket(address: Address) -> ClientSocket:
    is_unix = address.scheme == "unix"
    try:
        socket = await _Connect(
            "ws://localhost/" if is_unix else str(address),
            additional_headers={"Authorization": f"Bearer {address.token}"},
            compression=None,
            proxy=None if address.is_local else True,
            ping_interval=None,
            close_timeout=1,
            max_size=2 * MAX_QUERY,
            logger=QUIET_LOG,
            create_connection=ClientSocket,
            **({"unix": True, "path": address.path} if is_unix else {}),  # type: ignore[arg-type]
        )
    except InvalidStatus as error:
        status = error.response.status_code
        raise _failed(address, _REFUSALS.get(status, f"it answered HTTP {status}")) from None
    except (OSError, WebSocketException, ImportError) as error:  # the last for a SOCKS proxy
        raise _failed(address, f"{type(error).__name__}: {error}") from None
    assert isinstance(socket, ClientSocket)
    return socket


async def greet(socket: ClientSocket, address: Address, greeting: Greeting) -> Hello:
    try:
        await socket.send(encode(greeting))
        return msgspec.msgpack.decode(await socket.recv(decode=False), type=Hello)
    except ConnectionClosed as error:
        raise _failed(address, why_closed(error)) from None
    except msgspec.DecodeError as error:
        raise _failed(address, f"it does not speak protocol {PROTOCOL} ({error})") from None


def why_closed(error: ConnectionClosed) -> str:
    reasons = [close.reason for close in (error.rcvd, error.sent) if close and close.reason]
    return reasons[0] if reasons else "the connection was lost"


def _failed(address: Address, why: str) -> EngineStartError:
    return EngineStartError(f"could not connect to the server at {address}: {why}")
