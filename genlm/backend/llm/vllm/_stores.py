"""Makes torch's `TCPStore`, by which vLLM's processes find each other, listen on one address.

Left alone it listens on every interface, whatever host it is given, and it asks for no password.
"""

import contextlib
import errno
import socket
import threading
from typing import Any

import torch.distributed

from ._replacing import replaced

_POSITIONAL = "host_name", "port", "world_size", "is_master"


def bound_stores(thread: threading.Thread | None) -> contextlib.AbstractContextManager[None]:
    """In this block, a store that `thread` makes (or any, for None) listens only on its host."""
    create = torch.distributed.TCPStore.__init__
    ports = set()

    def create_bound(store: torch.distributed.TCPStore, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        is_ours = thread in (None, threading.current_thread())
        if not (is_ours and given.get("is_master") and given.get("master_listen_fd") is None):
            return create(store, *args, **kwargs)
        host, port = given["host_name"], given["port"]
        try:
            listener = listen_on(host, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE and given.get("multi_tenant") and port in ports:
                return create(store, *args, **kwargs)  # it shares the server that is there
            # vLLM tries another port if it finds the error's code in a `DistNetworkError`.
            raise torch.distributed.DistNetworkError(
                f"could not listen at {host}, port {port}: "
                f"{errno.errorcode.get(error.errno or 0)}, {error}"
            ) from error
        ports.add(port := listener.getsockname()[1])
        options = {k: v for k, v in kwargs.items() if k not in _POSITIONAL[:2]}
        options["master_listen_fd"] = listener.detach()  # the store closes it
        return create(store, host, port, *args[2:], **options)

    return replaced(torch.distributed.TCPStore, "__init__", create_bound)


def listen_on(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
