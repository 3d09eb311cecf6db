"""Compiles each new grammar on trial in a child process, before any engine gets it.

llguidance's own limits are not enough. A schema of a few lines can take it minutes and gigabytes,
or overflow its stack, and no thread can be stopped or survive that.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import llguidance

from . import trial_process
from .matcher import JSON_SOURCE, NO_TOKEN_FITS, tidy

MAX_BYTES = 1 << 20
_LARK_SOURCE = b'{"grammars": [{"lark_grammar": '
_CPU_SECONDS = 2
_IDLE_SECONDS = 1.0  # a child is kept for this long, so that a loop over grammars starts only one
_PLAINER = {
    NO_TOKEN_FITS: "no text matches it",
    "Enable 'coerce_one_of'": "oneOf is enforced only if its schemas plainly differ; use anyOf",
}


class _Child:
    def __init__(self) -> None:
        folder = Path(llguidance.__file__).parents[1]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", trial_process.__file__, folder, str(_CPU_SECONDS)],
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
        try:
            process.stdin.write(source + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
        except BaseException:
            self._end()
            raise
        if not line:
            status = process.wait()
            self._end()
            if status == trial_process.TOO_SLOW:
                return f"it takes more than {_CPU_SECONDS} s to compile"
            return f"it crashes the compiler (status {status}), as a grammar that is too deep does"
        self._last_used = time.monotonic()
        _idle.append(self)
        return json.loads(line)

    def _end_when_idle(self) -> None:
        while self._process.returncode is None:
            time.sleep(_IDLE_SECONDS / 4)
            if time.monotonic() - self._last_used > _IDLE_SECONDS:
                with contextlib.suppress(ValueError):  # it is in use
                    _idle.remove(self)
                    self._end()

    def _end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


_idle: list[_Child] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def check_foreign_source(source: bytes) -> None:
    """`check_source`, for bytes from another process, which may not be a `Grammar`'s at all."""
    if b"\n" in source or not source.startswith((JSON_SOURCE, _LARK_SOURCE)):
        raise ValueError("the grammar is malformed")
    check_source(source)


@functools.lru_cache(maxsize=64)
def check_source(source: bytes) -> None:
    """Raise `ValueError` unless llguidance can compile this line of JSON within the limits."""
    if len(source) > MAX_BYTES:
        raise ValueError(f"the grammar is too large: {len(source):,} bytes, over {MAX_BYTES:,}")
    try:
        child = _idle.pop()
    except IndexError:
        child = _Child()
    if error := child.error_in(source):
        why = next((ours for sign, ours in _PLAINER.items() if sign in error), tidy(error))
        raise ValueError(f"the grammar cannot be used: {why}")
