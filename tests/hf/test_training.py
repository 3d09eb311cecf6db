"""A model that is trained while a backend runs it, and adapters from a trainer's wrappers."""

import asyncio
import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from peft.helpers import rescale_adapter_scale
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

from genlm.backend.llm import AsyncTransformer, BackendError, KVCacheWarning, RemoteLM

from ..support import Oracle, assert_close, counted, tokens, with_lora
from ..support.models import build, prepacked_layers, serve, tokenizer
from ..support.serving import serving

CONTEXT = list(range(5, 25))
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True),
}


def step(model, optimizer):
    ids = torch.tensor([CONTEXT], device=model.device)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_current(lm, model, lora_name=None):
    """A row that may be cached, and one whose KV may be."""
    for context in CONTEXT, [*CONTEXT, 1]:
        assert_close(lm.next_token_logprobs_sync(context, lora_name), Oracle(model).row(context))


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("is_peft", [False, True])
def test_an_optimizers_step_is_noticed(make, is_peft, device):
    model = build(hidden_size=256, intermediate_size=256, initializer_range=0.05)
    model = with_lora(model) if is_peft else model
    with AsyncTransformer(model, tokenizer()) as lm:
        assert prepacked_layers(lm) or device != "cpu"
        optimizer = make(model.parameters())
        for _ in range(2):
            before = lm.next_token_logprobs_sync(CONTEXT)
            step(model, optimizer)
            assert_current(lm, model)
            assert (lm.next_token_logprobs_sync(CONTEXT) - before).abs().max() > 0.05
    step(model, optimizer)


@pytest.mark.parametrize("how", [*OPTIMIZERS, "in place"])
def test_new_weights_end_an_smc_that_they_would_split(how):
    model = build()

    def train(particles):
        if how in OPTIMIZERS:
            step(model, OPTIMIZERS[how](model.parameters()))
        else:
            model.load_state_dict(build(initializer_range=0.2).state_dict())
        return [0] * len(particles)

    def write_buffers(particles):  # as DDP does
        for buffer in model.buffers():
            buffer.copy_(buffer.clone())
        return [0] * len(particles)

    with AsyncTransformer(model, tokenizer()) as lm:
        with pytest.raises(BackendError, match="updated during smc"):
            lm.smc_sync([1], 2, 2, potential=train, every=1, stop_ids=[])
        train([])  # between calls it splits nothing
        assert len(lm.smc_sync([1], 2, 2, potential=write_buffers, every=1, stop_ids=[]).ess) == 2


def test_other_weights_steps_cost_nothing():
    base = build()
    with AsyncTransformer(base, tokenizer()) as lm:
        policy = with_lora(base)  # whose frozen weights are the backend's
        lm.add_new_lora(policy, "policy")
        lm.next_token_logprobs_sync(CONTEXT)
        for model in policy, build():
            step(model, OPTIMIZERS["sgd"](model.parameters()))
        with counted(lm) as used:
            lm.next_token_logprobs_sync(CONTEXT)
        assert used.cache_hits == 1
        lm.add_new_lora(policy, "policy")
        assert_current(lm, policy, "policy")
        assert_current(lm, build())


async def test_calls_made_before_a_step_get_the_old_weights(rng):
    model = build()
    old, prompt = Oracle(copy.deepcopy(model)), tokens(rng, 9)
    with serve(model) as lm:
        running = asyncio.create_task(lm.generate(prompt, 200, stop_ids=[]))
        await asyncio.sleep(0)
        step(model, OPTIMIZERS["sgd"](model.parameters()))
        made = await running
        assert_close(made.logprobs, old.score(prompt, made.token_ids))
        assert_current(lm, model)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_may_ask_between_a_steps_writes(by_keyword):
    model, rows = build(), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        assert_current(lm, model)
        rows.append(lm.next_token_logprobs_sync(CONTEXT))
        optimizer.zero_grad()
        ids = torch.tensor([CONTEXT], device=model.device)
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        return loss

    with AsyncTransformer(model, tokenizer()) as lm:
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
        assert_current(lm, model)
    assert (rows[0] - rows[-1]).abs().max() > 0.05


