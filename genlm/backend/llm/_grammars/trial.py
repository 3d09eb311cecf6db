"""Compiles each new grammar on trial in a child process, before any engine gets it.

llguidance's own limits are not enough. A grammar of a few lines can take it minutes and gigabytes,
or overflow its stack, and no thread can be stopped or survive that.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import llguidance

from . import trial_process
from .cursor import NO_TOKEN_FITS, tidy
from .limits import LIMITS

MAX_BYTES = 1 << 20  # of what a user makes a grammar from
MAX_SOURCE_BYTES = 8 << 20  # of what that is compiled to
_LARK_SOURCE = b'{"grammars": [{"lark_grammar": '
_CPU_SECONDS, _MEMORY_BYTES = 2, 512 << 20
_MAX_PASSED = 1 << 12
_IDLE_SECONDS = 1.0  # a child is kept for this long, so that a loop over grammars starts only one


class _Child:
    def __init__(self) -> None:
        folder = Path(llguidance.__file__).parents[1]
        limits = json.dumps([_CPU_SECONDS, _MEMORY_BYTES, LIMITS | {"verbose_errors": False}])
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", trial_process.__file__, folder, limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a terminal's Ctrl-C is for the parent
        )
        self._last_used = time.monotonic()
        threading.Thread(target=self._end_when_idle, name="genlm-trial", daemon=True).start()

    def error_in(self, source: bytes) -> str:
        """Try a grammar. Only the thread that took this child from `_idle` may call this."""
        process, line = self._process, b""
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):  # it has ended
            process.stdin.write(source + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
        if line.endswith(b"\n"):
            return json.loads(line)
        if (status := process.wait()) in trial_process.TOO_SLOW + trial_process.TOO_LARGE:
            is_slow = status in trial_process.TOO_SLOW
            limit = f"{_CPU_SECONDS} s of CPU time" if is_slow else f"{_MEMORY_BYTES >> 20} MiB"
            return f"it takes more than {limit} to compile; {trial_process.LIKELY_CAUSES}"
        return f"it crashes the compiler (status {status}), as a grammar that is too deep does"

    def kill(self) -> None:
        self._process.kill()

    def release(self, may_be_reused: bool) -> None:
        if may_be_reused and self._process.poll() is None:
            self._last_used = time.monotonic()
            _idle.append(self)
        else:
            with contextlib.suppress(OSError), self._process:
                self.kill()

    def _end_when_idle(self) -> None:
        while self._process.returncode is None:
            time.sleep(_IDLE_SECONDS / 4)
            if time.monotonic() - self._last_used > _IDLE_SECONDS:
                with contextlib.suppress(ValueError):  # it is in use
                    _idle.remove(self)
                    self.release(may_be_reused=False)


_idle: list[_Child] = []
_passed: set[bytes] = set()  # the digests of sources
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


class Trial:
    """The trial of one source, which may be any bytes. Another thread may cancel it."""

    def __init__(self, source: bytes) -> None:
        self._source = source
        self._child: _Child | None = None
        self._is_cancelled = False
        self._lock = threading.Lock()  # over those two

    def run(self) -> None:
        """Raise `ValueError` unless llguidance can use the source within the limits."""
        source = self._source
        if len(source) > MAX_SOURCE_BYTES:
            raise ValueError(
                f"the grammar is too large: it compiles to {len(source):,} bytes, "
                f"over {MAX_SOURCE_BYTES:,}"
            )
        if b"\n" in source or not source.startswith(_LARK_SOURCE):
            raise ValueError("the grammar is malformed")
        if (digest := hashlib.sha256(source).digest()) in _passed:
            return
        if error := self._ask_a_child():
            why = "no text matches it" if NO_TOKEN_FITS in error else tidy(error)
            raise ValueError(f"the grammar cannot be used: {why}")
        if len(_passed) >= _MAX_PASSED:
            _passed.clear()
        _passed.add(digest)

    def cancel(self) -> None:
        """Make `run` end at once. Its outcome then means nothing."""
        with self._lock:
            self._is_cancelled = True
            if self._child is not None:
                self._child.kill()

    def _ask_a_child(self) -> str:
        try:
            child = _idle.pop()
        except IndexError:
            child = _Child()
        error = None
        try:
            with self._lock:
                self._child = child
            error = (
                "its trial was cancelled" if self._is_cancelled else child.error_in(self._source)
            )
            return error
        finally:
            with self._lock:
                self._child = None
            child.release(may_be_reused=error is not None and not self._is_cancelled)


def check_source(source: bytes) -> None:
    """Raise `ValueError` unless llguidance can use this line of JSON within the limits."""
    Trial(source).run()
