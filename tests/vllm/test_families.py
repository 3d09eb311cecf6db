"""Token-exact reuse for windowed, multimodal and recurrent models, on real engines.

A windowed family and two hybrids run by default. `--all-families` adds the rest.
"""

import asyncio
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from genlm.backend import AsyncVirtualLM

from ..support import Oracle, assert_close, counted, make_tokenizer, save_adapter, tokens
from ..traffic import run_traffic
from ..updates import exercise_updates

SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 320,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def layers(*types):
    """Give two full layers: with one, each block is in one piece, which hides wrong copies."""
    return {"layer_types": list(types), "num_hidden_layers": len(types)}


WINDOW = {"sliding_window": 24, **layers(SLIDING, SLIDING, FULL, SLIDING, FULL)}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GATED_DELTA = {
    **layers(LINEAR, FULL, LINEAR, FULL),
    "initializer_range": 0.05,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "head_dim": 64,
}
GRANITE = {
    **layers("mamba", "attention", "mamba", "mamba", "attention"),
    "hidden_size": 256,
    "head_dim": 128,
    "initializer_range": 0.05,
    "mamba_n_heads": 8,
    "mamba_d_state": 128,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
}
NEMOTRON = {
    "hybrid_override_pattern": "M*-M*",
    "num_hidden_layers": 5,
    "mamba_num_heads": 8,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 1,
    "chunk_size": 32,
}
MAMBA_2 = {"hidden_size": 256, "num_heads": 8, "head_dim": 64, "n_groups": 1, "chunk_size": 32}
M_ROPE = {
    "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
FAMILIES = {
    "gemma3_text": WINDOW,
    "granitemoehybrid": GRANITE,
    "gemma2": WINDOW | {"attn_implementation": "eager"},
    "gemma4_text": WINDOW | {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "gpt_oss": EXPERTS | {"sliding_window": 24, "attn_implementation": "eager"},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 32, "no_rope_layers": [1, 1, 0], "intermediate_size_mlp": 64}
    | {"num_experts_per_tok": 1},
    "olmo3": WINDOW,
    "mistral": {"sliding_window": 24},
    "qwen2_vl": {
        "text_config": SMALL | M_ROPE,
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 1},
    },
    "gemma3": {
        "text_config": SMALL | WINDOW,
        "vision_config": VISION | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5_text": GATED_DELTA,
    "qwen3_next": GATED_DELTA
    | {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "nemotron_h": NEMOTRON,
    "lfm2": layers("conv", FULL, "conv", FULL) | {"conv_dim": 64, "block_dim": 64},
    "mamba2": MAMBA_2 | {"initializer_range": 0.05, "intermediate_size": 512},
}
IN_CI = ("gemma3_text", "granitemoehybrid", "lfm2")
STARVED = {
    "num_gpu_blocks_override": 48,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 28,
}
PLUGINS = {
    "worker_cls": "tests.vllm.plugins.CopiesAsOnAGpu",
    "worker_extension_cls": "tests.vllm.plugins.Inspector",
}


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        everything = metafunc.config.getoption("all_families")
        metafunc.parametrize("family", FAMILIES if everything else IN_CI)


def save(family, path):
    settings = FAMILIES[family]
    multimodal = "text_config" in settings
    config = AutoConfig.for_model(family, **settings if multimodal else SMALL | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        model = auto.from_config(config)
    model.save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return Oracle(model)


def start(path, engine_opts):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*whole blocks only")
        return AsyncVirtualLM.from_name(path, engine_opts, cache_size=0)


async def assert_one_token_per_context(lm, oracles, rng):
    """An SMC run past the window, with a fork that comes late, and then scores."""
    prompt = tokens(rng, 117)
    for name, oracle in oracles.items():
        history = [[[*prompt, token] for token in range(6)]]
        with counted(lm) as used:
            await lm.batch_next_token_logprobs(history[0], name)
        assert used.tokens_computed == 117 + 6
        for step in range(4):
            parents = [*rng.choices(history[-1], k=5), rng.choice(history[max(step - 1, 0)])]
            history.append([[*parent, 10 * step + n] for n, parent in enumerate(parents)])
            with counted(lm) as used:
                rows = await asyncio.gather(*[lm.next_token_logprobs(c, name) for c in history[-1]])
            assert (used.forward_steps, used.tokens_computed) == (1, 6)
            for row, context in zip(rows, history[-1], strict=True):
                assert_close(row, oracle.row(context), oracle.tolerance)
        pairs = [(history[-1][0], [n, *tokens(rng, 9)]) for n in range(4)]
        with counted(lm) as used:
            scores = await lm.batch_score(pairs, name)
        assert used.tokens_computed <= 40
        assert_close(scores[0], oracle.score(*pairs[0]), oracle.tolerance)


async def assert_forks_at_the_end_of_a_block(lm, oracle, rng):
    block = max(lm._engine.report.block_size, 32)  # it is 1 where no layer attends
    parent = tokens(rng, min(block, lm.max_context_length - 1) - 3)
    for _ in range(4):
        lm.cache_kv(parent)
        children = [[*parent, token] for token in range(3)]
        with counted(lm) as used:
            rows = await lm.batch_next_token_logprobs(children)
        assert used.tokens_computed == len(children)
        for row, child in zip(rows, children, strict=True):
            assert_close(row, oracle.row(child), oracle.tolerance)
        parent = children[-1]


@pytest.mark.equivalence
async def test_a_family_on_vllm(family, tmp_path, rng):
    oracle = save(family, tmp_path)
    with start(tmp_path, STARVED | PLUGINS) as lm:
        (groups,) = lm._engine.on_workers("windows")
        assert all(len(set(windows)) == 1 for windows in groups)  # or FlashInfer would refuse it
        if "bfloat16" in repr(lm):
            oracle.tolerance = 0.1
            context = tokens(rng, 20)  # a state that is one token stale must be past that
            stale = oracle.row(context[:-2] + context[-1:])
            assert (oracle.row(context) - stale).abs().max() > 3 * oracle.tolerance
        await assert_one_token_per_context(lm, {None: oracle}, rng)
        await assert_forks_at_the_end_of_a_block(lm, oracle, rng)
        await run_traffic(lm, {None: oracle}, rng, rounds=6, size=14)
        lm._batcher.audit()
        exercise_updates(lm, oracle, tmp_path, tmp_path / "updates", rng, singles=4)


async def test_a_hybrid_with_an_adapter_on_two_workers(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    oracles = {None: save("granitemoehybrid", tmp_path / "model")}
    oracles["a"] = save_adapter(tmp_path / "model", tmp_path / "a", 0, ("q_proj", "v_proj"))
    with start(
        tmp_path / "model", STARVED | {"tensor_parallel_size": 2, "enable_lora": True}
    ) as lm:
        lm.add_new_lora(tmp_path / "a", "a")
        await assert_one_token_per_context(lm, oracles, rng)
        await run_traffic(lm, oracles, rng, rounds=4, size=10)
