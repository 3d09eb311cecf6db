"""Rows, KV and prepacked layers follow a change to the model, with no call of `clear_cache()`."""

import asyncio
import copy
import functools
import gc

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from genlm.backend.llm import AsyncTransformer, CustomLM, RemoteLM
from genlm.backend.llm.hf import _module_watch

from ..support import Oracle, assert_close, counted, with_lora
from ..support.changes import CONTEXT, assert_follows
from ..support.internals import checks_of
from ..support.models import build, prepacked_layers, tokenizer
from ..support.probes import wrapped
from ..support.serving import serving


def wide(family="llama", **config):
    """Its layers are large enough to be prepacked."""
    return build(family, hidden_size=256, initializer_range=0.05, **config)


def query_layer(model):
    return model.get_decoder().layers[-1].self_attn.q_proj


def negated(model):
    return {name: -w if "q_proj" in name else w for name, w in model.state_dict().items()}


def second_backend(model, layer):
    with AsyncTransformer(model, tokenizer()) as other:
        other.update_weights(negated(model).items())


def replace_layer(model, layer):
    model.model.layers[-1].self_attn.q_proj = other = copy.deepcopy(layer)
    other.weight.neg_()


def in_inference_mode(model, layer):
    with torch.inference_mode():
        layer.weight.neg_()


