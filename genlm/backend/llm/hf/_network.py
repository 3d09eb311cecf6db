"""A transformers model as a `Network`."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import ModelOutput

from .._checkpoints import positions
from .._checkpoints.adapter_sources import applies_lora_weight
from .._checkpoints.layer_names import LayerNames
from .._checkpoints.special_tokens import end_ids, placeholder_ids
from .._inputs import FIRST_INPUT_ID
from .._local.inputs import InputKind, Runs
from .._local.lora import Adapters
from .._local.network import PROBE_ERRORS, CodeTraits, Network, Packed, UnsupportedModelError
from .._reduce.reduce import Indices
from .._reduce.transfer import upload
from .._schedule.engine import ModelInfo
from .._tokens import Tokens
from . import _inputs, _traits
from ._attention import IMPLEMENTATION, PooledAttention, RecurrentCache, current_attention
from ._device import without_cudnn_attention
from ._learned_prompt import LearnedPrompt
from ._module_copy import ModuleCopy, sample_logits
from ._position_trace import trace_positions
from ._prepack import PrepackedLinear, linear_is_patched, prepack

_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")


class TorchNetwork(Network[torch.Tensor]):
    array_type = torch.Tensor
    _not_pooled: str | None  # why its attention can't be replaced with ours

    def __init__(self, module_copy: ModuleCopy, prepack_weights: bool) -> None:
        model, configs, originals_logits = module_copy
        self._model = model
        self._inner = _traits.find_language_model(model)
        self._embeddings = self._inner.get_input_embeddings()
        self._device = _device_of(self._embeddings)
        self._prepack_weights = prepack_weights
        self._prepacked: list[PrepackedLinear] = []
        self._pool = {}
        self.adapters = Adapters()
        config = self._inner.config.get_text_config(decoder=True)
        self._read_traits(config, configs)
        if originals_logits is not None and self._is_patched:
            self._check_copy(sample_logits(model), originals_logits)
        if not self._not_pooled:  # or else its attention is the user's own
            _traits.keep_attention_whole(model)
            self._not_pooled = _traits.why_attention_is_its_own(model, config)
        self._own_attention = [(c, c._attn_implementation) for c in configs]
        self._attention = config._attn_implementation
        self._packing = False
        self._prompt = LearnedPrompt(model)
        self.prompt_length = self._prompt.length
        for each in configs:
            each.output_hidden_states = each.output_attentions = False
        if (trunk := self._inner.get_decoder()) is not self._inner:
            trunk.forward = functools.partial(self._run_trunk, trunk.forward)
        parameters = inspect.signature(type(self._inner).forward).parameters
        self._cache_name = next((n for n in _CACHE_NAMES if n in parameters), _CACHE_NAMES[0])
        with self._prompt.left_out():
            self._takes_positions = self._counts_from_zero() and "position_ids" in parameters
        self._note_hidden_size()
        self._not_packed = _traits.why_not_packed(self._inner, config)
        if not self._takes_positions:
            self._not_packed = self._not_packed or "it can't be told the positions of its tokens"

    def reference(self, tokens: Indices, **inputs: object) -> torch.Tensor:
        self._set_packing(False)
        self.adapters.route(np.zeros(tokens.size, dtype=np.int64))
        if self.inputs.kinds and (is_input := tokens >= FIRST_INPUT_ID).any():
            embeddings = self.embed(np.where(is_input, 0, tokens))
            given = self.inputs.embeddings(tokens[is_input]).to(embeddings)
            embeddings[upload(is_input, embeddings.device)] = given
            runs = [self.inputs.runs(Tokens.from_ids(row)) for row in tokens]
            # Without positions, Qwen would go on from those of the last image that it was given.
            inputs |= self._layout(tokens, 0, runs, needs_positions=not self._virtual_tokens)
            inputs["inputs_embeds"] = embeddings
        else:
            inputs["input_ids"] = self._tensor(tokens)
        return self._call({"use_cache": False, **inputs}, tokens.shape[1])[0]

    def run_batch(
        self,
        tokens: Indices,
        adapter_id: int,
        rows: list[Indices],
        start: int | None,
        state: object,
        runs: Sequence[Runs] = (),
    ) -> tuple[Iterator[torch.Tensor], object]:
        self._set_packing(False)
        inputs = self._layout(tokens, start or 0, runs, needs_positions=bool(start))
        inputs["use_cache"] = start is not None
        if state is not None:
            inputs[self._cache_name] = state
        call = self._caller(tokens, inputs, keeps_kv=start is not None)

        def call_model() -> torch.Tensor:
            nonlocal state
            logits, state = call()
            return logits

        chunks = self._run(call_model, np.full(tokens.size, adapter_id), rows)
        return chunks, state

    def run_packed(self, packed: Packed, rows: list[Indices]) -> Iterator[torch.Tensor]:
        if self._not_packed:
            raise UnsupportedModelError(self._not_packed)
        inputs = {
            # Without one, jumps in position would be masked.
            "attention_mask": torch.ones(
                1, len(packed.tokens), dtype=torch.long, device=self._device
            ),
            "use_cache": False,
        }
        logits = self._run_on_pool(packed, 1, rows, inputs)
        if not self._pool:
            raise UnsupportedModelError("it does not use transformers' attention interface")
        return logits

    def run_hybrid(
        self, packed: Packed, contexts: int, rows: list[Indices], state: object
    ) -> tuple[Iterator[torch.Tensor], object]:
        if state is None:
            state = RecurrentCache(self._inner.config)
        inputs = {self._cache_name: state, "use_cache": True}
        return self._run_on_pool(packed, contexts, rows, inputs), state

    def why_no_inputs(self, kind: InputKind) -> str | None:
        if any(kind) and self._virtual_tokens:
            return "peft's learned prompts drop an image's own positions and attention"
        is_stable = self.stable_length >= self.info.max_context_length
        if kind.axes and not (self._takes_positions and is_stable):
            return "it can't be told the positions of an image"
        return _inputs.why_no_inputs(self._inner, self._attention, kind)

    def embed(self, tokens: Indices) -> torch.Tensor:
        self.adapters.route(np.zeros(tokens.size, dtype=np.int64))
        embeddings: torch.Tensor = self._embeddings(self._tensor(tokens))
        return embeddings

    def read_custom_code(self) -> CodeTraits:
        def forward(*shape: int) -> torch.Tensor:
            return self.reference(np.random.default_rng(0).integers(limit, size=shape))

        limit = self.info.num_embeddings
        sizes = {size for parameter in self._model.parameters() for size in parameter.shape}
        settings = (value for config, _ in self._own_attention for value in vars(config).values())
        sizes |= {value for value in settings if isinstance(value, int)}
        with self._prompt.left_out():  # which would hide the length from the trace
            return trace_positions(forward, sizes, self.info.max_context_length)

    def join(self, arrays: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(arrays)

    def separate(self, array: torch.Tensor) -> list[torch.Tensor]:
        return [row.clone() for row in array.split(1)]

    def find_layer(self, name: str) -> tuple[str, int, int] | None:
        if (own := self._names.find(name)) is None:
            return None
        layer = self._inner.get_submodule(own)
        if layer is self._embeddings and isinstance(layer, nn.Embedding):
            return own, layer.num_embeddings, layer.embedding_dim
        if isinstance(layer, Conv1D):
            return own, layer.nx, layer.nf
        if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
            return own, layer.in_features, layer.out_features
        return None

    def find_parameter(self, name: str) -> torch.Tensor | None:
        layer, _, attribute = name.rpartition(".")
        own = self._names.find(layer)
        found = own and getattr(self._inner.get_submodule(own), attribute, None)
        return found if isinstance(found, torch.Tensor) and not found.is_meta else None

    def adapt(self, name: str) -> None:
        layer = self._inner.get_submodule(name)
        scale = getattr(layer, "embed_scale", None)  # Gemma's embedding scales its own output
        layer.forward = functools.partial(_adapted, layer.forward, self.adapters, name, scale)

    def upload(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(_device_of(self._inner.get_submodule(name)))

    def prepack(self) -> None:
        # Prepacked layers stand in for torch's code, and so would skip a patch to it.
        if self._prepack_weights and not (self._is_patched and linear_is_patched()):
            self._prepacked += prepack(self._model)

    def reread_weights(self, parameter_ids: Collection[int]) -> None:
        for layer in self._prepacked:
            layer.reread(parameter_ids)

    def applies_lora_weight(self, weight: torch.Tensor) -> bool:
        return applies_lora_weight(self._model, weight)

    def close(self) -> None:
        self.adapters.loaded.clear()
        self._prepacked.clear()
        if vars(self._model):
            for module in list(self._model.modules()):
                vars(module).clear()  # a replaced `forward` makes a cycle

    def _run_on_pool(
        self, packed: Packed, contexts: int, rows: list[Indices], inputs: dict[str, object]
    ) -> Iterator[torch.Tensor]:
        if self._not_pooled:
            raise UnsupportedModelError(self._not_pooled)
        self._set_packing(True)
        if self.inputs.kinds and (grid := self._grid_of(packed)) is not None:
            inputs["position_ids"] = self._tensor(grid.reshape(len(grid), contexts, -1))
        elif self._takes_positions:
            inputs["position_ids"] = self._tensor(packed.positions.reshape(contexts, -1))
        call = self._caller(packed.tokens.reshape(contexts, -1), inputs, keeps_kv=True)
        attention = PooledAttention(packed, self._pool)
        token = current_attention.set(attention)
        try:
            with self._fastest_mode():
                logits = self._run(lambda: call()[0], packed.adapter_ids, rows)
        finally:
            current_attention.reset(token)
        if attention.calls != len(self._pool):
            raise UnsupportedModelError("it attends a different number of times in each step")
        return logits

    def _grid_of(self, packed: Packed) -> Indices | None:
        runs, positions = zip(*((b.runs, b.positions) for b in packed.branches), strict=True)
        return _inputs.m_rope_positions(runs, positions)

    def _layout(
        self, tokens: Indices, start: int, runs: Sequence[Runs], needs_positions: bool
    ) -> dict[str, object]:
        """The arguments that say where a batch's tokens stand, and which are two-way."""
        end = start + tokens.shape[1]
        span, arrays = np.arange(start, end), _inputs.token_types(self._inner, runs, start, end)
        if (grid := _inputs.m_rope_positions(runs, [span] * len(runs))) is not None:
            arrays["position_ids"] = grid.reshape(-1, *tokens.shape)
        elif needs_positions and self._takes_positions:
            arrays["position_ids"] = np.tile(span, (len(tokens), 1))
        return {name: self._tensor(array) for name, array in arrays.items()}

    def _caller(
        self, tokens: Indices, inputs: dict[str, object], keeps_kv: bool
    ) -> Callable[[], tuple[torch.Tensor, object]]:
        """What calls the model on [contexts, length] tokens, of which some may be no text."""
        call = functools.partial(self._call, inputs, tokens.shape[1])
        if not (self.inputs.kinds or self.prompt_length):
            inputs["input_ids"] = self._tensor(tokens)
            return call
        is_given = (tokens < 0) | (tokens >= FIRST_INPUT_ID)
        stand_in = self.info.num_embeddings - 1
        inputs["input_ids"] = self._tensor(np.where(is_given, stand_in, tokens))
        given = self._given(tokens[is_given]) if is_given.any() else None

        def call_with_embeddings() -> tuple[torch.Tensor, object]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._prompt.left_out(keeps_kv))
                if given is not None:
                    stack.enter_context(_inputs.embedding_as(self._embeddings, is_given, given))
                return call()

        return call_with_embeddings

    def _given(self, ids: Indices) -> torch.Tensor:
        """The embeddings for ids of inputs and of the learned prompt."""
        if not (in_prompt := ids < 0).any():
            return self.inputs.embeddings(ids)
        prompt = self._prompt.embeddings()
        given = prompt[upload(np.minimum(ids, 0), prompt.device)]
        if not in_prompt.all():
            others = self.inputs.embeddings(ids[~in_prompt])
            given[upload(~in_prompt, given.device)] = others.to(given)
        return given

    @functools.cached_property
    def _names(self) -> LayerNames:
        return LayerNames(name for name, _ in self._inner.named_modules(remove_duplicate=False))

    def _read_traits(self, config: PreTrainedConfig, configs: list[PreTrainedConfig]) -> None:
        model = self._model
        self._virtual_tokens = virtual = _traits.virtual_tokens(model)
        self.info = ModelInfo(
            "hf",
            max_context_length=positions.context_limit(config) - virtual,
            num_embeddings=getattr(self._embeddings, "num_embeddings", None) or config.vocab_size,
            name=self._inner.name_or_path,
            dtype=str(self._inner.dtype).removeprefix("torch."),
            device=str(self._device),
            end_ids=end_ids(getattr(self._inner, "generation_config", None), config),
            placeholder_ids=placeholder_ids(self._inner.config),
            embedding_size=getattr(self._embeddings, "embedding_dim", None)
            or getattr(config, "hidden_size", None),
        )
        self.window = getattr(config, "sliding_window", None) or 0
        self.stable_length = positions.longrope_length(config) - virtual
        calls = _traits.find_calls(model, configs)
        self.has_custom_code = bool(calls.patched) or _traits.has_custom_code(model)
        self.structure = hash((_traits.structure(model, configs), calls.fingerprint))
        self._is_patched = bool(calls.patched)
        self._not_pooled = _traits.why_attention_is_its_own(model, config)
        self.is_low_precision = _traits.is_low_precision(model)
        self.why_only_whole_passes = _traits.why_only_whole_passes(model)
        self.default_kv_bytes = _traits.spare_bytes(model) or self.default_kv_bytes
        self.on_cpu = self._device.type == "cpu" and all(
            parameter.device.type in ("cpu", "meta") for parameter in model.parameters()
        )
        if all(parameter.device.type == "cpu" for parameter in model.parameters()):
            self.lazy_bytes = self.default_kv_bytes
            self.default_step_size = 512  # larger activations come from the OS for every layer
        plain = _traits.is_plain(model) and not self.has_custom_code
        self._fastest_mode = torch.inference_mode if plain else torch.no_grad

    def _tensor(self, array: Indices) -> torch.Tensor:
        return upload(array, self._device)

    def _call(self, inputs: dict[str, Any], length: int) -> tuple[torch.Tensor, object]:
        """The model's logits and its cache."""
        with without_cudnn_attention():
            output = self._model(**inputs, return_dict=True)
        logits = output.logits
        if self._trunk_output is None:  # prompt tuning puts its own positions first
            logits = logits[:, -length:]
        return logits, getattr(output, self._cache_name, None)

    @torch.no_grad()
    def _counts_from_zero(self) -> bool:
        """Whether position ids from 0 change nothing. Raises if the model can't be called."""
        tokens = np.arange(3, 7)[None] % self.info.num_embeddings
        try:
            plain = self.reference(tokens)
        except (AttributeError, TypeError) as error:
            raise UnsupportedModelError(
                f"{type(self._model).__name__} must take input_ids, use_cache and return_dict, and "
                f"return logits, as a causal language model does ({error})"
            ) from error
        if plain.shape[:-1] != tokens.shape:
            raise UnsupportedModelError("the model must return logits for each of its tokens")
        try:
            told = self.reference(tokens, position_ids=self._tensor(np.arange(4)[None]))
        except PROBE_ERRORS:
            return False
        return torch.allclose(told, plain, rtol=1e-4, atol=1e-5, equal_nan=True)

    def _set_packing(self, packing: bool) -> None:
        if packing != self._packing:
            self._packing = packing
            for config, own in self._own_attention:
                config._attn_implementation_internal = IMPLEMENTATION if packing else own

    def _take_rows(self, batch: torch.Tensor, rows: Indices) -> torch.Tensor:
        return batch.flatten(0, 1).index_select(0, upload(rows, batch.device))

    def _as_tensor(self, array: torch.Tensor) -> torch.Tensor:
        return array

    def _hidden_of(self, trunk_output: object) -> object:
        return getattr(trunk_output, "last_hidden_state", None)

    def _select_hidden(
        self, trunk_output: ModelOutput, select: Callable[[torch.Tensor], torch.Tensor]
    ) -> object:
        output = copy.copy(trunk_output)
        hidden, added = output["last_hidden_state"], self._prompt.added
        output["last_hidden_state"] = select(hidden[:, added:] if added else hidden)
        return output


def _device_of(module: nn.Module) -> torch.device:
    # torch's own 8-bit layers have neither parameters nor buffers, and run on the CPU.
    device = next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0)).device
    if device.type == "meta":  # offloaded by accelerate, which brings it in for each call
        hook = getattr(module, "_hf_hook", None)
        return torch.device(getattr(hook, "execution_device", None) or "cpu")
    return device


def _adapted(
    forward: Callable[..., torch.Tensor],
    adapters: Adapters[torch.Tensor],
    name: str,
    scale: torch.Tensor | float | None,
    x: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    out = forward(x, *args, **kwargs)
    for run, (down, up) in adapters.updates(name, out.shape):
        if x.is_floating_point():
            update = x[..., run, :].to(down) @ down @ up
        else:
            update = down[x[..., run].to(down.device)] @ up * (1 if scale is None else scale)
        out[..., run, :] += update.to(out.device)
    return out
