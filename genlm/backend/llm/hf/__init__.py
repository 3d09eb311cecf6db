"""The transformers backend."""

from ._model import AsyncTransformer

__all__ = ["AsyncTransformer"]
