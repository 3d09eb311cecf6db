"""Soft prompts, and peft's learned prompts, give the rows of the model's own forward pass."""

import peft
import pytest
import torch

from ..support import Oracle, assert_close, assert_rows, counted, tokens, with_lora
from ..support.input_traffic import (
    SoftOracle,
    assert_inputs_stay_apart,
    assert_particles_cost_a_token_each,
    run_input_traffic,
)
from ..support.internals import audit
from ..support.models import assert_keeps_its_copy, build, exercise, serve, strategy_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:this model takes the slower"),
    pytest.mark.filterwarnings("ignore::genlm.backend.llm.KVCacheWarning"),
]

CONVOLVED = {"layer_types": ["conv", "full_attention"]}
LONGROPE = {
    "original_max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [4] * 8},
}
# The path, the family, its config, and little enough KV memory to have evictions.
FAMILIES = {
    "scaled-inside-with-a-window": (
        "packed",
        "gemma3_text",
        {"sliding_window": 20, "head_dim": 16},
        48,
    ),
    "scaled-outside": ("packed", "granite", {"embedding_multiplier": 3.0}, 48),
    "experts": ("packed", "mixtral", {"num_local_experts": 4}, 32),
    "hybrid": ("hybrid", "lfm2", CONVOLVED, 48),
    "snapshot": ("snapshot", "bloom", {}, 300),
    "no-kv": ("recompute", "gpt2", {}, 0),
}


@pytest.mark.parametrize(("path", "family", "config", "kib"), FAMILIES.values(), ids=FAMILIES)
async def test_traffic(path, family, config, kib, rng):
    oracle = SoftOracle(build(family, **config))
    with serve(oracle.model, prefill_step_size=16, kv_cache_bytes=kib << 10) as lm:
        assert strategy_of(lm).name == path
        prompts = [oracle.add(lm, length, seed) for seed, length in enumerate([1, 7, 7, 25])]
        await run_input_traffic(lm, {None: oracle}, prompts, rng, rounds=7, size=5)
        assert_inputs_stay_apart(lm, oracle, [5, *prompts[1]], [5, *prompts[2]])
        if kib:
            assert lm.stats.tokens_evicted
            assert_particles_cost_a_token_each(lm, oracle, prompts[1], rng, particles=8)
        assert_keeps_its_copy(lm)
        audit(lm)


async def test_an_adapter_of_the_embeddings_changes_only_those_of_text(rng):
    plain, adapted = (
        SoftOracle(build()),
        with_lora(build(), target_modules=["embed_tokens", "v_proj"]),
    )
    with serve(plain.model) as lm:
        lm.add_new_lora(adapted, "a")
        oracles = {None: plain, "a": SoftOracle(adapted, plain.vectors)}
        await run_input_traffic(lm, oracles, [plain.add(lm, 6)], rng, rounds=4, size=6)


def test_embeddings_get_the_dtype_that_the_model_has_now():
    with serve(model := build().bfloat16()) as lm:
        narrow = lm.add_embeddings(torch.zeros(2, 64))
        oracle = SoftOracle(model.float())
        context = oracle.add(lm, 3)
        assert_close(lm.next_token_logprobs_sync(context), oracle.row(context))
        assert (len(narrow), len(lm.add_embeddings(torch.zeros(1, 64)))) == (2, 1)  # equal bytes


def test_a_model_that_needs_token_ids_is_refused_and_reads_text(rng):
    per_layer = {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 512}
    for model, cause in (
        (build("gemma4_text", hidden_size_per_layer_input=8, **per_layer), "looks up the tokens"),
        (scaling_only_tokens(build())[0], "scales only tokens' embeddings.*logits are off"),
    ):
        with serve(model) as lm:
            with pytest.raises(ValueError, match=f"can't take images or embeddings: .*{cause}"):
                lm.add_embeddings(torch.ones(2, 64))
            assert_close(lm.next_token_logprobs_sync([1, 2]), Oracle(model).row([1, 2]))


def scaling_only_tokens(model):
    def embed(module, args, kwargs):
        if (ids := kwargs.pop("input_ids", None)) is not None:
            kwargs["inputs_embeds"] = module.embed_tokens(ids) * 2
        return args, kwargs

    return model, model.model.register_forward_pre_hook(embed, with_kwargs=True)


def test_a_change_that_rules_inputs_out_fails_only_their_contexts():
    oracle = SoftOracle(model := build())
    with serve(model) as lm:
        context = [1, *oracle.add(lm, 3)]
        with scaling_only_tokens(model)[1]:
            with pytest.raises(ValueError, match="can't take images or embeddings"):
                lm.batch_next_token_logprobs_sync([[1, 2], context])
            assert_close(lm.next_token_logprobs_sync([1, 2]), Oracle(model).row([1, 2]))
        assert_close(lm.next_token_logprobs_sync(context), oracle.row(context))


def tuned(model, config_class=peft.PromptTuningConfig, length=10, **settings):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=length, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config).eval()


LEARNED = {
    "packed": ("packed", lambda: tuned(build("gpt2"))),
    "p-tuning": ("packed", lambda: tuned(build(), peft.PromptEncoderConfig, encoder_hidden_size=8)),
    "hybrid": ("hybrid", lambda: tuned(build("lfm2", **CONVOLVED))),
    "snapshot": ("snapshot", lambda: tuned(build("bloom"))),
}


@pytest.mark.parametrize(("path", "make"), LEARNED.values(), ids=LEARNED)
async def test_a_learned_prompt_keeps_kv_and_follows_its_training(path, make, rng):
    oracle = SoftOracle(model := make())
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=30)
    with serve(model, prefill_step_size=8) as lm:  # which is shorter than the prompt
        assert strategy_of(lm).name == path
        before = lm.next_token_logprobs_sync(context := tokens(rng, 3))
        assert_close(before, Oracle(model).row(context))
        ids = torch.tensor([context], device=lm.device)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        assert (Oracle(model).row(context) - before).abs().max() > 0.01
        assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))
        assert_particles_cost_a_token_each(lm, Oracle(model), tokens(rng, 20), rng, particles=8)
        await run_input_traffic(lm, {None: oracle}, [oracle.add(lm, 4)], rng, rounds=4, size=4)
        assert_keeps_its_copy(lm)
        audit(lm)


def test_a_learned_prompt_can_be_turned_off_and_exchanged(rng):
    def check():
        assert_rows(lm.batch_next_token_logprobs_sync(contexts), contexts, Oracle(model))
        with counted(lm) as used:
            lm.next_token_logprobs_sync([*contexts[0], 1])
        assert used.tokens_computed == 1

    model, contexts = tuned(build()), [tokens(rng, 9), tokens(rng, 1)]
    model.add_adapter("b", peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=3))
    with serve(model.eval()) as lm:
        with model.disable_adapter():
            check()
        check()
        model.set_adapter("b")
        check()


@pytest.mark.filterwarnings("ignore:kv_cache_bytes has room")
@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("phi3", LONGROPE, {}),
        ("llama", {}, {"kv_cache_bytes": 512 * 50}),
        ("bloom", {}, {"kv_cache_bytes": 1, "prefill_step_size": 4}),
    ],
    ids=["longrope", "short-pool", "no-room-for-a-snapshot"],
)
def test_a_learned_prompt_counts_towards_limits(family, config, options, rng):
    model = tuned(build(family, **config))
    with serve(model, **options) as lm:
        exercise(lm, Oracle(model), rng)
        prefixes = [[*range(n)] for n in range(11, 18)]
        rows = lm.batch_next_token_logprobs_sync(prefixes)
        assert_rows(rows, prefixes, Oracle(model))
