"""Faults to plant in a running vLLM worker's reload. Imported by the engine's processes."""

import contextlib
from unittest.mock import patch

from genlm.backend.llm.vllm._internals import reload as internals


class Faults:
    """A `worker_extension_cls`."""

    def derive_a_tensor(self):
        """As a router does on ROCm, in a layer that is written in place."""
        layer = self.get_model().model.embed_tokens
        layer = getattr(layer, "base_layer", layer)
        process = layer.quant_method.process_weights_after_loading

        def process_and_derive(each):
            process(each)
            layer.doubled = layer.weight.data * 2

        layer.quant_method.process_weights_after_loading = process_and_derive
        self.captured = layer.doubled = layer.weight.data * 2

    def derived_value(self):
        return self.captured[3, 5].item()

    def plant(self, fault):
        model = self.get_model()
        load_weights = model.load_weights

        def lose_a_weight(weights):
            return {*load_weights(weights), "model.layers.1.self_attn.o_proj.weight"}

        def keep_the_old_copy(layer):
            layer.cpu_linear = copies[layer]

        copies = {layer: vars(layer).get("cpu_linear") for layer in model.modules()}
        patch.stopall()
        patches = {
            "stale head": patch.object(internals, "repack", keep_the_old_copy),
            "unpacked experts": patch.object(
                internals, "repacking_experts", contextlib.nullcontext
            ),
            "lost weight": patch.object(model, "load_weights", lose_a_weight),
            "no room": patch.object(self, "reload_weights", side_effect=MemoryError("no room")),
        }
        patches[fault].start()
