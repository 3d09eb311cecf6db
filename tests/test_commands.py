"""`python -m genlm.backend`, and our models in lm-evaluation-harness."""

import json
import logging
import re
import subprocess
import sys

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.loggers import EvaluationTracker
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._index import TaskIndex
from transformers import MixtralConfig, MixtralForCausalLM

from genlm.backend.__main__ import main
from genlm.backend.harness import HarnessLM
from genlm.backend.llm._check import check
from genlm.backend.llm._local.kv.packed import PackedStrategy

from .support import PYTHIA, TOLERANCE, load, make_tokenizer, pinned, save_adapter, save_tiny_model
from .support.backends import with_weights
from .support.gguf_writer import write_gguf
from .support.harness_tasks import evaluate, write_tasks
from .support.internals import runner_of
from .support.serving import serving

TASKS = ["choice", "perplexity", "completion"]
TEMPLATE = "{% for m in messages %}<{{m.role}}>{{m.content}}\n{% endfor %}<assistant>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tasks")
    write_tasks(path, 4)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """lm-eval's `hf` would count padding logits, so this has none."""
    path, tokenizer = (
        save_tiny_model(tmp_path_factory.mktemp("chat"), vocab_size=500),
        make_tokenizer(),
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    return path


def assert_same(ours, theirs):
    assert ours["completion"] == theirs["completion"]
    assert any(text for (text,) in ours["completion"])
    assert ours["perplexity"] == [pytest.approx(doc, rel=1e-5) for doc in theirs["perplexity"]]
    for a, b in zip(ours["choice"], theirs["choice"], strict=True):
        assert [(pytest.approx(value, abs=TOLERANCE), greedy) for value, greedy in a] == b


@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True}])
def test_results_are_those_of_lm_evals_own_model(model, folder, options, capsys):
    """The prompts and the texts for perplexity are all longer than `max_length`."""
    ours = evaluate(
        HarnessLM(model, "hf", max_length=100, dtype="float32"), folder, TASKS, **options
    )
    bars = capsys.readouterr().err
    assert "16/16" in bars and "Running generate_until requests: 100%" in bars
    assert_same(ours, evaluate(HFLM(model, max_length=100, device="cpu"), folder, TASKS, **options))


def test_an_adapter_and_greedy_continuations(model, tmp_path):
    oracle, harness = save_adapter(model, tmp_path, 0), HarnessLM(model, "hf", peft=str(tmp_path))
    best, second = oracle.row([5, 6]).topk(2).indices.tolist()
    results = harness._loglikelihood_tokens([(None, [5, 6], [best]), (None, [5, 6], [second])])
    assert [greedy for _, greedy in results] == [True, False]
    assert results[0][0] == pytest.approx(oracle.row([5, 6])[best].item(), abs=TOLERANCE)
    with pytest.raises(ValueError, match="'num_beams' is not supported"):
        harness.generate_until([Instance("generate_until", {}, ("a", {"num_beams": 4}), 0)])


@with_weights
@pytest.mark.slow
def test_every_backend_gives_the_same_results(lm, shared, folder):
    ours, theirs = (
        evaluate(HarnessLM(each, max_length=300), folder, TASKS) for each in (lm, shared("custom"))
    )
    assert_same(ours, theirs)
    recorded = HarnessLM(lm).get_model_info()
    assert (recorded["model_device"], recorded["model_dtype"]) == ("cpu", "torch.float32")


@pytest.mark.slow
def test_the_command_passes_its_flags_to_lm_eval(model, folder, tmp_path):
    flags = f"--model genlm --model_args pretrained={model},backend=hf,dtype=half"
    flags += " --tasks choice --limit 2"
    paths = ["--include_path", folder, "--output_path", tmp_path]
    subprocess.run(
        [sys.executable, "-m", "genlm.backend", "lm-eval", *flags.split(), *paths], check=True
    )
    (file,) = tmp_path.rglob("results*.json")
    results = json.loads(file.read_text())
    assert results["n-samples"]["choice"]["effective"] == 2
    assert (results["config"]["device"], results["config"]["model_dtype"]) == (
        "cpu",
        "torch.float16",
    )


