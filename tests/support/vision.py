"""Tiny vision-language models with real processors, and their forward pass with the pixels."""

import copy

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing

from genlm.backend.llm._inputs import FIRST_INPUT_ID

from . import WIDTH, Oracle, make_tokenizer
from .families import EXPERTS, GATED_DELTA, M_ROPE, SMALL, VISION, WINDOW

# The tokenizers' last tokens. Random text below `TEXT_WIDTH` holds none of them.
START, END, VIDEO, IMAGE = range(WIDTH - 4, WIDTH)
TEXT_WIDTH = START

_SQUARE = VISION | {"image_size": 32, "patch_size": 8, "initializer_range": 0.1}
_QWEN = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_QWEN_2_TOWER = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 1, "patch_size": 4}
_QWEN_3_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": 64,
    "num_heads": 1,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
_QWEN_3_ROPE = {
    "rope_parameters": M_ROPE["rope_parameters"]
    | {"mrope_section": [6, 5, 5], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
}


def _llava(text):
    return {
        "text_config": SMALL | text,
        "vision_config": _SQUARE | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
        "image_token_index": IMAGE,
        "image_seq_length": 16,
    }


# By name: the model's type, and its config.
FAMILIES = {
    "llava": ("llava", _llava({"model_type": "llama"})),
    "llava_experts": ("llava", _llava(EXPERTS | {"model_type": "mixtral"})),
    "qwen2_vl": (
        "qwen2_vl",
        _QWEN | {"text_config": SMALL | M_ROPE, "vision_config": _QWEN_2_TOWER},
    ),
    "qwen3_5": (
        "qwen3_5",
        _QWEN | {"text_config": SMALL | GATED_DELTA | _QWEN_3_ROPE, "vision_config": _QWEN_3_TOWER},
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": SMALL | WINDOW | {"query_pre_attn_scalar": 32, "num_attention_heads": 4},
            "vision_config": _SQUARE | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
            "boi_token_index": START,
            "eoi_token_index": END,
            "image_token_index": IMAGE,
        },
    ),
}


def _tokenizer(adds_bos, **roles):
    """`roles` name the last four tokens, as the family's processor looks for them."""
    tokenizer = make_tokenizer(TEXT_WIDTH)
    tokenizer.add_tokens(["<start>", "<stop>", "<video>", "<image>"], special_tokens=True)
    backend = tokenizer.backend_tokenizer
    if adds_bos:
        backend.post_processor = TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|end|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        unk_token="<|end|>",
        extra_special_tokens={"image_token": "<image>", **roles},
    )


def _template(image, first=""):
    return (
        first + "{% for m in messages %}{{ m.role[0] }}:"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %};{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )


def make_processor(model_type):
    """LLaVA's tokenizer adds a BOS, Gemma's does and so does its template, and Qwen has none."""
    if model_type == "llava":
        return transformers.LlavaProcessor(
            transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
            _tokenizer(adds_bos=True),
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=_template("<image>"),
        )
    if model_type == "gemma3":
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
            _tokenizer(adds_bos=True, boi_token="<start>", eoi_token="<stop>"),
            chat_template=_template("<start>", first="{{ bos_token }}"),
            image_seq_length=16,
        )
    name = "Qwen2VL" if model_type == "qwen2_vl" else "Qwen3VL"
    sizes = {"patch_size": 4, "size": {"shortest_edge": 8 * 8, "longest_edge": 64 * 64}}
    roles = {"vision_start_token": "<start>", "vision_end_token": "<stop>"}
    return getattr(transformers, f"{name}Processor")(
        transformers.Qwen2VLImageProcessor(**sizes),
        _tokenizer(adds_bos=False, video_token="<video>", **roles),
        getattr(transformers, f"{name}VideoProcessor")(**sizes),
        chat_template=_template("<start><image><stop>"),
    )


def make_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and ("projector" in name or "merger" in name):
                weight.normal_(std=0.1)  # Gemma 3's starts at zero
    return model.eval()


def save(family, path):
    """Write a checkpoint with its processor, and return its oracle."""
    model_type, settings = FAMILIES[family]
    model, processor = make_model(model_type, settings), make_processor(model_type)
    model.save_pretrained(path)
    processor.save_pretrained(path)
    return VisionOracle(model, processor)


def picture(seed, width=40, height=24):
    """Noise. It takes 16 positions, or on Qwen one for each 8 by 8 pixels, up to 64."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def chat(*turns):
    """Messages of the user and the assistant in turn. Each is a list of strings and images."""
    return [
        {
            "role": "assistant" if index % 2 else "user",
            "content": [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image", "image": part}
                for part in turn
            ],
        }
        for index, turn in enumerate(turns)
    ]


class VisionOracle(Oracle):
    """Rows from one uncached forward pass of transformers, with its own processor's pixels.

    `prompt = oracle.add(lm, ["what is", picture(0)])` makes a prompt. After that, `row`, `rows`
    and `score` take any context in which its images are whole, as well as plain text.
    """

    def __init__(self, model, processor, width=WIDTH):
        super().__init__(model, width)
        self.processor = processor
        self._images = {}  # by the id of the first position

    def text(self, *turns):
        """The text and the images of a `chat`, which are the arguments of `add_images`."""
        text = self.processor.apply_chat_template(chat(*turns), add_generation_prompt=True)
        return text, [part for turn in turns for part in turn if not isinstance(part, str)]

    def inputs(self, *turns):
        """What the processor gives the model for a `chat`."""
        return self.processor.apply_chat_template(
            chat(*turns),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def add(self, lm, *turns):
        """`lm.add_images` for a `chat`. The ids must be the processor's, but for the images'."""
        text, images = self.text(*turns)
        ids = lm.add_images(text, images)
        assert self._plain(ids) == self.inputs(*turns)["input_ids"][0].tolist()
        self.learn(ids, images)
        return ids

    def learn(self, ids, images):
        """Note that the ids above the vocabulary stand for these images, in order."""
        left = [token for token in ids if token >= FIRST_INPUT_ID]
        for image in images:
            self._images[left[0]] = image
            alone = self.inputs([image])["input_ids"]
            del left[: int((alone == self.model.config.image_token_id).sum())]
        assert not left

    def _plain(self, ids):
        return [self.model.config.image_token_id if i >= FIRST_INPUT_ID else i for i in ids]

    @torch.no_grad()
    def rows(self, ids):
        """The row after every prefix of `ids`. Those inside an image see all of it on Gemma 3."""
        inputs = {"input_ids": torch.tensor([self._plain(ids)])}
        if images := [self._images[token] for token in ids if token in self._images]:
            is_image = torch.tensor([[token >= FIRST_INPUT_ID for token in ids]])
            for key, value in self.inputs(images).items():
                if key.endswith("token_type_ids"):
                    inputs[key] = is_image.long()
                elif key not in ("input_ids", "attention_mask"):
                    inputs[key] = value
        inputs = {key: value.to(self.model.device) for key, value in inputs.items()}
        logits = self.model(**inputs, use_cache=False).logits[0]
        return logits[:, : self.width].float().log_softmax(-1).cpu()
