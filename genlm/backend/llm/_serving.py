"""The `serve` command."""

import asyncio
import contextlib
import logging
import signal
import ssl
from collections.abc import Callable, Mapping
from typing import Any

from ._served.address import Address, is_address
from ._served.server import Listener, Server, log
from ._stdout import own_stdout
from .base import AsyncLM

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


def serve(
    load: Callable[[], AsyncLM],
    options: Mapping[str, Any] | None,
    listen: str,
    *,
    allow_updates: bool,
    allow_unencrypted: bool,
    cert: str | None,
    key: str | None,
) -> None:
    """Load a model, print its address, and serve it until a signal. Raises if its engine dies.

    `options` are those that `load` uses.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    tls = None
    if cert is not None:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(cert, key)
    given = Address.parse(listen if is_address(listen) else f"{'wss' if tls else 'ws'}://{listen}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the event loop takes over
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(Listener(given, tls, allow_unencrypted)) as listener,
        own_stdout() as stdout,
        load() as lm,
    ):
        # A token that the user chose stays out of the output, which is often a job's log.
        shown = str(listener.address) if given.token else listener.address.with_token()

        def announce() -> None:
            print(shown, file=stdout, flush=True)
            log.info("serving %r at %s", lm, listener.address)

        async def run() -> None:
            server = Server(lm, listener, allow_updates, options)
            for number in _STOP_SIGNALS:
                signal.signal(number, lambda *_: server.stop())
            await server.run(announce)

        asyncio.run(run())
    log.info("stopped")
