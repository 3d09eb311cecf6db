"""Judges finished texts by what their grammars' masks cannot express. It runs in the caller."""

import asyncio
import dataclasses
import hashlib
import time
import weakref
from collections.abc import Iterator, Sequence

from ..grammar import Grammar
from ..results import Generation
from .blocking import is_blocking

Case = tuple[Grammar, str]

# In seconds. What a verdict takes beyond the allowance adds to its grammar's debt.
_ALLOWANCE, _MAX_DEBT = 0.002, 0.01
_TURN = 0.005  # how long verdicts follow each other before the event loop gets a turn
_MAX_REMEMBERED = 1 << 14  # for one grammar


class _Record:
    """What is known of one grammar's verdicts. Threads need no lock: a race only loses entries."""

    def __init__(self) -> None:
        self.debt = 0.0
        self.longest = -1  # of the texts that have been judged
        self.objections: dict[bytes, str] = {}  # by the text's digest; empty for a valid one


class Judge:
    """Gives one model's generations their verdicts, for any number of threads.

    A verdict runs on the event loop unless it may be slow: if its grammar's have been slow of late,
    or the text is longer than any that it has judged.
    """

    def __init__(self) -> None:
        self._records: weakref.WeakKeyDictionary[Grammar, _Record] = weakref.WeakKeyDictionary()

    def forget(self) -> None:
        self._records = weakref.WeakKeyDictionary()

    async def review(
        self, generations: list[Generation], grammars: Sequence[Grammar | None]
    ) -> list[Generation]:
        """The same generations, of which those whose finished text fails are dead."""
        cases = {
            index: (grammar, made.text)
            for index, (made, grammar) in enumerate(zip(generations, grammars, strict=True))
            if grammar is not None and grammar._has_verdict and made.finish_reason == "stop"
        }
        if not cases:
            return generations
        objections: dict[Case, str | None] = {}
        # A validator may depend on more than the text, so a text that is new is judged anew.
        for case in {case for index, case in cases.items() if not generations[index].token_ids}:
            if (known := self._record(case[0]).objections.get(_digest(case[1]))) is not None:
                objections[case] = known or None
        left = [case for case in dict.fromkeys(cases.values()) if case not in objections]
        left.sort(key=lambda case: len(case[1]))  # the longest is taken first
        while left:
            if not is_blocking.get() and self._may_be_slow(left[-1]):
                objections |= await asyncio.to_thread(dict, self._judge_some(left, True))
                continue
            objections.update(self._judge_some(left, is_blocking.get()))
            if left and not is_blocking.get():
                await asyncio.sleep(0)
        reviewed = generations.copy()
        for index, case in cases.items():
            if (why := objections[case]) is not None:
                made = reviewed[index]
                reviewed[index] = dataclasses.replace(made, finish_reason="dead", why_dead=why)
        return reviewed

    def _judge_some(self, left: list[Case], may_wait: bool) -> Iterator[tuple[Case, str | None]]:
        """Take cases off the list for one turn, and give each with its objection."""
        end = time.monotonic() + _TURN
        while left and (start := time.monotonic()) < end:
            if not may_wait and self._may_be_slow(left[-1]):
                return
            grammar, text = case = left.pop()
            record = self._record(grammar)
            try:
                objection = grammar._objection(text)
            finally:
                record.debt = max(record.debt + time.monotonic() - start - _ALLOWANCE, 0)
            record.longest = max(record.longest, len(text))
            if len(record.objections) >= _MAX_REMEMBERED:
                record.objections.clear()
            record.objections[_digest(text)] = objection or ""
            yield case, objection

    def _may_be_slow(self, case: Case) -> bool:
        record = self._record(case[0])
        return record.debt > _MAX_DEBT or len(case[1]) > record.longest

    def _record(self, grammar: Grammar) -> _Record:
        return self._records.get(grammar) or self._records.setdefault(grammar, _Record())


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
