"""Tokens that stand for images are refused, where no image has taken their place."""

import numpy as np
import pytest
from transformers import AutoConfig, AutoTokenizer

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncTransformer, MockAsyncLM
from genlm.backend.llm._calls.contexts import ContextPacker
from genlm.backend.llm._checkpoints.special_tokens import placeholder_ids

from .support import assert_close, load, make_tokenizer, save_tiny_model
from .support.gguf_writer import write_gguf
from .support.media import IMAGE, assert_placeholders_are_refused, save_llava
from .support.models import build

TEMPLATE = (
    "{% for part in messages[0].content %}<|end|>"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}"
)


@pytest.mark.parametrize("backend", ["hf", "remote"])
def test_a_vision_language_model_reads_only_text(backend, tmp_path):
    oracle = save_llava(tmp_path)
    with load(tmp_path, backend, {}) as lm:
        assert_placeholders_are_refused(lm)
        assert_close(lm.next_token_logprobs_sync([5, 6]), oracle.row([5, 6]))


def test_they_are_known_from_the_model_or_else_from_the_tokenizers_folder(tmp_path):
    whole = save_llava(tmp_path).model
    pairs = (whole, make_tokenizer()), (build(), AutoTokenizer.from_pretrained(tmp_path))
    for model, tokenizer in pairs:
        with AsyncTransformer(model, tokenizer) as lm:
            assert_placeholders_are_refused(lm)


def with_template(template):
    tokenizer = make_tokenizer(IMAGE)
    tokenizer.add_tokens(["<start_of_image>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def test_what_a_chat_template_writes_for_an_image_is_refused_also_from_a_gguf_file(tmp_path):
    with_template(TEMPLATE).save_pretrained(save_tiny_model(tmp_path))
    file = write_gguf(tmp_path, edit=lambda writer: writer.add_chat_template(TEMPLATE))
    for name, backend in (tmp_path, "hf"), (file, "hf"), (file, "llama_cpp"):
        with load_model_by_name(name, backend) as lm:
            assert_placeholders_are_refused(lm)
            assert len(lm.score_sync([0], [0, 5])) == 2


@pytest.mark.parametrize("template", ["{{ messages[0].content + 'image' }}", "<start_of_image>"])
def test_a_template_that_takes_no_images_makes_no_placeholder(template):
    with AsyncTransformer(build(), with_template(template)) as lm:
        assert len(lm.score_sync([IMAGE], [5])) == 1


def test_the_mock_reads_every_token_that_can_be_drawn_from_it():
    with MockAsyncLM(with_template(TEMPLATE)) as lm:
        assert len(lm.score_sync([IMAGE], [5])) == 1


@pytest.mark.parametrize(
    ("family", "ids"),
    [
        ("llama", set()),
        ("gemma3", {262144}),
        ("gemma3n", {262145, 262273}),
        ("qwen2_vl", {151655, 151656}),
        ("qwen2_5_omni", {151646, 151655, 151656}),
        ("phi4_multimodal", {200010, 200011}),
    ],
)
def test_the_placeholders_of_published_families(family, ids):
    config = AutoConfig.for_model(family)
    assert placeholder_ids(config) == placeholder_ids(config.to_dict()) == ids


def test_the_bytes_of_two_neighbours_are_no_placeholder():
    assert ContextPacker(1 << 17, [1]).pack([256, 512], 2).length == 2


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_placeholder_may_open_an_image(kind):
    """Gemma 3's is still there after its processor. It may be the last token of a prefix."""
    packer, image = ContextPacker(500, [9], lambda: None), [1 << 24]
    for start in 0, 126, 127, 128, 255:
        for end in [], [], [5] * 130:
            ids = [5] * start + [9, *image, *end]
            assert packer.pack(kind(ids), len(ids)).length == len(ids)
            for wrong in [5] * start + [9, *end], [5] * start + [9, 5, *image, *end]:
                with pytest.raises(ValueError, match="stands for an image"):
                    packer.pack(kind(wrong), len(wrong))