@pytest.mark.parametrize("road", ["string", "dict", "flags", "config"])
def test_lm_eval_records_no_token(shared, folder, tmp_path, road, capsys, caplog, monkeypatch):
    secret = "chat0secret"  # lm-eval warns of arguments with "chat" in them, and quotes them
    token = f"a,{secret}" if road in ("dict", "config") else secret
    index = TaskIndex.build
    monkeypatch.setattr(TaskIndex, "build", staticmethod(lambda *_, **__: index([folder])))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # which is slow
    monkeypatch.setattr("lm_eval.simple_evaluate", simple_evaluate)  # the command replaces it
    monkeypatch.setattr("lm_eval.utils.setup_logging", lambda: None)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    caplog.set_level(logging.INFO, "lm_eval")
    out, config = tmp_path / "out", tmp_path / "config.yaml"
    with serving(shared("mock"), f"ws://127.0.0.1:0/?token={token}") as server:
        address = server.address.replace("%2C", ",")
        string, given = f"pretrained={address},max_length=50", {"pretrained": address}
        if road in ("string", "dict"):
            tracker = EvaluationTracker(output_path=str(out))
            arguments = string if road == "string" else given
            results = simple_evaluate(
                "genlm", arguments, tasks=["choice"], evaluation_tracker=tracker, bootstrap_iters=0
            )
            tracker.save_results_aggregated(results)
            assert given == {"pretrained": address}
        else:
            config.write_text(json.dumps({"model_args": given}))
            flags = ["--model_args", string] if road == "flags" else ["--config", str(config)]
            flags += ["--model", "genlm", "--tasks", "choice", "--output_path", str(out)]
            assert main(["lm-eval", *flags]) == 0
    (file,) = out.rglob("results*.json")
    for record in file.read_text(), caplog.text:
        assert server.address.partition("?")[0] in record and secret not in record
    assert secret not in f"{file} {capsys.readouterr()} {sys.argv}"


@with_weights
def test_the_check_passes_a_sound_model(lm, backend):
    lines = []
    assert check(lm, 100, lines.append)
    report = "\n".join(lines)
    assert f"backend    {backend.replace('remote', 'hf')}, on " in report
    assert "1.00 tokens per distinct context, in 1.00 passes" in report


def test_the_check_fails_on_a_fault_that_starting_up_does_not_reach(
    tiny_model, monkeypatch, capsys
):
    arguments = ["check", tiny_model, "--backend", "hf", "--opts", '{"cache_size": 9}']
    assert main(arguments) == 0
    assert re.search(r"torch \d.*all rows are right", capsys.readouterr().out, re.DOTALL)
    pack = PackedStrategy._pack

    def misplace_late_steps(self, *args):
        packed, wanted = pack(self, *args)
        if packed.positions.min() > 200:
            packed.positions = packed.positions - 1
        return packed, wanted

    monkeypatch.setattr(PackedStrategy, "_pack", misplace_late_steps)
    assert main(arguments) == 1
    assert capsys.readouterr().out.count("  WRONG") == 2 * 5  # it is tried again on other text
    assert main(["check", "./nowhere"]) == 2


@pytest.fixture(scope="module")
def touchy_model(tmp_path_factory):
    """A wrong context moves its rows by several nats, as it does a real model's."""
    return save_tiny_model(tmp_path_factory.mktemp("touchy"), initializer_range=0.6)


@pytest.mark.parametrize("also_recomputed", [False, True])
def test_the_check_fails_on_a_small_fault_in_float32(touchy_model, monkeypatch, also_recomputed):
    """Noise in the reference too must not pass for the model's own rounding."""
    with load(touchy_model, "hf", {}) as lm:
        assert check(lm, 40, print)
        forward, generator = runner_of(lm).forward, torch.Generator().manual_seed(0)

        def add_noise(jobs, pieces):
            size = 0.01 * (also_recomputed or not jobs[0].isolated)
            for logits, *rest in forward(jobs, pieces):
                yield logits + size * torch.randn(logits.shape, generator=generator), *rest

        monkeypatch.setattr(runner_of(lm), "forward", add_noise)
        assert not check(lm, 40, print)


@pytest.mark.parametrize("kind", ["bfloat16", "experts", "Q4_0", "pythia"])
@pytest.mark.slow
def test_the_check_raises_no_false_alarm_where_a_model_rounds_more(kind, tiny_model, tmp_path):
    name, backend, options = tiny_model, "hf", {"hf_opts": {"dtype": "bfloat16"}}
    if kind == "experts":
        name = save_tiny_model(tmp_path, MixtralForCausalLM, MixtralConfig)
    elif kind == "Q4_0":
        name, backend, options = str(write_gguf(name, tmp_path / "q.gguf", kind)), "llama_cpp", {}
    elif kind == "pythia":  # in float32, with logits near 1,000
        name, options = pinned(PYTHIA), {}
    with load(name, backend, options) as lm:
        assert check(lm, 100, print)
