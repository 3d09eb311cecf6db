"""The processor and the tower, against what transformers gives its own language model."""

import copy
import functools
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncTransformer, BackendError
from genlm.backend.llm._images.encoder import ImageEncoder
from genlm.backend.llm._images.source import ImageSource

from ..support import assert_close, vision, with_lora
from ..support.vision import picture

TURNS = ["the", picture(0), "and", picture(1, 16, 32), picture(0)], ["so"], [picture(2), "or"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is a folder and its oracle, which no test may change."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, vision.save(family, folder)

    return save


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llava")[0], tmp_path / "copy")


@pytest.fixture
def llava(checkpoint):
    return checkpoint("llava")[1]


def live(model, processor):
    copy_model = functools.partial(copy.deepcopy, model)
    return ImageEncoder(ImageSource("", copy_model=copy_model, processor=processor))


def encode(encoder, oracle):
    (image,) = encoder.prepare(*oracle.text([picture(0)])).images
    return encoder.encode(image)[0]


def from_folder(folder, oracle, **source):
    return encode(ImageEncoder(ImageSource(str(folder), **source)), oracle)


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    save_file(edit(weights), folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "qwen3_5", "gemma3"])
def test_images_encoded_one_by_one_add_up_to_the_whole_prompt(family, checkpoint):
    folder, oracle = checkpoint(family)
    inputs, given = oracle.inputs(*TURNS), {}
    with (
        torch.no_grad(),
        oracle.model.model.language_model.register_forward_pre_hook(
            lambda module, args, kwargs: given.update(kwargs), with_kwargs=True
        ),
    ):
        oracle.model(**inputs)
    encoder = ImageEncoder(ImageSource(str(folder)))
    prompt = encoder.prepare(*oracle.text(*TURNS))
    assert prompt.ids == inputs["input_ids"][0].tolist()
    digests = [image.digest for image in prompt.images]
    assert digests[0] == digests[2] and len(set(digests)) == 3
    positions = np.tile(np.arange(len(prompt.ids)), (3, 1))
    for image in prompt.images:
        (run,), (encoded,) = image.runs, encoder.encode(image)
        assert_close(encoded.embeddings, given["inputs_embeds"][0, run], 1e-5)
        assert encoded.is_two_way == (family == "gemma3")
        assert (encoded.positions is not None) == family.startswith("qwen")
        if encoded.positions is not None:
            positions[:, run] = positions[0, run.start] + encoded.positions
            positions[:, run.stop :] += encoded.positions.max() + 1 - len(run)
    if family.startswith("qwen"):
        assert positions.tolist() == given["position_ids"][:, 0].tolist()


def test_an_image_in_several_runs_and_the_processors_options(checkpoint):
    folder, oracle = checkpoint("gemma3")
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    text, images = oracle.text([picture(0), picture(1, 24, 24)])
    inputs = oracle.processor(
        text=text, images=images, add_special_tokens=False, return_tensors="pt", **options
    )
    with load_model_by_name(folder, "hf") as lm, torch.no_grad():
        plain, ids = lm.add_images(text, images), lm.add_images(text, images, **options)
        assert len(plain) < len(ids) == inputs["input_ids"].shape[1]
        expected = oracle.model(**inputs).logits[0, -1, : oracle.width].log_softmax(-1)
        assert_close(lm.next_token_logprobs_sync(ids), expected)


def test_bad_arguments_are_refused_before_the_tower_is_loaded(folder):
    (folder / "model.safetensors").unlink()
    prepare, one = ImageEncoder(ImageSource(str(folder))).prepare, picture(0)
    for text, images, cause in [
        ("a", one, "marks 0 images with '<image>', but 1 were given"),
        ("<image><image>", [one], "marks 2 images"),
        ("<image>", [], "but 0 were given"),
        ("<image>" * 41, [one] * 41, "at least 41 tokens, and a context has at most 40"),
        ("<image>" * 9, [one] * 9, "at least 48 tokens"),
        ("<image>" + "!" * 24, one, "at least 41 tokens"),
        ("<image>" + "!" * 10**6, one, r"at least \d\d\d tokens"),
        ("<image>\ud800", one, "surrogates"),
    ]:
        with pytest.raises(ValueError, match=cause):
            prepare(text, images, 40)
    with pytest.raises(TypeError, match="must be a str"):
        prepare([1, 2], one)
    with pytest.raises(TypeError, match=r"no option 'videos'; it takes .*size"):
        prepare("<image>", one, options={"videos": []})
    assert len(prepare("<image>" + "!" * 23, one, 40).ids) == 40
    assert prepare("a", []).images == []


def test_a_text_that_already_has_an_images_positions_is_refused(checkpoint):
    encoder = ImageEncoder(ImageSource(str(checkpoint("gemma3")[0])))
    with pytest.raises(ValueError, match="outside its images"):
        encoder.prepare("<start><image>", picture(0))


def test_images_that_may_affect_each_other_are_refused(llava, monkeypatch):
    encoder, both = live(llava.model, llava.processor), llava.text([picture(0), picture(1)])
    kind = type(llava.processor.image_processor)
    preprocess = kind.preprocess

    def by_their_number(self, images, **options):
        pixels = preprocess(self, images, **options)
        pixels["pixel_values"] *= len(pixels["pixel_values"])
        return pixels

    monkeypatch.setattr(kind, "preprocess", by_their_number)
    with pytest.raises(ValueError, match="other inputs in this prompt than alone"):
        encoder.prepare(*both)
    monkeypatch.setattr(type(llava.model.config), "model_type", "unheard_of")
    with pytest.raises(ValueError, match="give each prompt one image"):
        encoder.prepare(*both)
    assert len(encode(encoder, llava).ids) == 16


