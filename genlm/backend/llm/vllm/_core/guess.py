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

    HOPED = 0  # the caller may go on: it takes only free blocks
    LIKELY = 1  # the caller has a streak: it may also evict, if no job is waiting for room
    DUE = 2  # it is a generation's next token, and has the rights of that job


class Guess(msgspec.Struct, eq=False, gc=False):
    """The computation of a drawn token, started before anyone asks what follows that token.

    A guess is *open* until it is either *adopted*, because a query wants its row, or *abandoned*.
    """

    adapter_id: int
    tokens: Tokens  # the context that is drawn from
    source: Placement  # of that context
    query_id: int  # of the draw
    claim: Claim
    streak: int = 0  # as in a `Job`
    job: Job | None = None  # of that context. A guess that is due has one.
    placement: Placement | None = None  # from when a step has room for it, until its KV is lost
    # The block and snapshot that an open guess has taken. They are *loose*: no search finds them.
    loose: tuple[Holder, ...] = ()
    key: Key = (0, NO_TOKENS)  # its adapter id and its whole context, once the token is known
    request_id: str = ""  # of the vLLM request that computed its row
    step: int = 0  # the number under which the workers keep that row
    is_open: bool = True
