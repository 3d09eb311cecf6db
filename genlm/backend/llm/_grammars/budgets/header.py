"""The first line of a source whose grammar has budgets. To llguidance it is a comment."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

MAX_BUDGETS = 64

_START = "// budgets "


class Budget(msgspec.Struct, frozen=True):
    """One free text. They are numbered from 1, and each can follow only earlier ones."""

    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    until: bytes  # the text never holds this
    # If so, `until` ends it. Otherwise it may end anywhere, and the grammar goes on with `head`.
    is_closed: bool
    head: bytes  # the part of `until` before its special token
    # For each free text that can be the last before this one, or 0 for none: the last bytes of
    # what stands between them.
    after: dict[int, bytes]


def mark_name(number: int) -> str:
    return f"<|budget:{number}|>"


def write_header(budgets: Sequence[Budget]) -> str:
    return f"{_START}{msgspec.json.encode(budgets).decode()}\n" if budgets else ""


def read_header(lark: str) -> list[Budget]:
    """Raises `ValueError` if it is malformed, since a server's clients send their own."""
    if not lark.startswith(_START):
        return []
    budgets = msgspec.json.decode(lark.partition("\n")[0][len(_START) :], type=list[Budget])
    for count, budget in enumerate(budgets):
        is_in_order = all(0 <= number <= count for number in budget.after)
        if count == MAX_BUDGETS or not is_in_order or (budget.is_closed and not budget.until):
            raise ValueError(f"budget {count + 1} is malformed")
    return budgets
