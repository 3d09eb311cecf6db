"""Watches where processes listen."""

import contextlib
import threading

import psutil


def _listeners():
    own, found = psutil.Process(), set()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # it has ended
            found |= {c.laddr for c in process.net_connections("tcp") if c.status == "LISTEN"}
    return found


@contextlib.contextmanager
def listening_addresses():
    """Gives a set. After the block it has each address at which we or a descendant began to listen.

    It looks all through the block, since some of vLLM's sockets last only while an engine starts.
    """
    before, addresses, has_ended = _listeners(), set(), threading.Event()

    def look():
        addresses.update(each.ip for each in _listeners() - before)

    def watch():
        while not has_ended.wait(2):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield addresses
    finally:
        has_ended.set()
        watcher.join()
    look()
