"""Time steps and JSON rollouts on a simulated GPU, against stock vLLM with async scheduling.

The device takes `--ms` for each forward pass, and no CPU. Use an idle machine.

It runs real vLLM with the model of `host`, and the baseline is its `AsyncLLM`. All draw at
temperature 1, after a shared prompt of 288 tokens unless stated. Draws get a new mask at each step,
and any resampling comes at every fifth. Contexts are lists, and the caller's appending is timed
too. "No overlap" is ours with `async_scheduling=False`.

A step is a run of 5 + `--steps` steps less a run of 5, over `--steps`. Cells are medians in
milliseconds, with the speed relative to stock vLLM in brackets. Rollouts are in tokens per second,
under the schema of `json`, with SmolLM2's first 2,048 tokens.

The simulation can't see:
- The device's own work. Every step costs the same, so guesses, block copies, attention over long
  contexts and a log-softmax over a real vocabulary are free.
- Transfers. 192 whole rows of 151,936 logprobs are 117 MB a step, to download and then copy.
- Model Runner V2 and CUDA graphs, which GPUs use, and whose host costs differ.
- Races, several workers, and waits that only a GPU has, such as for an upload.
"""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
from dataclasses import replace

from tokenizers import Tokenizer
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from .. import timed
from ..models import BARE, BARE_WORDS, RANDOM_MODELS, Plain, download_smollm, located
from ..report import print_table
from ..timed.traffic import Traffic
from .json import Bench
from .speed import Host, tolerance

SHORT = 5  # steps. Taking off such a run leaves out the intake of the prompts.
ENGINE = {"block_size": 32, "max_num_seqs": 256, "max_model_len": 8192}
GENERATION, LONG = Traffic("generate"), 6000
# By heading: the host, and its traffic.
ROWS = {
    "Stock vLLM": ("async", GENERATION),
    "`batch_generate`": ("ours", GENERATION),
    "Masked draws": ("ours", Traffic("draws")),
    "The same, seeded": ("ours", Traffic("draws", is_seeded=True)),
    "Masked draws, resampled": ("ours", Traffic("draws", resamples=True)),
    "Resampled and seeded": ("ours", Traffic("draws", resamples=True, is_seeded=True)),
    "Masked draws; the caller works half a step": ("ours", Traffic("draws", own_steps=0.5)),
    "Masked draws, all rejected": ("ours", Traffic("draws", rejects=True)),
    "Whole rows": ("ours", Traffic("rows")),
    "No overlap: `batch_generate`": ("serial", GENERATION),
    "No overlap: masked draws, all rejected": ("serial", Traffic("draws", rejects=True)),
    "No overlap: whole rows": ("serial", Traffic("rows")),
    "6,000 tokens: stock vLLM": ("async", replace(GENERATION, length=LONG)),
    "6,000 tokens: `batch_generate`": ("ours", replace(GENERATION, length=LONG)),
    "6,000 tokens: resampled draws": ("ours", Traffic("draws", LONG, resamples=True)),
}
ROLLOUTS = {"Ours": ("ours", "roll_out"), "Stock, llguidance": ("async", "roll_out")}


def add_arguments(parser):
    parser.add_argument("--ms", type=float, default=10, help="the device's time for a step")
    parser.add_argument("--sizes", nargs="*", type=int, default=[1, 32, 192])
    parser.add_argument("--rollouts", nargs="*", type=int, default=[1, 32])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=5)
    parser.set_defaults(backend="vllm", dtype="float32")


def step_milliseconds(host, traffic, steps, seeds):
    """The time of one step, and the last step's answers."""
    short, _ = host.call(("ask", replace(traffic, steps=SHORT, seed=next(seeds))))
    long, answers = host.call(("ask", replace(traffic, steps=SHORT + steps, seed=next(seeds))))
    return 1000 * (long - short) / steps, answers


def measure(hosts, plain, size, args, seeds):
    """Each row's median. Rows take turns, so that drift hits all alike."""
    times = {heading: [] for heading in ROWS}
    turns = list(itertools.product(range(args.repeats + 1), ROWS))  # the first warms up
    for repeat, heading in tqdm(turns, f"{size} contexts", leave=False):
        host, traffic = ROWS[heading]
        traffic = replace(traffic, size=size, vocabulary=plain.vocabulary)
        steps = args.steps if repeat else SHORT
        milliseconds, answers = step_milliseconds(hosts[host], traffic, steps, seeds)
        times[heading] += [milliseconds] if repeat else []
        for answer in answers if repeat == args.repeats else ():
            if not (error := plain.error(*answer)) <= tolerance(args.dtype):
                sys.exit(f"{heading} is off by {error} nats")
    if (fastest := min(map(max, times.values()))) < 0.9 * args.ms:  # in all of its repeats
        sys.exit(f"a step of {fastest:.1f} ms beats the device, so a wait has been missed")
    return {heading: statistics.median(each) for heading, each in times.items()}


def cells(medians):
    """A column of the table. Each stock row is the baseline of those below it."""
    for heading, milliseconds in medians.items():
        if ROWS[heading][0] == "async":
            stock = milliseconds
            yield f"{stock:.1f}"
        else:
            yield f"{milliseconds:.1f} ({stock / milliseconds:.2f})"


def time_steps(args):
    with located(BARE) as path, contextlib.ExitStack() as stack:
        plain, hosts, seeds = Plain(path), {}, itertools.count()
        for name in {host for host, _ in ROWS.values()}:
            hosts[name] = Host(name, path, args, ENGINE)
            stack.callback(hosts[name].close)
        columns = [list(cells(measure(hosts, plain, size, args, seeds))) for size in args.sizes]
    print_table(["Contexts", *map(str, args.sizes)], list(zip(ROWS, *columns, strict=True)))


def first_tokens_of_smollm(count):
    """SmolLM2's tokenizer, cut off after its earliest merges."""
    with open(os.path.join(download_smollm(), "tokenizer.json"), encoding="utf-8") as file:
        saved = json.load(file)
    model = saved["model"]
    vocab = model["vocab"] = {piece: i for piece, i in model["vocab"].items() if i < count}
    model["merges"] = [merge for merge in model["merges"] if merge.replace(" ", "") in vocab]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


@contextlib.contextmanager
def with_words(model):
    """The folder of a random model that has as many of SmolLM2's tokens as fit."""
    with located(model) as path:
        first_tokens_of_smollm(RANDOM_MODELS[model]["vocab_size"]).save_pretrained(path)
        yield path


def time_rollouts(args):
    with with_words(BARE_WORDS) as path, contextlib.ExitStack() as stack:
        bench = Bench(path, args, stack, ENGINE)
        rows = [[size, *bench.rollouts(ROLLOUTS, size)] for size in args.rollouts]
    print_table(["Rollouts", "Forced", *ROLLOUTS], rows)


def main(args):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(timed.environment(folder, args.ms))
        if args.sizes:
            time_steps(args)
        if args.rollouts:
            time_rollouts(args)