CHANGES = {
    "in place": lambda model, layer: layer.weight.neg_(),
    "in inference mode": in_inference_mode,
    "state dict": lambda model, layer: model.load_state_dict(negated(model)),
    "assigned": lambda model, layer: model.load_state_dict(negated(model), assign=True),
    "data": lambda model, layer: layer.weight.data.neg_(),
    "one row of data": lambda model, layer: model.model.embed_tokens.weight.data[5].neg_(),
    "new data": lambda model, layer: setattr(layer.weight, "data", -layer.weight),
    "data of an alias": lambda model, layer: layer.state_dict()["weight"].data.neg_(),
    "numpy of data": lambda model, layer: layer.weight.data.numpy().__imul__(-1),
    "set_": lambda model, layer: layer.weight.set_(-layer.weight),
    "swapped": lambda model, layer: torch.utils.swap_tensors(
        model.model.norm.weight, nn.Parameter(-model.model.norm.weight)
    ),
    "parameter": lambda model, layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
    "first bias": lambda model, layer: setattr(layer, "bias", nn.Parameter(torch.ones(256))),
    "module": replace_layer,
    "buffer": lambda model, layer: model.model.rotary_emb.inv_freq.data.mul_(2),
    "attribute": lambda model, layer: setattr(model.model.norm, "variance_epsilon", 1.0),
    "second backend": second_backend,
    "dtype": lambda model, layer: model.bfloat16().double(),
    "config": lambda model, layer: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("made", ["mapped", "in inference mode"])
def test_each_kind_of_change(made, tmp_path):
    with torch.inference_mode(made == "in inference mode"):
        model = wide().cpu()
        if made == "mapped":
            model.save_pretrained(tmp_path)
            model = type(model).from_pretrained(tmp_path)
    with AsyncTransformer(model, tokenizer()) as lm:
        assert prepacked_layers(lm)
        for name, change in CHANGES.items():
            assert_follows(lm, model, functools.partial(change, model, query_layer(model)), name)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": 8}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_other_families(family, config, device):
    model = build(family, **config)
    with AsyncTransformer(model, tokenizer()) as lm:
        assert_follows(lm, model, lambda: [w.data.mul_(0.9) for w in model.parameters()])
        assert_follows(lm, model, lambda: model.load_state_dict(negated(model), assign=True))


def test_aliases_that_outlive_a_call():
    model = wide()
    weight = query_layer(model).weight
    earlier = weight.data
    with AsyncTransformer(model, tokenizer()) as lm:
        later, row, tied = weight.data, weight.data[:100], nn.Parameter(weight.data)
        for alias in earlier, later, row, tied, earlier:
            assert_follows(lm, model, alias.neg_)
        flat = parameters_to_vector(model.parameters()).detach()
        vector_to_parameters(flat, model.parameters())
        assert_follows(lm, model, lambda: flat.mul_(0.9))


def test_hooks_and_patches_come_and_go():
    model, handles = build(), []
    layer = model.model.layers[0].mlp

    def steer():
        handles.append(layer.register_forward_hook(lambda _, args, out: out + 1))

    with AsyncTransformer(model, tokenizer()) as lm:
        assert_follows(lm, model, steer)
        assert_follows(lm, model, lambda: handles.pop().remove())
        patch = wrapped(type(layer), "forward", torch.neg)
        try:
            assert_follows(lm, model, patch.start)
        finally:
            assert_follows(lm, model, patch.stop)


def test_pefts_switches():
    model, blocks = wide(), []

    def enter(block):
        blocks.append(block)
        block.__enter__()

    with AsyncTransformer(model, tokenizer()) as lm:
        assert_follows(lm, model, lambda: blocks.append(with_lora(model)))
        policy = blocks.pop()
        policy.add_adapter("b", peft.LoraConfig(init_lora_weights=False))
        assert_follows(lm, model, lambda: policy.set_adapter("b"))
        for block in policy.disable_adapter(), rescale_adapter_scale(policy, 3):
            assert_follows(lm, model, functools.partial(enter, block))
            assert_follows(lm, model, lambda: blocks.pop().__exit__(None, None, None))
        for change in policy.merge_adapter, policy.unmerge_adapter, policy.merge_and_unload:
            row = lm.next_token_logprobs_sync(CONTEXT)
            change()
            assert_close(
                lm.next_token_logprobs_sync([*CONTEXT, 2]), Oracle(model).row([*CONTEXT, 2])
            )
            assert_close(lm.next_token_logprobs_sync(CONTEXT), row)


def test_reading_the_model_drops_nothing():
    model, seen = wide(), []
    layer = query_layer(model)
    layer.seen = seen
    layer.register_forward_hook(lambda module, args, out: module.seen.append(out.sum()))
    layer.register_forward_hook(
        lambda module, args, out: setattr(module, "last", layer.weight.data)
    )
    with AsyncTransformer(model, tokenizer()) as lm:
        for _ in range(2):
            layer.weight.data.neg_()
            lm.next_token_logprobs_sync(CONTEXT)
        with counted(lm) as used:
            for length in range(1, 4):
                model.train().state_dict()
                model.eval().to(model.device).lm_head.weight.norm().backward()
                gc.collect(0)
                lm.next_token_logprobs_sync(CONTEXT + [1] * length)
                lm.next_token_logprobs_sync(CONTEXT)
    assert (used.tokens_computed, used.cache_hits) == (3, 3)


async def test_calls_that_come_together_share_one_check():
    model, contexts = build(), [[*CONTEXT, token] for token in range(500)]
    with AsyncTransformer(model, tokenizer()) as lm:
        for is_changed in False, False, True:
            if is_changed:
                query_layer(model).weight.data.neg_()
            with checks_of(lm) as checks:
                rows = await asyncio.gather(*map(lm.next_token_logprobs, contexts))
            assert len(checks) == 1
            assert_close(rows[-1], Oracle(model).row(contexts[-1]))
        query_layer(model).weight.data.neg_()
        partly_cached = [contexts[0], CONTEXT]
        rows = await lm.batch_next_token_logprobs(partly_cached)
        assert_close(rows[0], Oracle(model).row(contexts[0]))


def test_a_server_and_a_custom_model_follow_too():
    class Wrapper(CustomLM):
        async def compute_logits(self, contexts):
            return await lm.batch_next_token_logprobs(contexts)

    model = build()
    with (
        AsyncTransformer(model, tokenizer()) as lm,
        Wrapper(tokenizer()) as custom,
        serving(lm) as server,
        RemoteLM(server.address) as client,
    ):
        for front in client, custom:
            assert_follows(front, model, query_layer(model).weight.neg_)
            with counted(front) as used:
                front.next_token_logprobs_sync(CONTEXT)
            assert used.cache_hits == 1


def test_the_inner_modules_of_a_large_model(monkeypatch):
    monkeypatch.setattr(_module_watch, "_OUTER", 3)
    monkeypatch.setattr(_module_watch, "_TURN", 4)
    model, handles = wide(), []
    with AsyncTransformer(model, tokenizer()) as lm:
        for name in "parameter", "first bias", "module", "new data":
            assert_follows(lm, model, functools.partial(CHANGES[name], model, query_layer(model)))
        add = query_layer(model).register_forward_hook
        assert_follows(lm, model, lambda: handles.append(add(lambda _, args, out: -out)))
        assert_follows(lm, model, lambda: handles.pop().remove())
        query_layer(model).forward = torch.tanh
        rows = [lm.next_token_logprobs_sync(CONTEXT) for _ in range(8)]  # a turn of each
        assert_close(rows[-1], Oracle(model).row(CONTEXT))


def test_data_works_as_before_in_compiled_code():
    model = build()
    weight = query_layer(model).weight
    with AsyncTransformer(model, tokenizer()):
        doubled = torch.compile(lambda w: w.data * 2, backend="eager", fullgraph=True)(weight)
    assert torch.equal(doubled, 2 * weight)
    assert not doubled.requires_grad


@pytest.mark.filterwarnings("ignore:this model takes the slower")
def test_rwkv_is_scaled_down_only_once():
    model = build("rwkv", num_hidden_layers=4, rescale_every=1, attention_hidden_size=64)
    expected = Oracle(copy.deepcopy(model)).row(CONTEXT)
    with AsyncTransformer(model, tokenizer()) as lm:
        lm.clear_cache()
        assert_close(lm.next_token_logprobs_sync(CONTEXT), expected)
    assert_close(Oracle(model).row(CONTEXT), expected)
