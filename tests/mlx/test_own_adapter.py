"""An adapter in a model's folder or repository means on MLX what it does on transformers."""

import shutil

import pytest
from huggingface_hub import constants

from genlm.backend import load_model_by_name

from ..support import Oracle, assert_close, tokens, with_lora
from ..support.models import build, exercise, strategy_of, tokenizer


def save(folder, base, **lora):
    """Save a model with an adapter beside it, and return the two as peft runs them."""
    base.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    adapted = with_lora(base, **lora)
    adapted.save_pretrained(folder)
    return Oracle(adapted)


@pytest.mark.parametrize("tied", [False, True])
def test_calls_without_a_name_get_the_adapted_model(tied, tmp_path, rng):
    layers = ["embed_tokens", "q_proj", "down_proj", "lm_head"]
    oracle = save(tmp_path, build(tie_word_embeddings=tied), target_modules=layers)
    with load_model_by_name(tmp_path, "mlx") as lm:
        assert strategy_of(lm).name == "packed"
        exercise(lm, oracle, rng)


def test_other_adapters_and_new_weights_go_with_it(tmp_path, rng):
    save(tmp_path / "model", build())
    with_lora(build(), seed=5).save_pretrained(tmp_path / "other")
    build(initializer_range=0.1).save_pretrained(tmp_path / "new")
    context, rows = tokens(rng, 9), {}
    for backend in ("hf", "mlx"):
        with load_model_by_name(tmp_path / "model", backend) as lm:
            lm.add_new_lora(tmp_path / "other", "other")
            before = [lm.next_token_logprobs_sync(context, name) for name in (None, "other")]
            lm.update_weights(tmp_path / "new")
            rows[backend] = [*before, lm.next_token_logprobs_sync(context)]
    for got, expected in zip(rows["mlx"], rows["hf"], strict=True):
        assert_close(got, expected)


def test_an_adapter_in_a_repository_goes_on_the_base_that_it_names(tmp_path, rng, monkeypatch):
    """The repository's own weights may have the adapter merged into them."""
    commit, base, context = "0" * 40, build(), tokens(rng, 9)
    base.name_or_path = str(tmp_path / "base")
    oracle = save(tmp_path / "base", base)
    snapshot = tmp_path / "models--someone--tiny" / "snapshots" / commit
    shutil.copytree(tmp_path / "base", snapshot)
    oracle.model.merge_and_unload().save_pretrained(snapshot)
    for file in (tmp_path / "base").glob("adapter_*"):
        file.unlink()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with load_model_by_name("someone/tiny", "mlx", {"revision": commit}) as lm:
        assert_close(lm.next_token_logprobs_sync(context), oracle.row(context))


def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path):
    save(tmp_path, build(), use_dora=True)
    with pytest.raises(ValueError, match=r"holds an adapter.*use_dora.*backend='hf'"):
        load_model_by_name(tmp_path, "mlx")
