"""`update_weights` takes weights as trainers have them."""

import itertools
import multiprocessing

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

from genlm.backend.llm._checkpoints.weights import pairs

from ..support import Oracle, assert_close, with_lora
from ..support.models import build, serve
from ..support.updates import perturbed

CONTEXT = [5, 80, 17, 201, 33, 9]
Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def served():
    with serve(build()) as lm:
        yield lm


def assert_serves(lm, model):
    assert_close(lm.next_token_logprobs_sync(CONTEXT), Oracle(model).row(CONTEXT))


def merged(policy, leave_out="lora_"):
    policy.merge_adapter()
    yield from (pair for pair in policy.named_parameters() if leave_out not in pair[0])
    policy.unmerge_adapter()


@pytest.mark.parametrize("modules_to_save", [None, ["lm_head", "norm"]])
def test_a_peft_model_that_is_merged_for_the_while(served, modules_to_save):
    policy = perturbed(
        with_lora(build(), target_modules=["q_proj"], modules_to_save=modules_to_save)
    )
    served.update_weights(merged(policy))
    assert_serves(served, policy)


def test_a_refusal_lets_the_generator_finish_but_not_for_ever(served, monkeypatch):
    monkeypatch.setattr(pairs, "_MAX_PAIRS", 100)
    policy = with_lora(build(), target_modules=["q_proj"])
    with pytest.raises(ValueError, match="merge_adapter"):
        served.update_weights(merged(policy, leave_out="nothing"))
    assert not policy.get_submodule(f"base_model.model.{Q.removesuffix('.weight')}").merged
    for name, message in ((Q, "given twice"), ("v_head.weight", "more than 100 weights")):
        with pytest.raises(ValueError, match=message):
            served.update_weights(itertools.repeat((name, torch.zeros(64, 64))))
    assert_serves(served, build())


def test_a_served_peft_model_takes_its_adapters_weights_too():
    policy = with_lora(build(), target_modules=["q_proj"], modules_to_save=["lm_head"])
    trained = perturbed(policy)
    with serve(policy) as lm:
        lm.update_weights(trained.named_parameters())
        assert_serves(lm, trained)


def test_wrappers_leave_their_marks_on_names(served):
    trained = perturbed(build())
    wrapped = perturbed(build())
    apply_activation_checkpointing(wrapped, check_fn=lambda m: "Decoder" in type(m).__name__)
    wrapped.model.layers[0] = torch.compile(wrapped.model.layers[0])
    with_value_head = torch.nn.ModuleDict(
        {"pretrained_model": wrapped, "v_head": torch.nn.Linear(64, 1)}
    )
    served.update_weights(torch.nn.DataParallel(with_value_head).named_parameters())
    assert_serves(served, trained)


def test_views_of_the_models_own_weights():
    model = build(tie_word_embeddings=True)
    other, embedding = Q.replace(".0.", ".1."), model.lm_head.weight
    views = {
        Q: model.get_parameter(other).T,
        other: model.get_parameter(Q),
        "model.norm.weight": embedding[3],
        "lm_head.weight": embedding[7].expand_as(embedding),
    }
    expected = {name: view.clone() for name, view in views.items()}
    with serve(model) as lm:
        lm.update_weights(views)
        assert all(torch.equal(model.get_parameter(n), value) for n, value in expected.items())
        assert_serves(lm, model)


def test_saved_experts_must_come_a_layer_at_a_time(tmp_path):
    model = build("mixtral", num_local_experts=11)
    trained = perturbed(model)
    trained.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    with serve(model) as lm:
        for given in (
            {name: tensor for name, tensor in saved.items() if ".experts.3." not in name},
            {name: tensor for name, tensor in saved.items() if ".w3." not in name},
            {name.replace(".experts.3.", ".experts.11."): each for name, each in saved.items()},
        ):
            with pytest.raises(ValueError, match="give all its parts"):
                lm.update_weights(given)
        lm.update_weights(saved)
        assert_serves(lm, trained)


def run_rank(rank, store_path):
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group(
        "gloo", store=distributed.FileStore(store_path, 2), rank=rank, world_size=2
    )
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    trainer = perturbed(build())
    for part in (*trainer.model.layers, trainer):
        fully_shard(part, mesh=mesh)
    with serve(build()) as lm:
        if rank == 0:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(pairs, "_RANK_WAIT_SECONDS", 0.1)
                with pytest.raises(ValueError, match="Call it on every rank"):
                    lm.update_weights(trainer.named_parameters())
            assert_serves(lm, build())
        with torch.no_grad():
            trainer(torch.tensor([CONTEXT]))  # which leaves the root's weights whole
        lm.update_weights(trainer.named_parameters())
        assert_serves(lm, perturbed(build()))
        policy = with_lora(perturbed(build()))
        expected = Oracle(policy).row(CONTEXT)
        for part in (*policy.base_model.model.model.layers, policy):
            fully_shard(part, mesh=mesh)
        lm.add_new_lora(policy, "policy")
        assert_close(lm.next_token_logprobs_sync(CONTEXT, "policy"), expected)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_fsdp2_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("spawn")
    other = context.Process(target=run_rank, args=(1, str(tmp_path / "store")))
    other.start()
    try:
        run_rank(0, str(tmp_path / "store"))
        other.join()
    finally:
        other.kill()
    assert other.exitcode == 0
