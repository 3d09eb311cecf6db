"""The llama.cpp backend."""

from ._model import AsyncLlamaCppLM

__all__ = ["AsyncLlamaCppLM"]
