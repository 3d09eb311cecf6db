"""A program that compiles grammars on trial. It imports nothing of ours, so it starts at once.

Its arguments are the folder that holds llguidance, and a limit in CPU seconds. For each line of
input, a grammar, it prints a line of JSON: the error, or "". It exits when the limit is passed.
"""

import json
import os
import re
import sys
import threading
import time

TOO_SLOW = 3  # the exit status
_STACK_BYTES = 1 << 20  # less than an engine's threads have, so what passes here fits there


class _Bytes:
    """A tokenizer of single bytes, with any special tokens and ids that a grammar may name."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, lark: str) -> None:
        names = set(re.findall(r"<[^<>\s]{1,100}>", lark))
        self.tokens = [*(bytes([i]) for i in range(256)), b"<|none|>", *map(str.encode, names)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        ranges = "".join(re.findall(r"<\[[^<>]*\]>", lark))
        last_id = max(map(int, re.findall(r"[0-9]{1,6}", ranges)), default=0)
        self.tokens += [b""] * (last_id + 1 - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _report(source: str) -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

    lark = json.loads(source)["grammars"][0].get("lark_grammar", "")
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(lark)), slices=[])
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    matcher.consume_tokens(matcher.compute_ff_tokens()[:1])  # an endless forced text fails here
    print(json.dumps(matcher.get_error() or "; ".join(matcher.get_grammar_warnings())), flush=True)


def _serve(folder: str, seconds: str) -> None:
    sys.path.append(folder)
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda failure: os._exit(1)
    for line in sys.stdin.buffer:
        deadline = time.process_time() + float(seconds)
        thread = threading.Thread(target=_report, args=[line.decode()])
        thread.start()
        while thread.is_alive():
            if time.process_time() > deadline:
                os._exit(TOO_SLOW)
            thread.join(0.05)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
