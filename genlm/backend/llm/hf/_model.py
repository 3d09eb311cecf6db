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
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    from .._images.encoder import ImageEncoder

_SHARED_WITH_TOKENIZER = (*HUB_OPTIONS, "trust_remote_code")


class AsyncTransformer(_LocalLM):
    """A transformers causal language model, with automatic batching and KV reuse.

    The model object stays usable, and its weights are shared. Later calls follow changes to its
    weights, modules, hooks, dtype, device and peft adapters. The manual lists the few changes that
    need `clear_cache()`. A torch optimizer's step waits for the calls made so far, and other
    threads' calls during it raise `BackendError`.

    Args:
        hf_model: A causal language model, already on its device. It may be wrapped, as by peft,
            `torch.compile` or `DataParallel`.
        hf_tokenizer: Its tokenizer.
        processor: Its processor, for `add_images`. By default, that of the model's checkpoint.
        prepack_weights: On an x86 CPU, keep a second copy of a float32 model's linear layers in a
            faster layout, if that takes at most 2 GiB.
        **options: `kv_cache_bytes` bounds the KV state that is kept, and `prefill_step_size` the
            tokens in one step. `cache_size` and `device`, which is where rows are
            returned, are as for every backend.

    Attributes:
        model: The transformers model, until `cleanup()`.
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

        Args:
            model_id: The model's name or path.
            bitsandbytes_opts: Arguments for `BitsAndBytesConfig`, to quantise the model.
            hf_opts: Arguments for `AutoModelForCausalLM.from_pretrained`. `device_map` defaults
                to `"auto"`. `dtype` (or `torch_dtype`) defaults to the checkpoint's, but on a CPU
                to float32, up to about 2 billion parameters. Those that say where the files are,
                such as `revision`, `token` and `trust_remote_code`, go to the tokenizer too.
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
        source = ImageSource(
            saved.name,
            saved.hub_options,
            self._trusts_remote_code,
            saved.dtype,
            self.device,
            copy_model=follower.copy_for_images,
            processor=self._processor,
            on_load=saved.check_loaded,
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
