"""Run a benchmark. With no command it is `speed`. `COMMAND --help` gives a command's method."""

import argparse
import importlib
import sys
import textwrap

COMMANDS = {
    "speed": "samplers' workloads against stock vLLM and the other baselines",
    "host": "the milliseconds of a step whose model costs nothing, by width and length",
    "timed": "steps and JSON rollouts on a simulated GPU, against stock vLLM",
    "json": "generation under a grammar, against stock vLLM",
    "smc": "`lm.smc` on a simulated GPU, against stock vLLM's decoding",
    "smc-control": "whole SMC runs on a real model, against genlm-control",
    "smc-error": "the error of a posterior against its cost, beside genlm-control and masking",
    "served": "a population through `serve`, against one in the model's own process",
    "llama": "the llama.cpp and transformers backends against llama.cpp driven by hand",
    "harness": "lm-eval with our model and with its own",
    "trie": "building a byte trie and reducing weights with it",
    "capture": "what a vLLM worker does with a step's logits, on any device",
    "step-profile": "where a step's time goes on vLLM",
    "transformers-step": "where a step's time goes on transformers",
    "memory": "the memory of a vLLM engine's processes",
    "kv-memory": "the transformers backend's KV memory",
    "precision": "the error of a narrow dtype's rows",
}


def main(arguments):
    if not arguments or (arguments[0].startswith("--") and arguments[0] != "--help"):
        arguments = ["speed", *arguments]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        options = commands.add_parser(name, help=summary)
        if name == arguments[0]:  # the others may import packages that are not installed
            command = importlib.import_module(f"benchmarks.commands.{name.replace('-', '_')}")
            options.description = command.__doc__
            options.formatter_class = argparse.RawDescriptionHelpFormatter
            command.add_arguments(options)
            defaults = (f"{key}={value!r}" for key, value in vars(options.parse_args([])).items())
            options.epilog = textwrap.fill(f"defaults: {', '.join(defaults)}", 100)
    args = parser.parse_args(arguments)
    command.main(args)


if __name__ == "__main__":
    main(sys.argv[1:])
