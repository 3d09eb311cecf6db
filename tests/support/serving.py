"""Servers for the tests, on real sockets: on a thread of this process, or as the command."""

import asyncio
import contextlib
import json
import queue
import subprocess
import sys
import threading

from websockets.sync.client import connect

from genlm.backend import load_model_by_name
from genlm.backend.llm._served.address import Address
from genlm.backend.llm._served.protocol import PROTOCOL, Greeting
from genlm.backend.llm._served.server import Listener, Server
from genlm.backend.llm._wire import encode

from .pages import ROOT


@contextlib.contextmanager
def serving(lm, listen="ws://127.0.0.1:0", allow_updates=True, options=None):
    """Serve a loaded model. Gives the `Server`, with its whole address as `address`."""
    started = queue.SimpleQueue()

    async def run(listener):
        server = Server(lm, listener, allow_updates, options)
        server.address = listener.address.with_token()
        await server.run(lambda: started.put(server))

    with contextlib.closing(Listener(Address.parse(listen))) as listener:
        thread = threading.Thread(target=asyncio.run, args=[run(listener)], daemon=True)
        thread.start()
        server = started.get(timeout=60)
        try:
            yield server
        finally:
            server.stop()
            thread.join()


@contextlib.contextmanager
def raw_client(server, **options):
    """A bare socket that has been greeted, for a test to speak the protocol itself."""
    with connect(server.address, proxy=None, max_size=None, close_timeout=0.1, **options) as raw:
        raw.send(encode(Greeting(PROTOCOL)))
        raw.recv()
        yield raw


def connect_to_own_server(lm, **options):
    """A client whose `cleanup` also ends its server, and the model there, which is `served`."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving(stack.enter_context(lm)))
        client = load_model_by_name(server.address, None, options)
        stack.callback(client.cleanup)
        client.served, client.cleanup = lm, stack.pop_all().close
    return client


@contextlib.contextmanager
def command(name, model, *flags, opts=None, **settings):
    """Run `python -m genlm.backend NAME` for the length of the block."""
    arguments = [sys.executable, "-m", "genlm.backend", name, str(model), *map(str, flags)]
    arguments += ["--opts", json.dumps(opts)] if opts else []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, cwd=ROOT, **pipes | settings) as process:
        try:
            yield process
        finally:
            process.kill()
