"""Contexts with images give the rows of transformers' own forward pass with the pixels."""

import copy
import functools

import peft
import pytest
import torch
from accelerate import cpu_offload
from safetensors.torch import load_file, save_file

from genlm.backend.llm import AsyncTransformer
from genlm.backend.llm._images import encoder
from genlm.backend.llm._images.saved_tower import SavedTower
from genlm.backend.llm._local import network, self_check

from ..support import assert_close, counted, models, vision, with_lora
from ..support.input_traffic import (
    assert_inputs_stay_apart,
    assert_particles_cost_a_token_each,
    run_input_traffic,
)
from ..support.internals import audit, queue_of
from ..support.models import running, strategy_of
from ..support.vision import VisionOracle, picture

pytestmark = [
    pytest.mark.filterwarnings("ignore:this model takes the slower"),
    pytest.mark.filterwarnings("ignore::genlm.backend.llm.KVCacheWarning"),
]
WEIGHTS = "model.safetensors"
DROPPED = "dropped because the model's vision tower or projector has changed"
SMALL_STATE = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
SMALL_STATE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}

processor_of = functools.cache(vision.make_processor)


def make(family, **text_config):
    model_type, settings = vision.FAMILIES[family]
    text_config |= SMALL_STATE if family == "qwen3_5" else {}
    settings = settings | {"text_config": settings["text_config"] | text_config}
    model = vision.make_model(model_type, settings).to(models.DEVICE)
    return VisionOracle(model, processor_of(model_type))


def serve(oracle, model=None, **options):
    """The backend gets a model of its own, since the oracle's passes set attributes."""
    model, processor = model or copy.deepcopy(oracle.model), oracle.processor
    return AsyncTransformer(model, processor.tokenizer, processor=processor, **options)


def save(oracle, path):
    oracle.model.save_pretrained(path)
    oracle.processor.save_pretrained(path)
    return path


def check(lm, oracle, context):
    assert_close(lm.next_token_logprobs_sync(context), oracle.row(context))


# The family, the path, little enough KV memory to have evictions, and changes to the config.
CASES = {
    "plain-with-experts": ("llava_experts", "packed", 160, {}),
    "m-rope": ("qwen2_vl", "packed", 160, {}),
    "m-rope-hybrid": ("qwen3_5", "hybrid", 200, {}),
    "m-rope-snapshot": ("qwen2_vl", "snapshot", 500, {}),
    "m-rope-no-kv": ("qwen2_vl", "recompute", 0, {}),
    "two-way": ("gemma3", "packed", 260, {"sliding_window": 10}),
    "two-way-snapshot": ("gemma3", "snapshot", 500, {"sliding_window": 10}),
    "two-way-no-kv": ("gemma3", "recompute", 0, {}),
}


@pytest.mark.parametrize(("family", "path", "kib", "config"), CASES.values(), ids=CASES)
async def test_traffic(family, path, kib, config, rng, monkeypatch):
    monkeypatch.setattr(self_check, "_FASTEST_FIRST", [(path, False)])
    oracle = make(family, **config)
    # Every image is longer than a step.
    with serve(oracle, prefill_step_size=12, kv_cache_bytes=kib << 10, cache_size=0) as lm:
        assert strategy_of(lm).name == path
        one, other = (oracle.add(lm, ["is", picture(seed), "a"]) for seed in (0, 1))
        two = oracle.add(lm, [picture(2, 24, 48), "or", picture(0)])
        later = oracle.add(lm, ["the"], ["sea"], [picture(3, 56, 16), "no"])
        rounds = {"recompute": 2, "snapshot": 5}.get(path, 8)
        await run_input_traffic(lm, {None: oracle}, [one, other, two, later], rng, rounds, 4)
        assert lm.stats.tokens_evicted or not kib
        assert_inputs_stay_apart(lm, oracle, one, other)
        audit(lm)


@pytest.mark.parametrize("family", ["llava", "qwen3_5", "gemma3"])
def test_particles_share_one_pass_of_the_tower(family, rng, tmp_path, monkeypatch):
    oracle, passes, run_tower = make(family), [], encoder.run_tower
    monkeypatch.setattr(encoder, "run_tower", lambda *args: passes.append(1) or run_tower(*args))
    with AsyncTransformer.from_name(save(oracle, tmp_path)) as lm:
        before = running(lm), queue_of(lm).epoch
        text, images = oracle.text(["is", picture(0)])
        prompts = [lm.add_images(text, images) for _ in range(2)]
        assert prompts[0] == prompts[1]
        oracle.learn(prompts[0], images)
        check(lm, oracle, prompts[0])
        assert (running(lm), queue_of(lm).epoch) == before
        assert_particles_cost_a_token_each(lm, oracle, prompts[0], rng, steps=2)
    assert len(passes) == 1


