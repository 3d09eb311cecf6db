"""The public class of the transformers backend."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import nn

from .._calls.weight_updates import Write
from .._checkpoints.load_options import take_load_options
from .._checkpoints.locating import check_model, load_tokenizer, locate
from .._checkpoints.process_state import preserved_state
from .._checkpoints.weights.pairs import WeightSource
from .._images.saved_tower import SavedTower
from .._local.runner import parse_local_options
from .._local_lm import _LocalLM
from .._reduce.transfer import exclusive
from ..remote import accepts_address
from ._checkpoint import load_model, parse_hf_opts
from ._device import on_device
from ._gguf import HUB_OPTIONS, find_file, load_gguf_model
from ._weight_watch import unwatched, version_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    from .._images.encoder import ImageEncoder

_SHARED_WITH_TOKENIZER = (*HUB_OPTIONS, "trust_remote_code")


class AsyncTransformer(_LocalLM):
    """A transformers causal language model, with automatic batching and KV reuse.

    The model object stays usable, and its weights are shared. Later calls follow changes to its
    weights, modules, hooks, dtype, device and peft adapters, and to the values that its hooks read.
    A torch optimizer's step waits for the calls made so far, as `update_weights` does, and other
    threads' calls during it raise `BackendError`.

    Args:
        hf_model: A causal language model, already on its device. It may be wrapped, as by peft,
            `torch.compile` or `DataParallel`.
        hf_tokenizer: Its tokenizer.
        processor: Its processor, for `add_images`. By default, that of the model's checkpoint.
        prepack_weights: On an x86 CPU, keep a second copy of a float32 model's linear layers in a
            faster layout, if that takes at most 2 GiB.
        **options: `kv_cache_bytes` bounds the KV state that is kept: by default 2 GiB, or half of
            an accelerator's free memory. `prefill_step_size` bounds the tokens in one step: by
            default 512 on a CPU, and otherwise 2,048. `cache_size` and `device`, which is where
            rows are returned, are as for every backend.

    Attributes:
        model: The transformers model, until `cleanup()`.

    When to clear the cache:
        These changes leave no trace, so call `clear_cache()` after them:

        - Writes that torch does not count: through NumPy, DLPack or a raw storage, by your own
          kernel, by a collective such as `broadcast`, or from another process. Also `.data =`
          inside compiled code, and writes to quantised tensors that were made in inference mode.
        - A value that a hook or patch gets from a file, the environment, a library's objects or an
          attribute whose name it computes, or that it also changes in each pass.
        - Of what a hook reads: an item of a container with over 1,024, a write to a NumPy array of
          over 256 KiB, and values past the first 8,192.
        - Past 4,096 tensors, your own call of `torch.utils.swap_tensors`. Past 1,024 modules, an
          attribute or `forward` that you set on one of the innermost, such as a routed expert.

    A policy and its reference:
        If `hf_model` is a `PeftModel`, calls with no `lora_name` get its active adapter. To have
        the base model too, run `with model.disable_adapter(): lm.clear_cache()` once, with no call
        inside, and then use `add_new_lora(model)`. peft's adapters then stay off until the next
        `clear_cache()`. They also do if you give a base model, wrap it with peft later, and pass
        that to `add_new_lora`.

    Effects on your process:
        - To see writes, the backend wraps `torch.Tensor.data`, and counts any use of it on these
          weights as a write. Read them with `.detach()` to keep the caches.
        - Weights that were made in inference mode become ordinary tensors, and those of
          compressed-tensors are unpacked.
        - Your hooks also see the trial passes that check them, at loading and after a change.
        - cuDNN's attention is off during a step. Your own MPS work must not overlap a call.

    Surprises:
        - An attention cap, such as Gemma 2's, always applies. Under `"sdpa"` your own forward pass
          leaves it out, so compare with `attn_implementation="eager"`.
        - A patched class must not know a layer by identity, as in `self is layer`, since a copy
          runs. Mark the layer with an attribute.
        - With activations that compressed-tensors rounds, two computations of a row can differ by
          tenths of a nat.
        - Each call recomputes its whole context under prefix tuning or aLoRA, or past a LongRoPE
          model's original length.
        - Snapshots, and code of yours that can't be read, are checked again as contexts grow. A
          check takes memory outside `kv_cache_bytes`, and other calls wait for it.
    """

    def __init__(
        self,
        hf_model: nn.Module,
        hf_tokenizer: PreTrainedTokenizerBase,
        *,
        processor: ProcessorMixin | None = None,
        prepack_weights: bool = True,
        **options: Any,
    ) -> None:
        parsed = parse_local_options(**options)
        self._processor = processor
        self._trusts_remote_code = False
        self._random_weights: dict[str, int | None] = {}  # of the tower, with their versions
        with preserved_state():
            from ._follower import TorchFollower
            from ._traits import find_language_model

            follower = TorchFollower(hf_model, prepack_weights)
            inner = find_language_model(hf_model)
            commit = {"revision": getattr(inner.config, "_commit_hash", None)}
            self._saved_tower = SavedTower(inner.name_or_path, commit, inner.dtype)
            super().__init__(follower, hf_tokenizer, parsed, _running_on(follower.device))

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return cast(torch.device, self._follower.device)

    @classmethod
    @accepts_address
    def from_name(
        cls,
        model_id: str | os.PathLike[str],
        bitsandbytes_opts: Mapping[str, object] | None = None,
        hf_opts: Mapping[str, object] | None = None,
        *,
        gguf_file: str | None = None,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the Hugging Face hub, a folder or a GGUF file.

        A LoRA adapter in its folder or repository is applied. A GGUF file must be unsplit, and is
        unpacked to several times its size.

        Args:
            model_id: The model's name or path.
            bitsandbytes_opts: Arguments for `BitsAndBytesConfig`, to quantise the model.
            hf_opts: Arguments for `AutoModelForCausalLM.from_pretrained`. `device_map` defaults
                to `"auto"`. `dtype` (or `torch_dtype`) defaults to the checkpoint's, but on a CPU
                to float32, up to about 2 billion parameters. Those that say where the files are,
                such as `revision`, `token` and `trust_remote_code`, go to the tokenizer too.
                Kernels from the hub need `use_kernels=True`.
            gguf_file: The GGUF file to load from that repository or folder.
            tokenizer: A tokenizer, or the name of one, in place of the model's own.
            **options: Those of `load_model_by_name`, and of the constructor.
        """
        prepack_weights, common = options.pop("prepack_weights", True), take_load_options(options)
        processor = options.pop("processor", None)
        parse_local_options(**options)  # to fail before anything is loaded
        given, name = parse_hf_opts(hf_opts, common), locate(model_id)
        with preserved_state():
            from transformers import BitsAndBytesConfig

            from .._checkpoints.gguf.tokenizer import load_gguf_tokenizer

            if bitsandbytes_opts:
                if given.get("quantization_config") is not None:
                    raise ValueError("give bitsandbytes_opts or a quantization_config, not both")
                given["quantization_config"] = BitsAndBytesConfig(**bitsandbytes_opts)
            shared = {key: given[key] for key in _SHARED_WITH_TOKENIZER if key in given}
            if isinstance(tokenizer, str | os.PathLike):
                trust = given.get("trust_remote_code")
                tokenizer = load_tokenizer(tokenizer, trust_remote_code=trust)
            if path := find_file(name, given | ({"gguf_file": gguf_file} if gguf_file else {})):
                tokenizer = load_gguf_tokenizer(path, tokenizer)
                model, config, absent = load_gguf_model(path, given), {}, set[str]()
            else:
                config = check_model(name, applies_adapter=True, **shared)
                if tokenizer is None:
                    tokenizer = load_tokenizer(name, **shared)
                model, absent = load_model(name, given, config)
        lm = cls(model, tokenizer, processor=processor, prepack_weights=prepack_weights, **options)
        lm._as_saved, lm._trusts_remote_code = config, bool(shared.get("trust_remote_code"))
        hub_options = {key: value for key, value in shared.items() if key in HUB_OPTIONS}
        lm._saved_tower = SavedTower("" if path else name, hub_options, lm._saved_tower.dtype)
        lm._random_weights = {
            key: version_of(weight)
            for key, weight in model.named_parameters()
            if key in absent and "audio" not in key
        }
        return lm

    def add_embeddings(self, embeddings: torch.Tensor | NDArray[np.floating]) -> list[int]:
        from ._traits import find_language_model

        self._engine.check_alive()
        # The model may have been cast since it was given, or have parts in several dtypes.
        weights = find_language_model(self.model).get_input_embeddings().parameters()
        if (weight := next(weights, None)) is not None and weight.itemsize > 1:
            self._front.inputs.use_dtype(weight.dtype)
        return super().add_embeddings(embeddings)

    def _image_encoder(self) -> ImageEncoder:
        from .._images.source import ImageSource
        from ._follower import TorchFollower
        from ._images import FollowedEncoder
        from ._traits import find_language_model

        saved, weights = self._saved_tower, dict(find_language_model(self.model).named_parameters())
        for key, version in self._random_weights.items():
            if key not in weights or version_of(weights[key]) == version:
                raise ValueError(
                    f"{saved.name!r} lacks weights of its vision tower, such as {key!r}, which "
                    "are random; use a checkpoint that has them, or give them to update_weights"
                )
        follower = cast(TorchFollower, self._follower)

        def on_load(tower: PreTrainedModel) -> None:
            saved.check_loaded(tower)
            # It is read as the model was, and then cast if the model has been since.
            if (dtype := find_language_model(follower.model).dtype) != saved.dtype:
                tower.to(dtype)

        source = ImageSource(
            saved.name,
            saved.hub_options,
            self._trusts_remote_code,
            saved.dtype,
            self._engine.info.device,  # where an offloaded model runs
            copy_model=follower.copy_for_images,
            processor=self._processor,
            on_load=on_load,
        )
        return FollowedEncoder(source, follower)

    def _prepare_update(self, source: WeightSource) -> Write:
        from .._checkpoints.weights.layout import Layout
        from . import _traits

        inner = _traits.find_language_model(self.model)
        if not _traits.is_plain(inner):
            raise ValueError(
                "the weights of a quantised, offloaded or GGUF model can't be updated; "
                "load it again"
            )
        layout = Layout(inner, inner.dtype, self._as_saved)
        weights = layout.read(source, _traits.spare_bytes(inner) or 0)
        with exclusive(self.device):
            checksums = self._saved_tower.checksums(weights.for_other_media.items())

        @torch.inference_mode()  # the model may have been made in that mode
        def write() -> None:
            for name, tensor in weights:
                layout.own[name].copy_(tensor)
            if self._saved_tower.take_update(checksums):
                self._front.drop_images("update_weights changed the vision tower")

        return functools.partial(self._engine.call, write)


@contextlib.contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    with on_device(device), unwatched():
        yield
