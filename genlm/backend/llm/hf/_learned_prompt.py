"""peft's prompt tuning and p-tuning, which only put embeddings before each context."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn

_TYPES = ("PROMPT_TUNING", "P_TUNING")


class LearnedPrompt:
    """Lets the backend's copy of a peft model run without putting its prompt first.

    Attributes:
        length: That of the prompt, or 0 if the model applies none.
        added: How many positions a call of the model puts first now.
    """

    def __init__(self, model: nn.Module) -> None:
        self._wrapper = cast(Any, next(filter(_applies_prompt, model.modules()), None))
        self.length = self.added = 0
        if self._wrapper is not None:
            self.length = self.added = self._wrapper.active_peft_config.num_virtual_tokens
            self._wrapper.forward = self._forward

    def embeddings(self) -> torch.Tensor:
        """[length, embedding size], from the weights as they are now."""
        prompts: torch.Tensor = self._wrapper.get_prompt(batch_size=1)
        return prompts[0]

    @contextlib.contextmanager
    def left_out(self, is_left_out: bool = True) -> Iterator[None]:
        before, self.added = self.added, 0 if is_left_out else self.added
        try:
            yield
        finally:
            self.added = before

    def _forward(self, *args: object, **kwargs: object) -> object:
        if self.added:
            return type(self._wrapper).forward(self._wrapper, *args, **kwargs)
        return self._wrapper.base_model(*args, **kwargs)


def _applies_prompt(module: Any) -> bool:
    """`disable_adapter` replaces `forward`, and afterwards leaves the class's own in its place."""
    kind = type(module)
    return (
        (kind.__module__, kind.__name__) == ("peft.peft_model", "PeftModelForCausalLM")
        and module.active_peft_config.peft_type in _TYPES
        and getattr(module.forward, "__code__", None) is kind.forward.__code__
    )
