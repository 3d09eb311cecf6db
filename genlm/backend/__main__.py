"""The command line: `python -m genlm.backend COMMAND`."""

import argparse
import contextlib
import functools
import json
import runpy
import signal
import sys

from .llm import BackendError, load_model_by_name
from .llm._check import check
from .llm._sampling import add_arguments, sample
from .llm._serving import serve
from .llm.vllm._caller.joining import join

_DETAILS = {
    "sample": "It exits with 1 if no particle has weight, and with 2 for bad input or a model that "
    "can't be run. The model may also be a server's address.",
    "check": "It compares forks, backtracks, scores, generation and draws with recomputation on "
    "the same engine. So it can't show where an engine implements a model otherwise than "
    "transformers. It exits with 1 if a row is wrong, and with 2 if the model can't be run.",
    "serve": "When it is ready, its first line of output is the address. Clients need the token in "
    "GENLM_TOKEN, or if that is not set, the one in the address. It exits with 0 on SIGTERM or "
    "Ctrl-C, and with 2 if it can't start or its engine dies.",
    "join": "Every host needs the same GENLM_TOKEN, options, package versions and weights, so give "
    "all a folder, or all a hub name. They wait for each other for the option join_timeout, by "
    "default 600 s. It exits with 0 when the first host ends, and with 2 if the engine fails.",
}


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["lm-eval"]:
        _run_lm_eval(arguments[1:])
        return 0
    parser = argparse.ArgumentParser(prog="python -m genlm.backend")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("lm-eval", help="run lm-evaluation-harness, which then has --model genlm")
    add_arguments(_add_command(commands, "sample", "print the posterior of a prompt, by SMC"))
    checker = _add_command(commands, "check", "check a model's rows and speed on this machine")
    checker.add_argument("--length", type=int, default=300, help="of the contexts, in tokens")
    server = _add_command(commands, "serve", "share a model with other processes and hosts")
    server.add_argument(
        "--listen",
        default="127.0.0.1:0",
        metavar="ADDRESS",
        help="HOST:PORT, wss://HOST:PORT or unix:///PATH; by default a free port on loopback",
    )
    server.add_argument(
        "--allow-updates",
        action="store_true",
        help="let clients add adapters, change the weights and clear the caches",
    )
    server.add_argument("--cert", metavar="FILE", help="a PEM certificate chain, for TLS")
    server.add_argument("--key", metavar="FILE", help="its private key, if that is not in it")
    server.add_argument(
        "--allow-unencrypted",
        action="store_true",
        help="listen beyond loopback without TLS, where the network can read the token and traffic",
    )
    joiner = _add_command(commands, "join", "be a further host of another host's vLLM engine")
    joiner.add_argument("--rank", type=int, required=True, help="1 for the second host, and so on")
    args = parser.parse_args(arguments)
    load = functools.partial(load_model_by_name, args.model, args.backend, args.opts)
    try:
        if args.command == "sample":
            return 0 if sample(load, args) else 1
        if args.command == "serve":
            serve(
                load,
                args.opts,
                args.listen,
                allow_updates=args.allow_updates,
                allow_unencrypted=args.allow_unencrypted,
                cert=args.cert,
                key=args.key,
            )
            return 0
        if args.command == "join":
            _join(args.model, args.opts or {}, args.rank)
            return 0
        with load() as lm:
            return 0 if check(lm, args.length, print) else 1
    except (BackendError, OSError, TypeError, ValueError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2


def _join(model: str, opts: dict[str, object], rank: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        join(model, opts, rank)


def _add_command(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]", name: str, summary: str
) -> argparse.ArgumentParser:
    """Add a command that loads a model."""
    description = f"{summary[0].upper()}{summary[1:]}. {_DETAILS[name]}"
    command = commands.add_parser(name, help=summary, description=description)
    command.add_argument("model", help="a name on the Hugging Face hub, a folder or a GGUF file")
    command.add_argument("--backend", help="as for load_model_by_name")
    command.add_argument("--opts", type=json.loads, metavar="JSON", help="its llm_opts")
    return command


def _run_lm_eval(arguments: list[str]) -> None:
    """Its own command finds no model from outside its package."""
    from . import harness  # noqa: F401, I001 - first, since it names the extra that is missing

    import lm_eval

    evaluate = lm_eval.simple_evaluate

    def evaluate_and_note_device(*args: object, **kwargs: object) -> object:
        """lm-eval records its `--device`, which is `cuda:0` by default and which we ignore."""
        results = evaluate(*args, **kwargs)
        if results and "model_device" in (config := results["config"]):
            config["device"] = config["model_device"]
        return results

    lm_eval.simple_evaluate = evaluate_and_note_device
    sys.argv = ["lm-eval", *arguments]
    runpy.run_module("lm_eval", run_name="__main__")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