def test_a_family_that_feeds_images_into_later_layers_is_refused(checkpoint):
    _, settings = vision.FAMILIES["qwen3_5"]
    settings = settings | {
        "text_config": vision.FAMILIES["qwen2_vl"][1]["text_config"],
        "vision_config": settings["vision_config"] | {"deepstack_visual_indexes": [0]},
    }
    _, oracle = checkpoint("qwen3_5")
    with pytest.raises(ValueError, match=r"'qwen3_vl' model: .* takes deepstack_visual_embeds"):
        encode(live(vision.make_model("qwen3_vl", settings), oracle.processor), oracle)


def _two_way(ids):
    is_image = ids[0] == vision.IMAGE
    return (torch.ones(ids.shape[1], ids.shape[1]).tril().bool() | is_image.outer(is_image))[None]


@pytest.mark.parametrize(
    ("key", "make", "cause"),
    [
        ("position_ids", lambda ids: torch.ones_like(ids).cumsum(1), "its positions"),
        ("position_ids", lambda ids: torch.zeros_like(ids).expand(3, 1, -1), "its positions"),
        ("attention_mask", lambda ids: {"full_attention": _two_way(ids) | True}, "causally"),
        ("attention_mask", lambda ids: {"full_attention": _two_way(ids)}, "only some layers"),
        ("input_ids", lambda ids: ids.where(ids == vision.IMAGE, 7), "embeddings of the text"),
    ],
)
def test_what_an_input_cannot_carry_is_refused(key, make, cause, checkpoint):
    _, oracle = checkpoint("gemma3")
    model = copy.deepcopy(oracle.model)

    def change(module, args, kwargs):
        return args, kwargs | {key: make(kwargs["input_ids"])}

    model.model.register_forward_pre_hook(change, with_kwargs=True)
    with pytest.raises(ValueError, match=cause):
        encode(live(model, oracle.processor), oracle)


def test_the_language_models_weights_are_not_needed_and_the_towers_are(folder, llava):
    expected = encode(live(llava.model, llava.processor), llava).embeddings
    edit_weights(folder, lambda old: {k: v for k, v in old.items() if "language_model" not in k})
    generator = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert torch.equal(from_folder(folder, llava).embeddings, expected)
    assert torch.equal(generator, torch.get_rng_state())
    halved = from_folder(folder, llava, dtype=torch.bfloat16).embeddings
    assert halved.dtype == torch.bfloat16
    assert_close(halved.float(), expected, 0.1)
    edit_weights(folder, lambda old: {k: v for k, v in old.items() if "linear_2" not in k})
    with pytest.raises(ValueError, match=r"lacks 2 weights of its vision tower, .*linear_2"):
        from_folder(folder, llava)


def test_only_the_language_model_may_be_quantised(folder, llava):
    def quantise(part, weights):
        name = next(key for key in weights if part in key and key.endswith("q_proj.weight"))
        small = weights[name].to(torch.float8_e4m3fn)
        return weights | {name: small, f"{name}_scale_inv": torch.ones(1, 1)}

    expected = from_folder(folder, llava).embeddings
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (folder / "config.json").write_text(json.dumps(config))
    edit_weights(folder, functools.partial(quantise, "language_model"))
    assert torch.equal(from_folder(folder, llava).embeddings, expected)
    edit_weights(folder, functools.partial(quantise, "vision_tower"))
    with pytest.raises(ValueError, match=r"vision tower of .* is quantised"):
        from_folder(folder, llava)


def test_an_adapter_in_the_folder_must_leave_the_tower_alone(folder, llava):
    expected = from_folder(folder, llava).embeddings
    with_lora(copy.deepcopy(llava.model), target_modules=["down_proj"]).save_pretrained(folder)
    assert torch.equal(from_folder(folder, llava).embeddings, expected)
    with_lora(copy.deepcopy(llava.model), target_modules=["linear_1"]).save_pretrained(folder)
    with pytest.raises(ValueError, match="changes the vision tower"):
        from_folder(folder, llava)


def test_a_tower_that_overflows_or_fills_its_device(llava):
    def fill(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    for hook, error, cause in [
        (lambda module, args, output: output * torch.inf, ValueError, "not finite"),
        (fill, BackendError, "no room to encode an image; free some"),
    ]:
        model = copy.deepcopy(llava.model)
        model.model.multi_modal_projector.register_forward_hook(hook)
        with pytest.raises(error, match=cause):
            encode(live(model, llava.processor), llava)


def test_what_is_missing_is_named(folder, llava, tiny_model, monkeypatch):
    with (
        AsyncTransformer(copy.deepcopy(llava.model), llava.processor.tokenizer) as lm,
        pytest.raises(ValueError, match="processor=processor"),
    ):
        llava.add(lm, [picture(0)])
    with pytest.raises(ValueError, match="takes no images: 'llama'"):
        ImageEncoder(ImageSource(tiny_model))
    (folder / "processor_config.json").unlink()
    with pytest.raises(ValueError, match="the processor's save_pretrained"):
        ImageEncoder(ImageSource(str(folder)))
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ImportError, match="`images` extra"):
        ImageEncoder(ImageSource(str(folder)))
