"""The `sample` command."""

import argparse
import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from ._calls.validation import check_int
from ._smc.settings import Settings
from ._stdout import own_stdout
from .base import AsyncLM
from .grammar import Grammar
from .posterior import Posterior

_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("prompt", help="the text to continue")
    constraint = command.add_mutually_exclusive_group()
    constraint.add_argument(
        "--schema", help='a JSON schema, or a file that holds one; the separators are ", " and ": "'
    )
    constraint.add_argument(
        "--regex", help="a pattern, or a file that holds one; write --regex=-... for a leading dash"
    )
    constraint.add_argument("--grammar", metavar="FILE", help="a grammar in Lark or GBNF")
    command.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    command.add_argument("--max-tokens", type=int, default=128, metavar="N", help="by default 128")
    command.add_argument("--particles", type=int, default=32, metavar="N", help="by default 32")
    command.add_argument("--power", type=float, default=1.0, help="above 1 favours likely texts")
    command.add_argument("--seed", type=int, help="makes the result repeatable")
    command.add_argument("--json", action="store_true", help="print it as JSON, with null for -inf")


def sample(load: Callable[[], AsyncLM], args: argparse.Namespace) -> bool:
    """Print a prompt's posterior, and return whether it has any text."""
    # A mistake is reported before the model loads, which may take minutes.
    grammar = _grammar(args)
    check_int(args.max_tokens, "--max-tokens", 0)
    Settings.check(args.particles, None, args.power, 0, args.seed)
    with own_stdout(), load() as lm:
        posterior = lm.smc_sync(
            _encode(lm, args.prompt, args.chat),
            args.max_tokens,
            args.particles,
            grammar=grammar,
            power=args.power,
            seed=args.seed,
            progress=sys.stderr.isatty(),
        )
    if args.json:
        print(_to_json(posterior))
    if not posterior.probabilities:
        print(posterior, file=sys.stderr)
    elif not args.json:
        encoding = sys.stdout.encoding or "utf-8"
        print(str(posterior).encode(encoding, "backslashreplace").decode(encoding))
    return bool(posterior.probabilities)


def _grammar(args: argparse.Namespace) -> Grammar | None:
    if (schema := args.schema) is not None:
        # With free whitespace, one value's probability would be spread over many texts.
        text = schema if schema.lstrip().startswith("{") else _read(schema)
        return Grammar.json(text, separators=(", ", ": "))
    if (pattern := args.regex) is not None:
        is_file = os.path.exists(pattern) and not os.path.isdir(pattern)  # perhaps a pipe
        return Grammar.regex(_read(pattern).rstrip("\n") if is_file else pattern)
    if args.grammar is None:
        return None
    text, suffix = _read(args.grammar), Path(args.grammar).suffix.lower()
    is_gbnf = suffix == ".gbnf" or (suffix != ".lark" and _GBNF_RULE.search(text))
    return Grammar.gbnf(text) if is_gbnf else Grammar.lark(text)


def _read(name: str) -> str:
    """A file's text, with plain line ends and without a byte order mark."""
    try:
        text = Path(name).expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not in UTF-8 ({error}); save it as that") from None
    if "\0" in text:
        raise ValueError(f"{name} is not in UTF-8, as it has zero bytes; save it as that")
    return text


def _encode(lm: AsyncLM, prompt: str, is_chat: bool) -> list[int]:
    prompt.encode()  # bytes that the shell could not decode raise a `ValueError` that names them
    if not is_chat:
        return list(lm.tokenizer.encode(prompt))
    if not getattr(lm.tokenizer, "chat_template", True):  # mistral-common needs none
        raise ValueError("this model has no chat template; leave out --chat, or use a chat model")
    chat = [{"role": "user", "content": prompt}]
    return list(lm.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def _to_json(posterior: Posterior) -> str:
    """JSON has no -inf, so the log of no weight is null."""

    def finite(value: float) -> float | None:
        return value if value > -math.inf else None

    particles = [
        dataclasses.asdict(particle) | {"log_weight": finite(particle.log_weight)}
        for particle in posterior.particles
    ]
    return json.dumps(
        {
            "probabilities": posterior.probabilities,
            "log_evidence": finite(posterior.log_evidence),
            "ess": posterior.ess,
            "particles": particles,
        }
    )
