"""Language models that answer concurrent next-token queries."""

from ._loading import load_model_by_name
from .base import AsyncLM
from .errors import (
    BackendError,
    EngineDeadError,
    EngineStartError,
    ModelClosedError,
    NonFiniteError,
    QueryResetError,
)
from .hf import AsyncTransformer
from .llama_cpp import AsyncLlamaCppLM
from .mlx import AsyncMlxLM
from .mock import MockAsyncLM
from .results import SampledToken, Stats, TopLogprobs
from .vllm import AsyncVirtualLM
from .vllm_reference import ReferenceVirtualLM

__all__ = [
    "AsyncLM",
    "AsyncLlamaCppLM",
    "AsyncMlxLM",
    "AsyncTransformer",
    "AsyncVirtualLM",
    "BackendError",
    "EngineDeadError",
    "EngineStartError",
    "MockAsyncLM",
    "ModelClosedError",
    "NonFiniteError",
    "QueryResetError",
    "ReferenceVirtualLM",
    "SampledToken",
    "Stats",
    "TopLogprobs",
    "load_model_by_name",
]
