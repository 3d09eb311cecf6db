"""A program that compiles grammars on trial. It imports nothing of ours, so it starts at once.

Its arguments are the folder that holds llguidance, and a limit in CPU seconds. For each line of
input, a grammar, it prints a line of JSON: the error, or "". It exits when the limit is passed.
"""

import json
import os
import sys
import threading
import time

TOO_SLOW = 3  # the exit status
_STACK_BYTES = 1 << 20  # less than an engine's threads have, so what passes here fits there


def _report(source: str) -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    limits = LLParserLimits(verbose_errors=False)
    error = "; ".join(LLMatcher.validate_grammar_with_warnings(source, limits=limits)[1])
    if not error:  # the lexer is built only for a tokenizer
        matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0, limits=limits)
        if "token" not in matcher.get_error().lower():  # only a model knows its special tokens
            matcher.compute_bitmask()
            error = matcher.get_error()
    print(json.dumps(error), flush=True)


def _serve(folder: str, seconds: str) -> None:
    sys.path.append(folder)
    threading.stack_size(_STACK_BYTES)
    for line in sys.stdin.buffer:
        deadline = time.process_time() + float(seconds)
        thread = threading.Thread(target=_report, args=[line.decode()])
        threading.excepthook = lambda failure: os._exit(1)
        thread.start()
        while thread.is_alive():
            if time.process_time() > deadline:
                os._exit(TOO_SLOW)
            thread.join(0.05)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
