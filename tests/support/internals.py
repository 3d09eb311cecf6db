"""The tests' way into a model's private parts."""

from genlm.backend.llm.hf._lean_layer import LeanLayer

from .models import running


def lean_layers(lm):
    return sum(isinstance(module.forward, LeanLayer) for module in running(lm).modules())
