"""The command line: `python -m genlm.backend check` and `python -m genlm.backend lm-eval`."""

import argparse
import json
import runpy
import sys

from .llm import BackendError, load_model_by_name
from .llm._check import check


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["lm-eval"]:
        _run_lm_eval(arguments[1:])
        return 0
    parser = argparse.ArgumentParser(prog="python -m genlm.backend")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("lm-eval", help="run lm-evaluation-harness, which then has --model genlm")
    checker = commands.add_parser("check", help="check a model's rows and speed on this machine")
    checker.add_argument("model", help="a name on the Hugging Face hub, a folder or a GGUF file")
    checker.add_argument("--backend", help="as for load_model_by_name")
    checker.add_argument("--opts", type=json.loads, metavar="JSON", help="its llm_opts")
    checker.add_argument("--length", type=int, default=300, help="of the contexts, in tokens")
    args = parser.parse_args(arguments)
    try:
        with load_model_by_name(args.model, args.backend, args.opts) as lm:
            return 0 if check(lm, args.length, print) else 1
    except (BackendError, OSError, TypeError, ValueError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2


def _run_lm_eval(arguments: list[str]) -> None:
    """Its own command finds no model from outside its package."""
    from . import harness  # noqa: F401

    sys.argv = ["lm-eval", *arguments]
    runpy.run_module("lm_eval", run_name="__main__")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