def test_calls_during_a_step_raise_and_so_do_those_after_one_that_failed():
    class Failing(torch.optim.SGD):
        def step(self):
            for each in lm, client:
                with pytest.raises(BackendError, match="an optimizer is writing"):
                    thread.submit(each.next_token_logprobs_sync, CONTEXT).result()
            model.lm_head.weight.data *= 2
            raise MemoryError

    model = build()
    with AsyncTransformer(model, tokenizer()) as lm, ThreadPoolExecutor(1) as thread:
        with serving(lm) as server, RemoteLM(server.address) as client, pytest.raises(MemoryError):
            assert_current(client, model)
            Failing(model.parameters()).step()
        with pytest.raises(BackendError, match="call clear_cache"):
            lm.next_token_logprobs_sync(CONTEXT)
        lm.clear_cache()
        assert_current(lm, model)


def test_what_a_step_drops_is_no_sign_of_a_small_cache(rng):
    model, prompts = build(), [tokens(rng, 30) for _ in range(8)]
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    with serve(model, kv_cache_bytes=512 * 300) as lm:
        with warnings.catch_warnings(action="error", category=KVCacheWarning):
            for _ in range(4):
                lm.batch_next_token_logprobs_sync(prompts)
                lm.next_token_logprobs_sync(tokens(rng, 100))
                step(model, optimizer)
        assert lm.stats.tokens_evicted


def test_an_adapter_is_never_applied_twice():
    policy = with_lora(build())
    with serve(policy) as lm:
        with pytest.raises(ValueError, match="applied twice"):
            lm.add_new_lora(policy, "policy")
        with policy.disable_adapter():
            lm.clear_cache()
        assert_current(lm, build())
        step(policy, OPTIMIZERS["sgd"](policy.parameters()))
        lm.add_new_lora(policy, "policy")
        assert_current(lm, build())
        assert_current(lm, policy, "policy")
        lm.clear_cache()
        with pytest.raises(ValueError, match="applied twice"):
            lm.next_token_logprobs_sync(CONTEXT, "policy")
        assert_current(lm, policy)


def test_wrapped_trainers():
    policy, native = with_lora(build()), build()
    native.add_adapter(LoraConfig(init_lora_weights=False))
    checkpointed = copy.deepcopy(policy)
    checkpoint_wrapper.apply_activation_checkpointing(
        checkpointed, check_fn=lambda module: "Layer" in type(module).__name__
    )
    compiled_inside = with_lora(torch.compile(build()), target_modules=["q_proj", "v_proj"])
    with serve(build()) as lm:
        for given, plain in (
            (torch.nn.DataParallel(torch.compile(policy)), policy),
            (compiled_inside, policy),
            (checkpointed, policy),
            (native, native),
        ):
            lm.add_new_lora(given)
            assert_current(lm, plain, "lora_1")


def test_what_is_not_one_plain_lora_is_refused():
    policy = with_lora(build())
    prompted = get_peft_model(build(), PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))
    with serve(build()) as lm, warnings.catch_warnings(action="ignore"):
        for given, message in (
            (build(), "has no peft adapter"),
            (with_lora(build(), use_dora=True), "use_dora"),
            (prompted, "PROMPT_TUNING"),
        ):
            with pytest.raises(ValueError, match=message):
                lm.add_new_lora(given)
        with pytest.raises(TypeError, match="a folder or a PeftModel"):
            lm.add_new_lora(policy.state_dict())
        with rescale_adapter_scale(policy, 0.5), pytest.raises(ValueError, match="rescaled"):
            lm.add_new_lora(policy)
        policy.merge_adapter()
        with pytest.raises(ValueError, match="unmerge_adapter"):
            lm.add_new_lora(policy)
        policy.unmerge_adapter()
        policy.add_adapter("other", LoraConfig())
        policy.base_model.set_adapter(["default", "other"])
        with pytest.raises(ValueError, match="choose one"):
            lm.add_new_lora(policy)
