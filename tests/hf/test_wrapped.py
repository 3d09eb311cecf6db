"""A model that is passed in gives its own rows, or is refused."""

import functools

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

from genlm.backend.llm._local import runner

from ..support import Oracle, assert_close, assert_rows, counted, tokens, with_lora
from ..support.models import assert_keeps_its_copy, build, exercise, serve, strategy_of

pytestmark = pytest.mark.filterwarnings("ignore:this model takes the slower")


def wide():
    """Its layers are large enough to be prepacked."""
    return build(hidden_size=256, initializer_range=0.05)


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_layer(model):
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    return model


def replaced_forward(model):
    forward = model.forward

    @functools.wraps(forward)
    def sharper(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits * 2
        return output

    model.forward = sharper
    return model


def hooked_wrapper(model):
    def sharpen(module, args, output):
        output.logits = output.logits * 2

    wrapper = nn.DataParallel(model)
    wrapper.register_forward_hook(sharpen)
    return wrapper


def steered(where):
    def wrap(model):
        def steer(module, args, output):
            output = output.clone()
            output[where] += amounts.get(module, 0)
            return output

        amounts = {model.model.layers[0]: 0.5}
        model.model.layers[0].register_forward_hook(steer)
        return model

    return wrap


def pruned(model):
    prune.l1_unstructured(model.model.layers[0].self_attn.q_proj, "weight", 0.5)
    return model


def tuned(config_class, **settings):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=4, **settings)
    return lambda model: peft.get_peft_model(model, config).eval()


WRAPPERS = {
    "compiled": ("packed", functools.partial(torch.compile, backend="eager")),
    "compiled-forward": ("packed", compiled_forward),
    "compiled-layer": ("packed", compiled_layer),
    "data-parallel": ("packed", lambda model: nn.DataParallel(with_lora(model))),
    "hooked-wrapper": ("packed", hooked_wrapper),
    "replaced-forward": ("packed", replaced_forward),
    "pruned": ("packed", pruned),
    "dora": ("packed", functools.partial(with_lora, use_dora=True)),
    "steered": ("packed", steered(slice(None))),
    "steered-last-token": ("recompute", steered((slice(None), -1))),
    "steered-late-tokens": ("recompute", steered((slice(None), slice(20, None)))),
    "steered-first-context": ("recompute", steered(0)),
    "prompt-tuning": ("packed", tuned(peft.PromptTuningConfig)),
    "prefix-tuning": ("recompute", tuned(peft.PrefixTuningConfig)),
}


@pytest.mark.parametrize(("path", "wrap"), WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_model_gives_its_own_rows(path, wrap, rng):
    model = wrap(wide())
    with serve(model) as lm, torch.compiler.set_stance("force_eager"):
        assert strategy_of(lm).name == path
        exercise(lm, Oracle(model), rng)
        assert_keeps_its_copy(lm)


def test_distributed_data_parallel(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(build())
    finally:
        torch.distributed.destroy_process_group()
    with serve(model) as lm:
        exercise(lm, Oracle(build()), rng)


def test_alora_applies_from_its_invocation(rng):
    model = with_lora(build(), task_type="CAUSAL_LM", alora_invocation_tokens=[7, 8])
    sequence = [*tokens(rng, 5), 7, 8, *tokens(rng, 3), 7, 8, 9]
    contexts = [sequence[:n] for n in range(4, len(sequence) + 1)]
    with serve(model) as lm:
        assert_rows(lm.batch_next_token_logprobs_sync(contexts), contexts, Oracle(model))


def test_peft_switches_need_no_new_self_check(rng, monkeypatch):
    def check():
        assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))

    model, context, probes = with_lora(wide()), tokens(rng, 9), []
    model.add_adapter("b", peft.LoraConfig(init_lora_weights=False))
    with serve(model.eval()) as lm:
        with model.disable_adapter():
            lm.clear_cache()
            check()
        probe = runner.Probe
        monkeypatch.setattr(runner, "Probe", lambda n: probes.append(1) or probe(n))
        check()
        with model.disable_adapter():
            check()
        assert not probes  # both structures have been seen
        model.set_adapter("b")
        check()
        model.merge_adapter()
        check()
        with model.disable_adapter():
            check()
        check()


def test_later_changes_keep_registered_adapters(tmp_path, rng):
    def change(model):
        model.model.layers[0], model.model.layers[1] = model.model.layers[1], model.model.layers[0]
        model.model.norm = nn.Identity()
        model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
        return steered((slice(None), -1))(model.double())

    model, context = wide(), tokens(rng, 9)
    with_lora(wide()).save_pretrained(tmp_path)
    adapted = peft.PeftModel.from_pretrained(change(wide()), tmp_path)
    with serve(model) as lm:
        lm.add_new_lora(tmp_path, "a")
        change(model)
        with counted(lm) as used:
            assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))
        assert used.forward_steps == 1
        assert_close(lm.next_token_logprobs_sync(context, "a"), Oracle(adapted).row(context))


def test_a_change_that_cannot_be_served_fails_queries_until_it_is_undone(rng):
    model, context = build(), tokens(rng, 9)
    with serve(model) as lm:
        with model.lm_head.register_forward_hook(lambda _, args, out: out + torch.rand_like(out)):
            for _ in range(2):
                with pytest.raises(ValueError, match="other logits each time"):
                    lm.next_token_logprobs_sync(context)
        assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))
        model.resize_token_embeddings(100)
        with pytest.raises(ValueError, match="make a new backend"):
            lm.next_token_logprobs_sync(context)


def test_what_is_not_a_causal_language_model_is_refused():
    t5 = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, vocab_size=512)
    vit = transformers.ViTConfig(hidden_size=12, intermediate_size=8, num_hidden_layers=1)
    for model, error, message in (
        (transformers.T5ForConditionalGeneration(t5), ValueError, "encoder-decoder"),
        (transformers.ViTModel(vit), ValueError, "pixel_values, not tokens"),
        (build().model, ValueError, "return logits"),
        (nn.Linear(2, 2), TypeError, "not a transformers model"),
        ("gpt2", TypeError, "torch module"),
    ):
        with pytest.raises(error, match=message):
            serve(model)