def test_images_mix_with_soft_prompts_and_adapters():
    oracle = make("qwen2_vl")
    adapted = with_lora(copy.deepcopy(oracle.model), target_modules=["q_proj", "down_proj"])
    with serve(oracle) as lm:
        lm.add_new_lora(adapted, "a")
        prompt = oracle.add(lm, [picture(0)])
        soft = lm.add_embeddings(oracle.model.get_input_embeddings().weight[5:8])
        mixed, plain = [*soft, *prompt, *soft[::-1]], [5, 6, 7, *prompt, 7, 6, 5]
        assert_close(lm.next_token_logprobs_sync(mixed), oracle.row(plain))
        oracle.model = adapted
        assert_close(lm.next_token_logprobs_sync(mixed, "a"), oracle.row(plain))


def test_an_offloaded_tower_encodes_whatever_the_callers_default_device_and_autocast():
    oracle = make("qwen2_vl")
    model, (text, images) = copy.deepcopy(oracle.model), oracle.text([picture(0)])
    cpu_offload(model.model.visual, torch.device(models.DEVICE))
    with serve(oracle, model) as lm:
        with torch.device("meta"), torch.autocast(torch.device(models.DEVICE).type):
            prompt = lm.add_images(text, images)
        oracle.learn(prompt, images)
        check(lm, oracle, prompt)


def test_an_image_that_was_partly_evicted_goes_on_from_there(rng):
    oracle = make("gemma3")
    with serve(oracle, kv_cache_bytes=40 * 5 * 512, cache_size=0) as lm:
        prompt = oracle.add(lm, [picture(0)])
        check(lm, oracle, prompt)
        check(lm, oracle, [7] * 28)
        with counted(lm) as used:
            check(lm, oracle, prompt)
        assert prompt[used.tokens_reused - 1] == prompt[used.tokens_reused] - 1 > vision.IMAGE


def test_images_follow_the_language_model_and_go_with_the_tower():
    def train(parameters, **inputs):
        model.zero_grad()
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD(parameters, lr=0.5, fused=True).step()

    def shift(module, args, output):
        return output + amount[0]

    oracle, amount, turn = make("llava"), [0.1], ["is", picture(0)]
    model, pixels = oracle.model, oracle.inputs(turn).to(models.DEVICE)
    projector = model.model.multi_modal_projector
    keeping = [
        lambda: train(model.parameters(), input_ids=pixels["input_ids"][:, :3]),
        lambda: lm.update_weights(model.state_dict().items()),
        lambda: lm.update_weights([("lm_head.weight", model.lm_head.weight * 2)]),
        lambda: model.model.language_model.norm.register_forward_hook(shift),
        lambda: projector.register_forward_hook(lambda *_: None),
        lambda: projector.linear_1.weight.data.sum(),
        lambda: lm.clear_cache(),
    ]
    dropping = [
        lambda: train(projector.parameters(), **pixels),
        lambda: projector.linear_2.weight.data.neg_(),
        lambda: lm.update_weights([("model.multi_modal_projector.linear_2.bias", torch.ones(64))]),
        lambda: setattr(projector, "act", torch.nn.Tanh()),
        lambda: setattr(model.config, "vision_feature_layer", -1),
        lambda: projector.register_forward_hook(shift),
        lambda: amount.__setitem__(0, 0.7),
        lambda: with_lora(model, target_modules=["linear_1"]),
    ]
    with serve(oracle, model) as lm:
        prompt, soft = oracle.add(lm, turn), lm.add_embeddings(torch.ones(1, 64))
        for change in keeping:
            change()
            check(lm, oracle, prompt)
        for change in dropping:
            change()
            with pytest.raises(ValueError, match=DROPPED):
                lm.next_token_logprobs_sync(prompt)
            check(lm, oracle, prompt := oracle.add(lm, turn))
        lm.next_token_logprobs_sync(soft)


