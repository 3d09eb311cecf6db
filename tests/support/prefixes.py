"""For tests of what a long context costs: shorter prefixes and memories, and a count of calls."""

import contextlib
import gc
import sys
from unittest import mock

from genlm.backend.llm import _recent as recent
from genlm.backend.llm import _tokens as tokens
from genlm.backend.llm import _wire as wire
from genlm.backend.llm._calls import contexts
from genlm.backend.llm._schedule import jobs
from genlm.backend.llm.vllm._core import block_tree

tokens_of = tokens.Tokens.from_ids


@contextlib.contextmanager
def prefixes_of(unit):
    """No model may be in use meanwhile."""
    with contextlib.ExitStack() as stack:
        for module in (tokens, jobs, wire, contexts, block_tree):
            stack.enter_context(mock.patch.object(module, "PREFIX_UNIT", unit))
        yield


def forgetting_after(lookups):
    return mock.patch.object(recent, "_LOOKUPS", lookups)


def python_calls(function):
    """How many functions, Python's and C's, Python code calls while this one runs."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    before = sys.getprofile()
    gc.disable()  # a collection calls functions of its own
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(before)
        gc.enable()
    return count
