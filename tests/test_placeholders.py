"""Tokens that stand for images are refused, since no call takes the image."""

import pytest
from transformers import AutoConfig, AutoTokenizer

from genlm.backend.llm import AsyncTransformer
from genlm.backend.llm._checkpoints.special_tokens import placeholder_ids
from genlm.backend.llm._front.contexts import ContextPacker

from .support import assert_close, load, make_tokenizer
from .support.media import assert_placeholders_are_refused, save_llava
from .support.models import build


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
