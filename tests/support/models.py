"""Tiny models built in memory, and traffic that takes every branch of a path."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from genlm.backend.llm import AsyncTransformer
from genlm.backend.llm.hf._prepack import PrepackedLinear

from . import assert_close, assert_rows, make_tokenizer, tokens
from .internals import queue_of, runner_of

tokenizer = functools.cache(make_tokenizer)
DEVICE = "cpu"  # as --device says

SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 320,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}


def build(family="llama", **config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SMALL | config)
        return AutoModelForCausalLM.from_config(config).eval().to(DEVICE)


def serve(model, **options):
    return AsyncTransformer(model, tokenizer(), cache_size=0, **options)


def strategy_of(lm):
    return runner_of(lm).strategy


def running(lm):
    """The backend's copy of the module tree, to hook without its knowing."""
    return runner_of(lm).network._model


def prepacked_layers(lm):
    return sum(isinstance(module.forward, PrepackedLinear) for module in running(lm).modules())


def assert_keeps_its_copy(lm):
    """The backend's own steps must not look like changes to the model."""
    lm.next_token_logprobs_sync([1, 2])
    before = running(lm), queue_of(lm).epoch
    lm.next_token_logprobs_sync([1, 2, 3])
    assert (running(lm), queue_of(lm).epoch) == before


def exercise(lm, oracle, rng, lora_name=None):
    """Forks, unrelated contexts, steps of one token and of several, prefixes and a score."""
    prompt = tokens(rng, 45)
    contexts = [prompt + tokens(rng, n) for n in (1, 1, 4)] + [tokens(rng, n) for n in (1, 30)]
    for growth in (1, 1, 5, 0):
        assert_rows(lm.batch_next_token_logprobs_sync(contexts, lora_name), contexts, oracle)
        contexts = [context + tokens(rng, growth) for context in [contexts[0], *contexts]]
    prefixes = [prompt[:n] for n in range(21, 28)]
    assert_rows(lm.batch_next_token_logprobs_sync(prefixes, lora_name), prefixes, oracle)
    tail = tokens(rng, 4)
    expected = [oracle.row(prompt + tail[:i])[token] for i, token in enumerate(tail)]
    assert_close(lm.score_sync(prompt, tail, lora_name), torch.stack(expected))
