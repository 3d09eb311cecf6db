import warnings

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from transformers import DynamicLayer, LlamaForCausalLM

from genlm.backend.llm import AsyncTransformer

from ..support import Oracle, assert_close, assert_rows, counted, tokens
from ..support.internals import audit, runner_of
from ..support.models import assert_keeps_its_copy, build, exercise, serve, strategy_of, tokenizer
from ..support.traffic import run_traffic

WINDOW = {"sliding_window": 20, "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SOFTCAP = WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}
LONGROPE = {
    "original_max_position_embeddings": 24,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "original_max_position_embeddings": 24,
    },
}
LLAMA4 = EXPERTS | {
    "head_dim": 16,
    "intermediate_size_mlp": 64,
    "attention_chunk_size": 20,
    "no_rope_layers": [1, 0],
    "floor_scale": 24,
}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA_2 = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "num_local_experts": 0,
    "shared_intermediate_size": 64,
}
LOCAL = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 20}
FAMILIES = {
    "gpt2": ("packed", "gpt2", {}),
    "grouped-queries": ("packed", "llama", {}),
    "neox": ("packed", "gpt_neox", {}),
    "opt": ("packed", "opt", {"ffn_dim": 64}),
    "window": ("packed", "mistral", WINDOW),
    "softcap": ("packed", "gemma2", SOFTCAP | {"attn_implementation": "eager"}),
    "sinks": ("packed", "gpt_oss", WINDOW | EXPERTS),
    "chunks": ("packed", "llama4_text", LLAMA4 | {"attn_temperature_tuning": False}),
    "longrope": ("packed", "phi3", LONGROPE),
    "dynamic": ("packed", "llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "scaled-by-length": ("snapshot", "llama4_text", LLAMA4),
    "alibi": ("snapshot", "bloom", {}),
    "own-attention": ("snapshot", "gpt_neo", LOCAL),
    "recurrent": ("hybrid", "mamba", {}),
    "hybrid": ("hybrid", "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "gated-delta": ("hybrid", "qwen3_5_text", GATED_DELTA),
    "mamba-2": ("hybrid", "granitemoehybrid", MAMBA_2),
    "not-causal": ("recompute", "bert", {"is_decoder": False}),
}


@pytest.mark.parametrize(("path", "family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_rows_match_a_plain_forward_pass(path, family, config, rng):
    model = build(family, **config)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lm = serve(model, prefill_step_size=32)
    with lm:
        assert strategy_of(lm).name == path
        assert sum(f"slower {path} path" in str(w.message) for w in caught) == (
            path not in ("packed", "hybrid")
        )
        exercise(lm, Oracle(model), rng)


@pytest.mark.filterwarnings("ignore:.*slower")
@pytest.mark.parametrize(("path", "family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_bfloat16_takes_the_same_path_and_rounds_like_a_plain_pass(path, family, config, rng):
    exact, model = Oracle(build(family, **config)), build(family, **config).bfloat16()
    contexts, ours, plain = [tokens(rng, 45)], [], []
    with serve(model, prefill_step_size=32) as lm:
        assert strategy_of(lm).name == path
        for growth in (1, 1, 5):
            contexts = [rng.choice(contexts) + tokens(rng, growth) for _ in range(5)]
            rows = lm.batch_next_token_logprobs_sync(contexts)
            assert rows.dtype == torch.float32
            for row, context in zip(rows, contexts, strict=True):
                truth = exact.row(context)
                ours.append((row - truth).abs().mean())
                plain.append((Oracle(model).row(context) - truth).abs().mean())
    # Mamba rounds its state at each step, as in its own cached decoding, but not within a pass.
    assert np.median(ours) < (5 if family == "mamba" else 2) * np.median(plain)


@pytest.mark.filterwarnings("ignore:.*slower")
@pytest.mark.parametrize("family", ["gemma2", "vaultgemma"])
def test_the_default_attention_keeps_the_cap(family, tmp_path, rng):
    model, eager = build(family, **SOFTCAP), build(family, **SOFTCAP, attn_implementation="eager")
    own, context = model.config._attn_implementation, tokens(rng, 30)
    for options in {}, {"kv_cache_bytes": 0}:
        with serve(model, **options) as lm:
            exercise(lm, Oracle(eager), rng)
    assert model.config._attn_implementation == own
    model.save_pretrained(tmp_path)
    with AsyncTransformer.from_name(tmp_path, tokenizer=tokenizer()) as lm:
        for row in lm.next_token_logprobs_sync(context), Oracle(lm.model).row(context):
            assert_close(row, Oracle(eager).row(context))


def test_a_cache_that_goes_wrong_only_in_long_contexts_is_given_up(rng, monkeypatch):
    def forgetful(self, keys, values, *args, update=DynamicLayer.update, **kwargs):
        is_late = self.get_seq_length() > 100
        keys, values = update(self, keys, values, *args, **kwargs)
        return keys, values * (not is_late)

    monkeypatch.setattr(DynamicLayer, "update", forgetful)
    model, context = build("bloom"), tokens(rng, 130)
    with pytest.warns(UserWarning, match="slower"), serve(model) as lm:
        for length in 20, 21, 129, 130:
            row = lm.next_token_logprobs_sync(context[:length])
            assert_close(row, Oracle(model).row(context[:length]))
            assert strategy_of(lm).name == ("snapshot" if length < 100 else "recompute")


def test_a_model_that_is_not_causal_is_found_out_in_half_precision():
    with pytest.warns(UserWarning, match="slower recompute"):
        serve(build("bert", is_decoder=False).bfloat16()).cleanup()


def test_wide_batches_and_long_prefills_on_cached_keys(rng):
    model = build()
    prompt = tokens(rng, 20)
    contexts = [prompt + tokens(rng, 2) for _ in range(150)] + [prompt + tokens(rng, 200)]
    contexts += [tokens(rng, n) for n in (64, 64, 64, 70, 3, 3)]
    with serve(model, prefill_step_size=1024) as lm, counted(lm) as used:
        assert_rows(lm.batch_next_token_logprobs_sync(contexts), contexts, Oracle(model))
    assert used.forward_steps == 1


def test_the_self_check_finds_state_that_the_config_hides(rng):
    class Smeared(LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, **kwargs):
            embeds = self.model.embed_tokens(input_ids).cumsum(1)
            return super().forward(inputs_embeds=embeds, position_ids=position_ids, **kwargs)

    model = build()
    model.__class__ = Smeared
    with serve(model) as lm:
        assert strategy_of(lm).name == "recompute"
        exercise(lm, Oracle(model), rng)


@pytest.mark.parametrize("name", ["alibi", "recurrent", "hybrid"])
def test_snapshots_make_a_step_one_pass_and_one_token_per_context(name, rng):
    _, family, config = FAMILIES[name]
    with serve(build(family, **config)) as lm:
        contexts = [tokens(rng, 40)]
        lm.cache_kv(contexts[0])
        for _ in range(3):
            contexts = [[*rng.choice(contexts), token] for token in range(6)]
            with counted(lm) as used:
                lm.batch_next_token_logprobs_sync(contexts)
            assert (used.forward_steps, used.tokens_computed) == (1, 6)


@pytest.mark.parametrize("name", ["recurrent", "hybrid", "gated-delta", "mamba-2"])
def test_a_hybrids_step_is_one_pass_for_contexts_of_any_lengths(name, rng):
    _, family, config = FAMILIES[name]
    model, contexts = build(family, **config), [tokens(rng, n) for n in (1, 7, 30, 90)]
    with serve(model) as lm:
        lm.batch_next_token_logprobs_sync(contexts)
        for _ in range(3):
            contexts = [[*rng.choice(contexts), token] for token in range(6)]
            with counted(lm) as used:
                assert_rows(lm.batch_next_token_logprobs_sync(contexts), contexts, Oracle(model))
            assert (used.forward_steps, used.tokens_computed) == (1, 6)


def test_a_hybrids_contexts_share_their_kv_and_scores_resume_from_a_snapshot(rng):
    model, prompt = build("lfm2", **FAMILIES["hybrid"][2]), tokens(rng, 300)
    with serve(model) as lm, counted(lm) as used:
        lm.batch_next_token_logprobs_sync([[*prompt, token] for token in range(50)])
        assert strategy_of(lm).pool.extent == lm.stats.tokens_computed == 350
        pairs = [([*prompt, 0], [n, *tokens(rng, 9)]) for n in range(8)]
        assert_close(lm.batch_score_sync(pairs)[3], Oracle(model).score(*pairs[3]))
    assert used.tokens_computed == 350 + 80


@pytest.mark.parametrize("name", ["recurrent", "gated-delta", "mamba-2"])
@pytest.mark.parametrize("kv_cache_bytes", [100_000, None])
async def test_a_hybrid_under_mixed_traffic(name, kv_cache_bytes, rng):
    _, family, config = FAMILIES[name]
    model = build(family, **config)
    with serve(model, kv_cache_bytes=kv_cache_bytes, prefill_step_size=48) as lm:
        await run_traffic(lm, {None: Oracle(model)}, rng, rounds=6, size=12)
        audit(lm)
        assert runner_of(lm).peak_kv_bytes <= (kv_cache_bytes or 1 << 31)


def test_a_model_under_accelerate_hooks(rng, device):
    with serve(cpu_offload(build(), torch.device(device))) as lm:
        assert strategy_of(lm).name == "packed"
        exercise(lm, Oracle(build()), rng)
        assert_keeps_its_copy(lm)
