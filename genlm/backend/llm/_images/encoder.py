"""Turns a text and its images into token ids, and each image into embeddings."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._inputs import Input, as_ranges
from .._reduce.transfer import ACCELERATORS, exclusive
from ..errors import BackendError
from .loading import load_images
from .source import ImageSource
from .stand_in import run_tower, unsupported

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel

_NOT_OPTIONS = {"return_tensors", "device", "data_format", "input_data_format"}
# Families whose towers were seen to encode an image beside others as they do alone. Not all do:
# in MiniMax M3's, the images of a prompt attend to each other.
_TAKE_SEVERAL = {
    *("aya_vision", "cohere2_vision", "deepseek_vl", "exaone4_5", "gemma3", "gemma4_unified"),
    *("glm46v", "glm4v", "glm4v_moe", "glm5_next", "glm_ocr", "hyperclovax_vision_v2", "idefics2"),
    *("idefics3", "internvl", "janus", "kimi_k25", "lfm2_vl", "lighton_ocr", "llama4", "llava"),
    *("llava_next", "llava_next_video", "mistral3", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl"),
    *("qwen3_5", "qwen3_5_moe", "smolvlm", "step3p7", "video_llama_3", "video_llava", "vipllava"),
}


@dataclass(frozen=True, eq=False)
class PromptImage:
    """One image of a prompt."""

    digest: bytes  # equal for images that the processor turns into the same pixels
    runs: list[range]  # its positions in the prompt's ids; text may stand between two runs
    alone: Mapping[str, Any]  # the processor's output for this image between a few words


@dataclass(frozen=True)
class Prompt:
    """The processor's ids for a text, in which images still have the model's placeholder."""

    ids: list[int]
    images: list[PromptImage]


class ImageEncoder:
    """A model's processor and vision tower. Any thread may call it.

    Making one loads the processor. A checkpoint's tower is loaded by the first `encode`, and keeps
    the weights that it had then.
    """

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self._config = source.load_config()
        self._processor = source.load_processor()
        marker = getattr(self._processor, "image_token", None)
        self._placeholder = getattr(self._config, "image_token_id", None)
        if marker is None or self._placeholder is None:
            raise unsupported(self._config, "no token of its text stands for an image")
        self._marker = str(marker)
        self._tower: PreTrainedModel | None = None
        self._processing, self._encoding = threading.Lock(), threading.Lock()

    def default(self, option: str) -> Any:
        """The image processor's own value for an option, or None."""
        return getattr(self._processor.image_processor, option, None)

    def prepare(
        self,
        text: str,
        images: object,
        max_length: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Check the arguments of `add_images`, and run the processor.

        Args:
            text: What the processor's chat template wrote.
            images: A PIL image, or a list of them.
            max_length: The most tokens that the prompt may have.
            options: For the image processor, such as `size`.
        """
        if not isinstance(text, str):
            raise TypeError(f"the text must be a str, not {type(text).__name__}")
        text.encode()  # raises for surrogates, where the tokenizer would not say why
        options = self._checked(options or {})
        count = len(images) if isinstance(images, list | tuple) else 1
        if (marked := text.count(self._marker)) != count:
            raise ValueError(
                f"the text marks {marked} images with {self._marker!r}, but {count} were given; "
                "write it with the processor's apply_chat_template"
            )
        if count > 1 and self._config.model_type not in _TAKE_SEVERAL:
            raise ValueError(
                f"the tower of a {self._config.model_type!r} model may treat an image differently "
                "beside others; give each prompt one image"
            )
        _check_length(count, max_length)
        loaded = load_images(images)
        with self._processing, _without_callers_modes():
            if max_length and len(text) > 16 * max_length:  # too long, most likely
                start = self._processor.tokenizer(text[: 16 * max_length], verbose=False)
                _check_length(len(start["input_ids"]) // 2, max_length)
            alone, positions = [], 0
            for image in loaded:
                alone.append(self._process(f"a b {self._marker} c d", [image], options))
                positions += len(self._places(alone[-1]))
                _check_length(positions, max_length)
            whole = self._process(text, loaded, options)
        _check_length(whole["input_ids"].shape[1], max_length)
        return Prompt(whole["input_ids"][0].tolist(), self._find_images(whole, alone))

    def encode(self, image: PromptImage) -> list[Input]:
        """Run the tower on one image. Gives an `Input` for each run, with ids that start at 0."""
        source = self._source
        try:
            with self._encoding, exclusive(torch.device(source.device)), _without_callers_modes():
                model = self._tower or source.live_model()
                is_new = model is None
                if model is None:
                    model = source.load_tower(self._config)
                inputs = run_tower(model, image.alone, as_ranges(self._places(image.alone)))
                if is_new:  # only now, since a family that is refused should take no memory
                    self._tower = model
                return inputs
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            cause = str(error)
        # Outside the handler, so that the error does not keep the tower's tensors.
        raise BackendError(
            f"{source.device} has no room to encode an image; {source.if_full}. {cause}"
        )

    def _checked(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        known = self._processor.image_processor.valid_kwargs.__annotations__.keys() - _NOT_OPTIONS
        if unknown := options.keys() - known:
            raise TypeError(
                f"the image processor has no option {min(unknown)!r}; "
                f"it takes {', '.join(sorted(known))}"
            )
        return options

    def _process(
        self, text: str, images: list[Image], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Call the processor as its `apply_chat_template` does."""
        bos = self._processor.tokenizer.bos_token
        no_second_bos = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        try:
            inputs = self._processor(
                text=text,
                images=[images] if images else None,
                images_kwargs=dict(options),
                return_tensors="pt",
                **no_second_bos,
            )
        except StopIteration as error:
            raise unsupported(self._config, "its processor places the images itself") from error
        return dict(inputs)

    def _places(self, inputs: Mapping[str, Any]) -> list[int]:
        return list(np.flatnonzero(inputs["input_ids"][0].numpy() == self._placeholder).tolist())

    def _find_images(
        self, whole: Mapping[str, Any], alone: list[dict[str, Any]]
    ) -> list[PromptImage]:
        """Raises unless each image has the same pixels and runs in the prompt as alone."""
        left, images, is_same = self._places(whole), [], True
        for inputs in alone:
            if not (own := self._places(inputs)):
                raise unsupported(self._config, "its processor gives an image no positions")
            runs, left = as_ranges(left[: len(own)]), left[len(own) :]
            is_same &= list(map(len, runs)) == list(map(len, as_ranges(own)))
            images.append(PromptImage(_digest(inputs), runs, inputs))
        if is_same and left:
            raise ValueError(f"the text holds token {self._placeholder} outside its images")
        if not is_same or not all(_has_pixels_of(whole, alone, key) for key in whole):
            raise ValueError(
                f"the processor of this {self._config.model_type!r} model gives an image other "
                "inputs in this prompt than alone; try one image in each prompt"
            )
        return images


@contextlib.contextmanager
def _without_callers_modes() -> Iterator[None]:
    """Set aside this thread's default device, autocast and gradients."""
    with torch.device("cpu"), torch.no_grad(), contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "mps", *ACCELERATORS)):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _check_length(tokens: int, max_length: int | None) -> None:
    if max_length is not None and tokens > max_length:
        raise ValueError(
            f"the text and its images take at least {tokens:,} tokens, and a context has at most "
            f"{max_length:,}; use less text, fewer images, or a smaller size for the processor"
        )


def _has_pixels_of(whole: Mapping[str, Any], alone: list[dict[str, Any]], key: str) -> bool:
    """Whether a batch's values are those of its images in order, but for the zeros that pad it."""
    batches = whole, *alone
    if not isinstance(whole[key], torch.Tensor) or all(
        each[key].shape[:2] == each["input_ids"].shape for each in batches
    ):
        return True  # it is about the tokens
    own, *parts = (each[key].float().numpy() for each in batches)
    return np.array_equal(own[own != 0], np.concatenate([part[part != 0] for part in parts]))


def _digest(inputs: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for key, value in sorted(inputs.items()):
        if isinstance(value, torch.Tensor):
            digest.update(f"{key} {value.dtype} {value.shape}".encode())
            digest.update(value.flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            digest.update(pickle.dumps((key, value)))
    return digest.digest()
