"""The MLX backend."""

from ._model import AsyncMlxLM

__all__ = ["AsyncMlxLM"]
