"""A piece of one token that is launched while that token is still being drawn."""

from enum import IntEnum

import msgspec

from ..._schedule.jobs import Job
from ..._schedule.snapshots import Key
from ..._tokens import NO_TOKENS, Tokens
from .block_pool import Holder
from .placement import Placement


class Claim(IntEnum):
    """How likely a guess is to be wanted, and so what it may take from other work."""

    HOPED = 0  # only room that is free
    LIKELY = 1  # also idle KV, if no job is waiting for room
    DUE = 2  # it is a generation's next token, and has the rights of that job


class Guess(msgspec.Struct, eq=False, gc=False):
    adapter_id: int
    tokens: Tokens  # the context that is drawn from
    source: Placement  # of that context
    query_id: int  # of the draw
    claim: Claim
    streak: int = 0  # as in a `Job`
    job: Job | None = None  # of that context. A guess that is due has one.
    placement: Placement | None = None  # from when a step has room for it, until its KV is lost
    # The block and the snapshot that it has taken, until it is adopted or abandoned.
    loose: tuple[Holder, ...] = ()
    key: Key = (0, NO_TOKENS)  # its adapter id and its whole context, once the token is known
    request_id: str = ""  # that computed its row
    step: int = 0  # the number under which the workers keep that row
    is_open: bool = True  # it has been neither asked for nor given up
