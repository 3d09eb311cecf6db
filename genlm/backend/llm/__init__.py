"""Language models that answer concurrent next-token queries."""

from ._llamppl import for_llamppl
from ._loading import load_model_by_name
from .base import AsyncLM
from .custom import CustomLM
from .errors import (
    BackendError,
    EngineDeadError,
    EngineStartError,
    KVCacheWarning,
    ModelClosedError,
    NonFiniteError,
    QueryResetError,
)
from .grammar import Grammar
from .hf import AsyncTransformer
from .llama_cpp import AsyncLlamaCppLM
from .mlx import AsyncMlxLM
from .mock import MockAsyncLM
from .posterior import Particle, Posterior
from .remote import RemoteLM
from .results import Analysis, Generation, SampledToken, Stats, StreamStep, TopLogprobs
from .vllm import AsyncVirtualLM
from .vllm_reference import ReferenceVirtualLM

__all__ = [
    "Analysis",
    "AsyncLM",
    "AsyncLlamaCppLM",
    "AsyncMlxLM",
    "AsyncTransformer",
    "AsyncVirtualLM",
    "BackendError",
    "CustomLM",
    "EngineDeadError",
    "EngineStartError",
    "Generation",
    "Grammar",
    "KVCacheWarning",
    "MockAsyncLM",
    "ModelClosedError",
    "NonFiniteError",
    "Particle",
    "Posterior",
    "QueryResetError",
    "ReferenceVirtualLM",
    "RemoteLM",
    "SampledToken",
    "Stats",
    "StreamStep",
    "TopLogprobs",
    "for_llamppl",
    "load_model_by_name",
]
