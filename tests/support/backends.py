"""The backends that the contract tests run on, and how each loads the tiny model."""

import pytest

OPTIONS = {
    "custom": {},
    "mock": {},
    "hf": {},
    "llama_cpp": {"gguf_file": "model.gguf"},
    "mlx": {},
    "remote": {},  # served on transformers
    "vllm": {
        "engine_opts": {
            "dtype": "float32",
            "kv_cache_memory_bytes": 32 << 20,
            "enable_lora": True,
            "max_loras": 4,
            "max_lora_rank": 8,
        }
    },
}


on_vllm = pytest.mark.parametrize("backend", ["vllm"])
loading_weights = pytest.mark.parametrize("backend", ["hf", "mlx", "vllm"])
with_weights = pytest.mark.parametrize("backend", ["hf", "mlx", "remote", "vllm"])
with_kv = pytest.mark.parametrize("backend", ["hf", "llama_cpp", "mlx", "remote", "vllm"])
