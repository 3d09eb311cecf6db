"""Shorter stems and shorter memories than the real ones, in this process."""

import contextlib
from unittest import mock

from genlm.backend.llm._front import contexts
from genlm.backend.llm._remote import stems
from genlm.backend.llm._seam import jobs, recent, tokens
from genlm.backend.llm.vllm._core import block_tree

tokens_of = tokens.Tokens.from_ids


@contextlib.contextmanager
def stems_of(unit):
    """No model may be in use meanwhile."""
    with contextlib.ExitStack() as stack:
        for module in (tokens, jobs, stems, contexts, block_tree):
            stack.enter_context(mock.patch.object(module, "STEM_UNIT", unit))
        yield


def forgetting_after(lookups):
    return mock.patch.object(recent, "_LOOKUPS", lookups)
