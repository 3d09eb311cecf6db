"""Small lm-eval tasks that need no download. The harness benchmark uses them too."""

import json
import random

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
