"""lm-eval on a multiple-choice task with a shared 5-shot prompt: our model and its `hf`."""

import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..models import located

THINGS = ("apples", "old coins", "red stamps", "marbles", "paper boats", "library books")


def write_tasks(folder, count):
    """Made-up sums, as the tasks `choice`, `perplexity` and `completion`."""
    rng, docs = random.Random(0), []
    for _ in range(5 + count):
        a, b, thing = rng.randint(2, 60), rng.randint(2, 30), rng.choice(THINGS)
        question = f"A child has {a} {thing} and finds {b} more. How many does the child have now?"
        choices = [f"There are {a + b + miss} {thing}." for miss in rng.sample(range(4), 4)]
        label = choices.index(f"There are {a + b} {thing}.")
        docs.append(
            {"question": question, "choices": choices, "label": label, "text": question * 9}
        )
    files = {"train": docs[:5], "test": docs[5:]}
    for split, some in files.items():
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, some)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {split: str(folder / f"{split}.jsonl") for split in files},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "fewshot_split": "train",
            "fewshot_config": {"sampler": "first_n"},
            "num_fewshot": 5,
            "metric_list": [{"metric": "acc"}],
        },
        "perplexity": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
        "completion": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[label]}}",
            "generation_kwargs": {"until": ["\n", "e "], "do_sample": False, "max_gen_toks": 12},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def evaluate(model, folder, tasks, **options):
    """Each task's responses, in order."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    results = simple_evaluate(
        model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
    )
    return {task: [s["filtered_resps"] for s in results["samples"][task]] for task in tasks}


def timed(path, folder, backend, batch_size):
    """Seconds for the task, after a warm-up on one of its questions, and its log-likelihoods."""
    from lm_eval.models.huggingface import HFLM

    from genlm.backend.harness import HarnessLM

    if backend:
        model = HarnessLM(path, backend, dtype="float32")
    else:
        model = HFLM(path, dtype="float32", device="cpu", batch_size=batch_size)
    evaluate(model, folder, ["choice"], limit=1)
    if backend:
        model.lm.clear_cache()
        model.lm.next_token_logprobs_sync([0])
    start = time.perf_counter()
    responses = evaluate(model, folder, ["choice"])["choice"]
    return time.perf_counter() - start, [value for doc in responses for value, _ in doc]


def add_arguments(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--backends", nargs="+", default=["hf"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--questions", type=int, default=16)


def main(args):
    def apart(*arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(timed, path, Path(folder), *arguments).result()

    with located(args.model) as path, tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder), args.questions)
        (best, expected), size = min((apart(None, size), size) for size in args.batch_sizes)
        print("| Model | Seconds | Speed | Largest difference, nats |\n|---|--:|--:|--:|")
        print(f"| Its `hf`, at its best batch size ({size}) | {best:.1f} | 1 | |")
        for backend in args.backends:
            seconds, values = apart(backend, None)
            error = max(abs(a - b) for a, b in zip(values, expected, strict=True))
            speed = best / seconds
            print(f"| Ours, `backend={backend}` | {seconds:.1f} | {speed:.1f} | {error:.0e} |")
            if not error <= 1e-2:
                sys.exit("the log-likelihoods differ")
