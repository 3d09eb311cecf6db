"""A server of `lm`, and its clients. A module may bring its own `server`."""

import contextlib

import pytest

from genlm.backend import RemoteLM

from ..support.internals import audit
from ..support.serving import serving


@pytest.fixture
def server(lm):
    with serving(lm) as server:
        yield server
    audit(lm)


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(RemoteLM(server.address, **options))
