"""The calls for research on windowed, hybrid and expert models, in process."""

import warnings

import pytest

from genlm.backend import load_model_by_name
from genlm.backend.llm import KVCacheWarning

from ..support import Oracle, gguf_files, load_plain, make_tokenizer
from ..support.models import build
from ..support.research import assert_takes_a_peft_model, exercise_research, grow

FAMILIES = {
    "mistral": {"sliding_window": 20},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def assert_warns_only_of_the_larger_population(lm, rng):
    with warnings.catch_warnings():
        warnings.simplefilter("error", KVCacheWarning)
        for _ in range(12):
            grow(lm, rng, 2, 60)
        assert lm.stats.tokens_evicted
        with pytest.raises(KVCacheWarning):
            grow(lm, rng, 40, 60)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["hf", "mlx"])
def test_a_family(backend, family, tmp_path, rng):
    model = build(family, **FAMILIES[family])
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    options = {"max_context_length": 100, "kv_cache_bytes": 200_000}
    with load_model_by_name(tmp_path, backend, options) as lm:
        exercise_research(lm, Oracle(model), rng)
        assert_takes_a_peft_model(lm, Oracle(model), rng)
        assert_warns_only_of_the_larger_population(lm, rng)


@pytest.mark.parametrize("family", ["gemma3", "lfm2", "mamba"])
def test_a_family_on_llama_cpp(family, tmp_path, rng):
    file = gguf_files.save(tmp_path, family)
    oracle = Oracle(load_plain(tmp_path))
    oracle.tolerance *= 10 if family == "gemma3" else 1
    with gguf_files.serve(file, max_context_length=100, n_ctx=512, n_seq_max=16) as lm:
        exercise_research(lm, oracle, rng)
        assert_warns_only_of_the_larger_population(lm, rng)
