"""Options, and what becomes of the user's model."""

import gc
import weakref

import pytest
import torch
import transformers

from genlm.backend.llm import AsyncTransformer
from genlm.backend.llm._checkpoints import precision

from ..support import PYTHIA, SMOLLM, Oracle, assert_close, load_plain, pinned, save_adapter, tokens
from ..support.models import build, exercise, serve, strategy_of, tokenizer


@pytest.mark.parametrize(
    ("hf_opts", "dtype"),
    [({"torch_dtype": "float"}, torch.float32), ({"dtype": torch.bfloat16}, torch.bfloat16)],
)
def test_both_names_for_the_dtype(tiny_model, hf_opts, dtype):
    with AsyncTransformer.from_name(tiny_model, hf_opts=hf_opts) as lm:
        assert (lm.model.dtype, lm.device) == (dtype, lm.model.device)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"kv_cache_bytes": -1}, ValueError),
        ({"prefill_step_size": 0}, ValueError),
        ({"cache_sise": 1}, TypeError),
        ({"hf_opts": {"dtype": "flaot"}}, ValueError),
        ({"hf_opts": {"dtype": "half", "torch_dtype": "float"}}, ValueError),
    ],
)
def test_options_are_checked_before_loading(options, error, tmp_path):
    with pytest.raises(error, match=r"kv_cache_bytes|prefill_step_size|cache_sise|dtype"):
        AsyncTransformer.from_name(str(tmp_path), **options)


def test_float32_is_the_default_on_a_cpu_for_small_models(tmp_path, monkeypatch):
    def dtype(**hf_opts):
        with AsyncTransformer.from_name(tmp_path, hf_opts=hf_opts | {"device_map": "cpu"}) as lm:
            return lm.model.dtype

    build().bfloat16().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    assert (dtype(), dtype(dtype="auto")) == (torch.float32, torch.bfloat16)
    monkeypatch.setattr(precision, "MAX_FLOAT32_PARAMETERS", 1000)
    with pytest.warns(UserWarning, match="checkpoint's torch.bfloat16.*dtype='float32'") as caught:
        assert dtype() == torch.bfloat16
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_large_logits_do_not_cost_the_packed_path(dtype):
    with AsyncTransformer.from_name(pinned(PYTHIA), hf_opts={"dtype": dtype}) as lm:
        assert strategy_of(lm).name == "packed"


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
def test_8_bit_layers_do_not_cost_the_packed_path():
    model = load_plain(pinned(SMOLLM))
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    with serve(model) as lm:
        assert strategy_of(lm).name == "packed"


def test_hub_options_reach_the_tokenizer(tiny_model, monkeypatch):
    hf_opts, seen = {"revision": "main", "token": False, "trust_remote_code": False}, {}
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda _, **kw: seen.update(kw) or tokenizer(),
    )
    AsyncTransformer.from_name(tiny_model, hf_opts=hf_opts | {"dtype": "float"}).cleanup()
    assert seen == hf_opts


@pytest.mark.parametrize("name", ["batch_size", "timeout", "cache_opts"])
def test_an_unknown_option_is_refused_before_loading(tmp_path, name):
    with pytest.raises(TypeError, match=f"unknown option '{name}'"):
        AsyncTransformer.from_name(tmp_path / "nowhere", **{name: 1})


def test_the_users_model_is_untouched_even_during_a_pass(tiny_model, tmp_path, rng):
    def describe():
        return (
            model.config.to_dict(),
            model.config._attn_implementation,
            [
                (name, type(m), m.training, sorted(vars(m)), len(m._forward_hooks))
                for name, m in model.named_modules()
            ],
        )

    def meanwhile(*_):
        if armed:
            armed.clear()
            during.append((describe(), model(ids).logits))

    model, ids = load_plain(tiny_model).train(), torch.tensor([tokens(rng, 9)])
    armed, during = [], []
    model.model.layers[1].register_forward_hook(meanwhile)
    logits, before = model(ids).logits, describe()
    adapted, context = save_adapter(tiny_model, tmp_path, seed=1), tokens(rng, 12)
    with serve(model) as lm:
        lm.add_new_lora(tmp_path, "a")
        armed.append(True)
        assert_close(lm.next_token_logprobs_sync(context, "a"), adapted.row(context))
    for description, again in (*during, (describe(), model(ids).logits)):
        assert description == before
        assert_close(again, logits, tolerance=1e-6)
    assert len(during) == 1


def test_dropout_is_off_for_a_model_in_training(rng):
    with serve(build("gpt2").train()) as lm:
        exercise(lm, Oracle(build("gpt2")), rng)


@pytest.mark.parametrize(("family", "layers"), [("llama", "layers"), ("gpt2", "h")])
@pytest.mark.parametrize("prepack_weights", [True, False])
def test_writes_that_torch_does_not_see_count_after_clear_cache(
    family, layers, prepack_weights, rng
):
    model, context = build(family, hidden_size=256, initializer_range=0.05), tokens(rng, 20)
    with serve(model, prepack_weights=prepack_weights) as lm:
        exercise(lm, Oracle(model), rng)
        weight = max(model.base_model.get_submodule(layers).parameters(), key=torch.numel)
        array = weight.detach().numpy()
        for factor in 0.5, -1:
            array *= factor
            lm.clear_cache()
            assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))


@pytest.mark.parametrize("hf_opts", [{}, {"use_kernels": True}])
def test_kernels_from_the_hub_wait_to_be_asked_for(tiny_model, hf_opts, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *others: asked.append(use)
    )
    AsyncTransformer.from_name(tiny_model, hf_opts=hf_opts).cleanup()
    assert asked == [bool(hf_opts)]


def test_cleanup_lets_go_of_the_weights(tiny_model):
    lm = AsyncTransformer.from_name(tiny_model)
    lm.next_token_logprobs_sync([1, 2])
    weight = weakref.ref(lm.model.lm_head.weight)
    lm.cleanup()
    gc.collect()
    assert weight() is None
