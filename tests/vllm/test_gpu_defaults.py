"""What GPUs run by default, as far as a CPU can run it."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from genlm.backend.llm import ReferenceVirtualLM

from ..support import (
    Oracle,
    assert_close,
    assert_rows,
    counted,
    load_plain,
    save_tiny_model,
    tokens,
)
from ..support.ahead import run_overlapped_traffic
from ..support.engines import start
from ..support.grammars import assert_a_pass_for_each_choice
from ..support.internals import audit, engine_of
from ..support.traffic import run_traffic
from ..support.vllm_inputs import exercise_soft_prompts

pytestmark = pytest.mark.slow


def save_in_fp8(path):
    """A Llama in compressed-tensors' FP8_DYNAMIC scheme."""
    folder = Path(save_tiny_model(path, hidden_size=128, num_attention_heads=4))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": group},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


async def test_a_compiled_model(tiny_model, tiny_oracle, tmp_path, rng):
    with start(tiny_model, {"enforce_eager": False}) as lm:
        assert engine_of(lm).launch.llm.vllm_config.compilation_config.mode > 0
        assert lm.token_exact_kv
        await run_overlapped_traffic(lm, {None: tiny_oracle}, rng, rounds=3, size=12)
        await exercise_soft_prompts(lm, {None: tiny_oracle}, rng)
        new = Oracle(load_plain(save_tiny_model(tmp_path, seed=1)))
        lm.update_weights(tmp_path)
        await run_traffic(lm, {None: new}, rng, rounds=1, size=24)
        audit(lm)


async def test_an_fp8_checkpoint_against_stock_vllm(tmp_path, rng):
    folder, prompt = save_in_fp8(tmp_path), tokens(rng, 40)
    forks, continuation = [[*prompt, token] for token in range(4)], tokens(rng, 5)
    with start(folder) as lm:
        assert engine_of(lm).launch.llm.vllm_config.model_config.quantization
        await lm.next_token_logprobs(prompt)
        with counted(lm) as used:
            rows = await lm.batch_next_token_logprobs(forks)
        assert used.tokens_computed == len(forks)
        scores = await lm.score(prompt, continuation)
    prefixes = [prompt + continuation[:n] for n in range(5)]
    reference = ReferenceVirtualLM.from_name(folder, {"kv_cache_memory_bytes": 1 << 25})
    try:
        expected = await reference.batch_next_token_logprobs(forks + prefixes)
    finally:
        reference.cleanup()
    assert_close(rows, expected[: len(forks)])
    assert_close(scores, expected[len(forks) :][range(5), continuation])


async def test_experts_under_data_parallelism(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    kinds = transformers.MixtralForCausalLM, transformers.MixtralConfig
    folder = save_tiny_model(tmp_path, *kinds, num_local_experts=4, head_dim=32)
    opts = {"data_parallel_size": 2, "worker_cls": "tests.plugins.workers.RoutesBetweenEngines"}
    with start(folder, opts) as lm:
        assert lm.token_exact_kv
        oracles = {None: Oracle(load_plain(folder))}
        await run_overlapped_traffic(lm, oracles, rng, rounds=3, size=12)
        await exercise_soft_prompts(lm, oracles, rng)
        audit(lm)


async def test_latent_attention(tmp_path, rng):
    latent = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
    }  # the only size that a CPU's kernel takes
    heads = {"q_lora_rank": 32, "qk_nope_head_dim": 128, "v_head_dim": 128}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    routing = {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    kinds = transformers.DeepseekV3ForCausalLM, transformers.DeepseekV3Config
    config = latent | heads | experts | routing
    folder = save_tiny_model(
        tmp_path, *kinds, first_k_dense_replace=1, initializer_range=0.08, **config
    )
    oracle, prompt = Oracle(load_plain(folder)), tokens(rng, 70)
    with pytest.warns(UserWarning, match="KV state is not reused"):
        lm = start(folder, {"kv_cache_memory_bytes": 1 << 26})
    with lm:
        assert "kv_reuse=none" in repr(lm)
        await lm.next_token_logprobs(prompt)
        with counted(lm) as used:
            assert_rows([await lm.next_token_logprobs([*prompt, 1])], [[*prompt, 1]], oracle)
        assert used.tokens_computed == 71
        await assert_a_pass_for_each_choice(lm, rng)
        await run_traffic(lm, {None: oracle}, rng, rounds=3, size=12)
        audit(lm)
