"""`update_weights` on each backend, on engines of their own."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import GenerationConfig, MixtralConfig, MixtralForCausalLM

from genlm.backend import load_model_by_name
from genlm.backend.llm import EngineDeadError
from genlm.backend.llm.vllm import _tensor_pieces as tensor_pieces
from genlm.backend.llm.vllm._caller import weights as vllm_weights

from ..support import (
    Oracle,
    assert_close,
    counted,
    load_plain,
    save_adapter,
    save_tiny_model,
    tokens,
)
from ..support.backends import OPTIONS
from ..support.internals import audit, engine_of, on_workers
from ..support.updates import exercise_updates, perturbed

Q = "model.layers.0.self_attn.q_proj.weight"
NORM = "model.norm.weight"
FAULTS = {"worker_extension_cls": "tests.plugins.reload_faults.Faults"}
BACKENDS = ["hf", "mlx", pytest.param("vllm", marks=pytest.mark.equivalence)]


def load(folder, backend, **engine_opts):
    options = {key: value | FAULTS | engine_opts for key, value in OPTIONS[backend].items()}
    return load_model_by_name(folder, backend, options if backend == "vllm" else OPTIONS[backend])


def with_config(folder, path, **changes):
    shutil.copytree(folder, path)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | changes))
    return path


def assert_serves(lm, model, context):
    for each in (context, [*context, 1], [*context, 2]):
        assert_close(lm.next_token_logprobs_sync(each), Oracle(model).row(each))


def assert_refusals(lm, folder, tmp_path):
    weights = dict(perturbed(load_plain(folder)).named_parameters())
    rope = {"rope_type": "default", "rope_theta": 500.0}
    cut_short = with_config(folder, tmp_path / "cut")
    (cut_short / "model.safetensors").write_bytes(
        Path(folder, "model.safetensors").read_bytes()[:-9]
    )

    def save(name, **config):
        return save_tiny_model(tmp_path / name, **{"tie_word_embeddings": True} | config)

    def failing():
        yield from weights.items()
        raise ValueError("the trainer's own")

    for source, message in [
        (tmp_path / "nowhere", "does not exist"),
        (tmp_path / "adapter", "add_new_lora"),
        (tmp_path, "has no model.safetensors"),
        (cut_short, "could not read"),
        (save("wide", intermediate_size=64), "shape"),
        (save("deep", num_hidden_layers=3), "layers.2"),
        (save("flat", num_hidden_layers=1), "is missing"),
        (save("untied", tie_word_embeddings=False), "ties"),
        (with_config(folder, tmp_path / "rope", rope_parameters=rope), "rope_theta.: 500"),
        (with_config(folder, tmp_path / "eps", rms_norm_eps=0.1), "rms_norm_eps=0.1"),
        (with_config(folder, tmp_path / "gemma", model_type="gemma"), "model_type='gemma'"),
        (with_config(folder, tmp_path / "fp8", quantization_config={"bits": 8}), "quantised"),
        (weights | {"model.nothing.weight": weights[Q]}, "no weight named 'model.nothing"),
        (weights | {Q: weights[Q][:3]}, r"has shape \(3, 64\)"),
        (weights | {Q: weights[Q] * torch.nan}, "NaN"),
        (weights | {Q: weights[Q].double() * 1e60}, "infinite in torch.float32"),
        (weights | {Q: weights[Q].to(torch.float8_e4m3fn)}, "dequantise"),
        (weights | {"lm_head.weight": torch.zeros(512, 64)}, "ties"),
        (weights | {f"module.{Q}": weights[Q]}, "given twice"),
        (failing(), "the trainer's own"),
        ([], "no weights were given"),
    ]:
        with pytest.raises(ValueError, match=message):
            lm.update_weights(source)


def message_sizes(lm, monkeypatch):
    """Make messages to the workers small. The list gains the bytes of tensors in each."""
    sizes, original = [], engine_of(lm).on_workers

    def measured(method, *args):
        if method == "genlm_receive":
            sizes.append(sum(len(piece[-1]) for piece in args[1]))
        return original(method, *args)

    monkeypatch.setattr(tensor_pieces, "MESSAGE_BYTES", 10_000)
    monkeypatch.setattr(engine_of(lm), "on_workers", measured)
    return sizes


def through_one_buffer(model):
    buffer = torch.empty(max(weight.numel() for weight in model.parameters()))
    for name, weight in model.named_parameters():
        yield name, buffer[: weight.numel()].view_as(weight).copy_(weight.detach())
    buffer.zero_()


@pytest.mark.parametrize("name", BACKENDS)
async def test_a_tied_model(name, tmp_path, rng, monkeypatch):
    first, second = (
        save_tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=True)
        for seed in range(2)
    )
    GenerationConfig(eos_token_id=[7, 8]).save_pretrained(first)
    old, new, context = load_plain(first), load_plain(second), tokens(rng, 40)
    with load(first, name) as lm:
        for token, reason in ((0, "stop"), (8, "stop"), (9, "length")):
            assert (await lm.generate(context, 2, allowed=[token])).finish_reason == reason
        save_adapter(first, tmp_path / "adapter", seed=0)
        sizes = message_sizes(lm, monkeypatch) if name == "vllm" else None
        lm.add_new_lora(tmp_path / "adapter", "a")
        assert sizes in (None, [10_000, 10_000, 8_672])
        assert_refusals(lm, first, tmp_path)
        lm.clear_cache()
        assert_serves(lm, old, context)

        # As a trainer leaves a folder: with other files, and settings that change no row.
        trained = with_config(
            second, tmp_path / "trained", use_cache=False, attention_dropout=0.1, trainer_note=1
        )
        save_file({"v_head.summary.weight": torch.ones(1, 64)}, trained / "value.safetensors")
        # Neither of these has reached the engine yet, and one takes many passes.
        early = asyncio.create_task(lm.next_token_logprobs([*context, 3]))
        rollout = asyncio.create_task(lm.generate(context, 5, stop_ids=[]))
        await asyncio.sleep(0)
        lm.update_weights(trained)
        assert_serves(lm, new, context)
        assert_close(await early, Oracle(old).row([*context, 3]))
        generation = await rollout
        assert_close(generation.logprobs, Oracle(old).score(context, generation.token_ids))
        adapted = save_adapter(second, tmp_path / "again", seed=0)
        assert_close(await lm.next_token_logprobs(context, "a"), adapted.row(context))

        for folder in (first, trained):  # no later update needs either
            shutil.rmtree(folder)
        for key in (Q, NORM, "lm_head.weight"):  # a part of a fused layer, then on top of that
            new.get_parameter(key).data *= -0.5
            lm.update_weights([(key, new.get_parameter(key))])
            assert_serves(lm, new, context)

        lm.update_weights(through_one_buffer(old))
        assert_serves(lm, old, context)
        new.bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="50KB")
        lm.update_weights(tmp_path / "shards")
        assert_serves(lm, load_plain(tmp_path / "shards"), context)
        audit(lm)
        if name == "vllm":
            assert_faults_are_noticed(lm, load_plain(tmp_path / "shards"), old, context)


def assert_faults_are_noticed(lm, served, other, context):
    on_workers(lm, "derive_a_tensor")
    for model in (other, served):
        lm.update_weights(model.state_dict())
        assert on_workers(lm, "derived_value") == [2 * model.lm_head.weight[3, 5].item()]
    lm.next_token_logprobs_sync(context)
    on_workers(lm, "plant", "no room")
    with pytest.raises(ValueError, match="no room"):
        lm.update_weights(other.state_dict())
    with counted(lm) as used:
        assert_serves(lm, served, context)
    assert used.tokens_computed == len(context) + 2  # vLLM may have borrowed the KV's memory
    on_workers(lm, "plant", "lost weight")
    with pytest.raises(RuntimeError, match=r"o_proj\.weight' did not reach its layer"):
        lm._prepare_update({Q: served.get_parameter(Q)})()  # which spares the engine
    on_workers(lm, "plant", "stale head")
    with pytest.raises(EngineDeadError, match="does not multiply by its new weights"):
        lm.update_weights(other.state_dict())
    with pytest.raises(EngineDeadError):
        lm.next_token_logprobs_sync(context)


@pytest.mark.slow
def test_experts_on_two_vllm_workers_in_small_pieces(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    monkeypatch.setattr(vllm_weights, "_BATCH_BYTES", 1)
    folder = save_tiny_model(
        tmp_path / "model", MixtralForCausalLM, MixtralConfig, num_local_experts=4
    )
    oracle = Oracle(load_plain(folder))
    with load(folder, "vllm", tensor_parallel_size=2, enable_lora=False) as lm:
        sizes = message_sizes(lm, monkeypatch)
        lm.update_weights({NORM: oracle.model.get_parameter(NORM)})
        assert sizes == [64 * 4]
        exercise_updates(lm, oracle, folder, tmp_path, rng)
        assert max(sizes) == 10_000

        # As in a pipeline, if a tied model's checkpoint stores its head.
        monkeypatch.setattr(lm._updater._config, "word_embeddings_untied_by_checkpoint", True)
        with pytest.raises(ValueError, match="give both"):
            lm.update_weights(oracle.model.model.named_parameters("model"))

        on_workers(lm, "plant", "unpacked experts")
        with pytest.raises(EngineDeadError, match="was not repacked"):
            lm.update_weights(folder)


@pytest.mark.parametrize("size", [1, 7, 24, 1000])
def test_tensors_survive_being_cut_into_messages(size, monkeypatch):
    monkeypatch.setattr(tensor_pieces, "MESSAGE_BYTES", size)
    tensors = {
        "matrix": torch.randn(2, 3),
        "empty": torch.zeros(0, 4),
        "turned": torch.randn(3, 5).bfloat16().T,
        "column": torch.randn(4, 4)[1:2, 2],
        "scalar": torch.tensor(3),
    }
    inbox = tensor_pieces.TensorInbox()
    for message in tensor_pieces.cut_into_messages(tensors):
        assert sum(len(piece[-1]) for piece in message) <= size
        inbox.add(1, message)
        inbox.add(2, message)
    torch.testing.assert_close(inbox.take(1), tensors, rtol=0, atol=0)
    assert not inbox.take(1)


def test_a_router_that_vllm_has_joined_to_another_gate_follows_an_update():
    """vLLM does so on ROCm, in layers that can't be built here."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    from genlm.backend.llm.vllm._internals.reload import refresh_fused_gates

    runner = MoERunner.__new__(MoERunner)
    torch.nn.Module.__init__(runner)
    runner.gate, runner.shared_expert_gate = torch.nn.Linear(4, 3), torch.nn.Linear(4, 1)
    runner._combined_gate_weight = None
    with torch.inference_mode():
        runner._maybe_fuse_gate_weights()
    captured = runner._combined_gate_weight
    runner.gate.weight.data += 1
    refresh_fused_gates(runner)
    assert torch.equal(captured[:3], runner.gate.weight)
