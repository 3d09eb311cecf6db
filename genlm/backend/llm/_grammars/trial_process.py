"""A program that compiles grammars on trial. It imports nothing of ours, so it starts at once.

Its arguments are the folder that holds llguidance, and a JSON list of limits: CPU seconds, bytes of
memory, and llguidance's own. For each line of input, a grammar, it prints a line of JSON: the
error, or "". It exits when one of the first two limits is passed.
"""

import contextlib
import faulthandler
import functools
import itertools
import json
import os
import random
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

if sys.platform != "win32":
    import resource

# Its exit statuses. Rust aborts when it is refused memory.
TOO_SLOW = (10,) if sys.platform == "win32" else (10, -signal.SIGPROF)
TOO_LARGE = 11, -signal.SIGABRT
LIKELY_CAUSES = "the usual causes are a huge count or choice, and a rule without a base case"

_STACK_BYTES = 1 << 20  # less than an engine's threads have, so what passes here fits there
_MAX_FORCED = 1 << 18  # bytes in a row. An engine's other calls wait while it finds them.
_WALKS = 4, 4, 8, 32  # how many free bytes each one takes
_SEARCH_SECONDS = 0.2  # of CPU time, for the positions and for the grammar of `_rule_starts`
_END = 256  # a token
_ALLOWED = 200  # in llguidance's logit bias
_FORCED_TOKEN = re.compile(rb"\xff\[(\d+)\]|(.)", re.DOTALL)  # a special one, or a byte

_limits: dict[str, Any] = {}


class _Bytes:
    """A tokenizer of single bytes, with any special tokens and ids that a grammar may name."""

    bos_token_id = None
    eos_token_id = _END

    def __init__(self, names: frozenset[str], size: int) -> None:
        self.tokens = [*(bytes([i]) for i in range(256)), b"<|none|>", *map(str.encode, names)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.lru_cache(maxsize=4)
def _tokenizer(names: frozenset[str], size: int) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Bytes(names, size)), slices=[])


def _compile(tokenizer: Any, lark: str) -> Any:
    """As an engine does, which asks for forced bytes and spells them itself."""
    from llguidance import LLMatcher, LLParserLimits

    grammar = {"lark_grammar": lark + '\n%llguidance {"no_forcing": true}\n'}
    source = json.dumps({"grammars": [grammar]}, ensure_ascii=False)
    return LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**_limits))


def _error_in(source: bytes) -> str:
    try:
        (grammar,) = json.loads(source)["grammars"]
        lark = grammar["lark_grammar"]
        lark.encode()
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return "it is malformed"
    names = frozenset(re.findall(r"<(?!\[)[^<>\s]{1,100}>", lark))
    ranges = "".join(re.findall(r"<\[[^<>]*\]>", lark))
    last_id = max(map(int, re.findall(r"[0-9]{1,6}", ranges)), default=0)
    tokenizer = _tokenizer(names, 1 << last_id.bit_length())
    began = time.process_time()
    start = _compile(tokenizer, lark)
    is_quick = time.process_time() - began < _SEARCH_SECONDS
    first = start.deep_copy()
    first.compute_bitmask()
    if error := first.get_error() or "; ".join(first.get_grammar_warnings()):
        return error
    deadline = time.process_time() + 2 * _SEARCH_SECONDS
    rule_starts = _rule_starts(tokenizer, lark) if is_quick else ()
    for matcher in itertools.chain(_walks(start), rule_starts):
        if len(matcher.compute_ff_bytes()) > _MAX_FORCED:
            return f"it forces over {_MAX_FORCED:,} bytes in a row; {LIKELY_CAUSES}"
        if time.process_time() > deadline:
            break
    return ""


def _walks(start: Any) -> Iterator[Any]:
    """The positions on a few random walks. An error only ends its walk."""
    choose = random.Random(0).choice
    for length in _WALKS:
        matcher = start.deep_copy()
        for _ in range(length):
            yield matcher
            forced = _FORCED_TOKEN.findall(matcher.compute_ff_bytes())
            matcher.consume_tokens(
                [int(number) if number else ord(byte) for number, byte in forced]
            )
            flags = matcher.compute_logit_bias()
            allowed = list(itertools.compress(range(_END), flags))
            if (special := flags.find(_ALLOWED, _END + 1)) > 0:
                allowed.append(special)
            if not allowed:
                break
            matcher.consume_token(choose(allowed))


def _rule_starts(tokenizer: Any, lark: str) -> Iterator[Any]:
    """The position at the start of each rule, however deep in the grammar that is.

    It compiles a grammar in which each rule follows its own number, written in binary.
    """
    lark = re.sub(r"\bstart\b", "former_start", lark)
    rules = re.findall(r"(?m)^[ \t]*[?!]?(_?[a-z][\w-]*)[ \t]*(?:\[[^\n\]]*\])?:(?!:)", lark)
    if len(rules) < 2:
        return
    count, digits = len(rules), (len(rules) - 1).bit_length()
    for _ in range(digits):
        pairs = zip(rules[::2], [*rules[1::2], rules[-1]], strict=False)
        rules = [f'("0" {even} | "1" {odd})' for even, odd in pairs]
    start = _compile(tokenizer, f"start: {rules[0]}\n{lark}")
    for number in range(count):
        matcher = start.deep_copy()
        matcher.consume_tokens(list(f"{number:0{digits}b}".encode()))
        yield matcher


def _report(source: bytes) -> None:
    print(json.dumps(_error_in(source)), flush=True)


def _cap_memory(size: int) -> None:
    """Have the system refuse memory. Elsewhere than on Linux, `_peak_bytes` is all there is."""
    if sys.platform == "linux":
        for kind, cap in (resource.RLIMIT_DATA, size), (resource.RLIMIT_CORE, 0):
            with contextlib.suppress(ValueError, OSError):  # the limit is lower already
                resource.setrlimit(kind, (cap, cap))


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


def _set_alarm(seconds: float) -> None:
    """End the process past its time even while llguidance holds the GIL, as it does to force."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(5 * seconds, exit=True)  # it knows only wall time
    else:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _on_failure(failure: threading.ExceptHookArgs) -> None:
    os._exit(TOO_LARGE[0] if failure.exc_type is MemoryError else 1)


def _serve(folder: str, limits: str) -> None:
    seconds, size, llguidance_limits = json.loads(limits)
    _limits.update(llguidance_limits)
    sys.path.append(folder)
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = _on_failure
    _cap_memory(size)
    most_bytes = _peak_bytes() + size  # it may have inherited its parent's peak
    for line in sys.stdin.buffer:
        deadline = time.process_time() + seconds
        _set_alarm(seconds)
        thread = threading.Thread(target=_report, args=[line])
        thread.start()
        while thread.is_alive():
            if time.process_time() > deadline:
                os._exit(TOO_SLOW[0])
            if _peak_bytes() > most_bytes:
                os._exit(TOO_LARGE[0])
            thread.join(0.02)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