def test_a_tower_from_the_checkpoint_is_refused_once_an_update_changes_it(tmp_path):
    oracle = make("qwen3_5")
    with AsyncTransformer.from_name(save(oracle, tmp_path)) as lm:
        prompt = oracle.add(lm, [picture(0)])
        oracle.model.lm_head.weight.data.neg_()
        lm.update_weights(oracle.model.state_dict())
        check(lm, oracle, prompt)
        oracle.model.model.visual.merger.linear_fc2.weight.data.neg_()
        lm.update_weights(oracle.model.state_dict())
        with pytest.raises(ValueError, match="dropped because update_weights changed the vision"):
            lm.next_token_logprobs_sync(prompt)
        with pytest.raises(ValueError, match=r"has changed the vision tower.*linear_fc2"):
            oracle.add(lm, [picture(0)])


@pytest.mark.parametrize("had_an_image", [False, True])
def test_a_tower_from_the_checkpoint_is_cast_with_the_model(had_an_image, tmp_path):
    oracle, turn = make("qwen3_5"), ["is", picture(0)]
    for weight in oracle.model.parameters():
        weight.data.copy_(weight.bfloat16())
    with AsyncTransformer.from_name(save(oracle, tmp_path), hf_opts={"dtype": "bfloat16"}) as lm:
        old = oracle.add(lm, turn) if had_an_image else None
        lm.model.float()
        check(lm, oracle, oracle.add(lm, turn))
        if old:
            with pytest.raises(ValueError, match=DROPPED):
                lm.next_token_logprobs_sync(old)


def test_a_tower_is_not_read_from_a_folder_that_was_written_to_since_the_load(tmp_path):
    oracle = make("qwen3_5")
    with AsyncTransformer.from_name(save(oracle, tmp_path / "old")) as lm:
        oracle.model.model.visual.merger.linear_fc2.weight.data.neg_()
        (save(oracle, tmp_path / "new") / WEIGHTS).replace(tmp_path / "old" / WEIGHTS)
        with pytest.raises(ValueError, match="have been written to since the model was loaded"):
            oracle.add(lm, [picture(0)])
        lm.update_weights(oracle.model.state_dict())
        check(lm, oracle, oracle.add(lm, [picture(0)]))


def test_a_tower_on_the_hub_is_that_of_the_commit_which_was_loaded(tmp_path):
    repository, commit = tmp_path / "models--owner--name", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    tower = SavedTower("owner/name", {"cache_dir": tmp_path}, torch.float32)
    assert tower.hub_options == {"cache_dir": tmp_path, "revision": commit}


def test_a_tower_with_random_weights_is_refused_until_it_gets_some(tmp_path):
    oracle = make("llava")
    weights = load_file(file := save(oracle, tmp_path) / WEIGHTS)
    lost = {key: weights.pop(key) for key in list(weights) if "projector.linear_1" in key}
    save_file(weights, file, {"format": "pt"})
    with AsyncTransformer.from_name(tmp_path) as lm:
        with pytest.raises(ValueError, match=r"lacks weights of its vision tower.*linear_1"):
            oracle.add(lm, [picture(0)])
        lm.update_weights(lost.items())
        check(lm, oracle, oracle.add(lm, [picture(0)]))


def test_images_that_a_faster_path_gets_wrong_are_recomputed(monkeypatch):
    monkeypatch.setattr(network, "reach", lambda runs, positions: positions)
    oracle = make("gemma3")
    with serve(oracle) as lm:
        with pytest.warns(UserWarning, match="such inputs are computed afresh"):
            prompt = oracle.add(lm, [picture(0)])
        check(lm, oracle, prompt)
        check(lm, oracle, [1, 2])
        with counted(lm) as used:
            check(lm, oracle, [1, 2, 3])
        assert used.tokens_computed == 1


def test_images_that_cannot_be_exact_are_refused():
    oracle = make("qwen2_vl")
    config = peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)
    with (
        serve(oracle, peft.get_peft_model(oracle.model, config)) as lm,
        pytest.raises(ValueError, match="learned prompts drop an image's own positions"),
    ):
        oracle.add(lm, [picture(0)])
    oracle = make("gemma3")
    with serve(oracle, kv_cache_bytes=0) as lm:
        image = [token for token in oracle.add(lm, [picture(0)]) if token > vision.IMAGE]
        with pytest.raises(ValueError, match="two images with no token between"):
            lm.next_token_logprobs_sync(image * 2)
