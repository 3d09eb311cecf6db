"""The vLLM backend. Importing it does not import vLLM."""

from ._model import AsyncVirtualLM

__all__ = ["AsyncVirtualLM"]
