"""A tiny vision-language model, and what every backend must do with its placeholders."""

import numpy as np
import pytest
import torch
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from . import WIDTH, Oracle, make_tokenizer
from .families import SMALL, VISION

IMAGE = WIDTH - 1


def save_llava(path):
    vision = CLIPVisionConfig(**VISION, image_size=16, patch_size=8)
    config = LlavaConfig(
        vision_config=vision,
        text_config=LlamaConfig(**SMALL),
        image_token_index=IMAGE,
        image_seq_length=4,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlavaForConditionalGeneration(config)
    model.save_pretrained(path)
    tokenizer = make_tokenizer(IMAGE)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = CLIPImageProcessorPil(size=16, crop_size=16)
    LlavaProcessor(images, tokenizer, patch_size=8).save_pretrained(path)
    return Oracle(model)


def assert_placeholders_are_refused(lm):
    """Wherever they stand in what the caller wrote, but not among the model's own tokens."""
    text = [5] * 300
    calls = [
        lambda: lm.next_token_logprobs_sync([5, IMAGE, 6]),
        lambda: lm.batch_next_token_logprobs_sync([[1], [IMAGE, *text]]),
        lambda: lm.batch_sample_next_sync(np.array([[IMAGE, *text]])),
        lambda: lm.batch_generate_sync([[*text, IMAGE]], 1),
        lambda: lm.score_sync([1], [2, IMAGE, 3]),
    ]
    for call in calls * 2:
        with pytest.raises(ValueError, match=f"token {IMAGE}, which stands for an image"):
            call()
    with pytest.raises(TypeError, match="add_images, which returns ids"):
        lm.next_token_logprobs_sync({"input_ids": [5, IMAGE], "pixel_values": None})
    assert lm.generate_sync([5], 1, so_far=[IMAGE], stop_ids=[]).token_ids
