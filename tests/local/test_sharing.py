"""What in-process engines do when one caller's query is slow or gives NaN."""

import time

import pytest
import torch
from transformers import BloomConfig, BloomForCausalLM, Lfm2Config, Lfm2ForCausalLM

from genlm.backend import load_model_by_name
from genlm.backend.llm import NonFiniteError

from ..support import fairness, nan
from ..support.internals import audit, runner_of
from ..support.models import build, serve, tokenizer

MODELS = {
    "packed": {},
    "snapshot": {"model_class": BloomForCausalLM, "config_class": BloomConfig},
    "hybrid": {
        "model_class": Lfm2ForCausalLM,
        "config_class": Lfm2Config,
        "layer_types": ["conv", "full_attention"],
    },
}


@pytest.mark.parametrize("check", nan.CHECKS)
@pytest.mark.parametrize(
    ("backend", "strategy"), [("mlx", "packed"), *(("hf", name) for name in MODELS)]
)
async def test_nan(backend, strategy, check, tmp_path, rng):
    path = nan.save_model(tmp_path, tie_word_embeddings=False, **MODELS[strategy])
    with load_model_by_name(path, backend) as lm:
        assert f"kv_reuse={strategy}" in repr(lm)
        await check(lm, nan.oracle(path), rng)


def test_an_overflow_in_float16_is_named():
    model = build().half()
    model.model.embed_tokens.weight.data[499] = torch.inf
    with serve(model) as lm, pytest.raises(NonFiniteError, match="float16 has probably overflowed"):
        lm.next_token_logprobs_sync([1, 499])


@pytest.mark.parametrize("check", fairness.CHECKS)
@pytest.mark.parametrize(
    ("backend", "family"), [("hf", "llama"), ("hf", "bloom"), ("mlx", "llama")]
)
async def test_fairness(backend, family, check, rng, tmp_path):
    build(family).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with load_model_by_name(tmp_path, backend, {"prefill_step_size": 48, "cache_size": 0}) as lm:
        runner = runner_of(lm)
        forward = runner.forward
        runner.forward = lambda *args: time.sleep(fairness.PASS_SECONDS) or forward(*args)
        await check(lm, rng)
        audit(lm)
