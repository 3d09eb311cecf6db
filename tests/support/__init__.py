"""Tiny models, and the plain forward pass that every fast path is checked against."""

import copy
import functools
import random

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from genlm.backend import load_model_by_name
from genlm.backend.llm import CustomLM

from .serving import connect_to_own_server

WIDTH = 500  # tokens in the tiny tokenizer; the tiny model pads its logits to 512
TOLERANCE = 1e-3

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
COMMITS = {
    GPT2: "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    PYTHIA: "a39f36b100fe8a5377810d56c3f4789b9c53ac42",
    SMOLLM: "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
}


@functools.cache
def pinned(name):
    """The folder of a published model, at its pinned commit."""
    files = ["*.json", "*.txt", "*.safetensors"]
    return snapshot_download(
        name, revision=COMMITS[name], allow_patterns=files, ignore_patterns="*/*"
    )


def make_tokenizer(size=WIDTH):
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 6))) for _ in range(2000)]
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(words)], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|end|>", eos_token="<|end|>"
    )


def save_tiny_model(path, model_class=LlamaForCausalLM, config_class=LlamaConfig, **config):
    """Its weights are large enough that one wrong token of context moves a row well past 1e-3."""
    defaults = {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 320,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.pop("seed", 0))
        model_class(config_class(**defaults | config)).save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return str(path)


def with_lora(model, seed=0, **settings):
    """The model under peft, with a random adapter."""
    from peft import LoraConfig, get_peft_model

    settings = {"r": 8, "lora_alpha": 16, "init_lora_weights": False} | settings
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return get_peft_model(model, LoraConfig(**settings)).eval()


def save_adapter(model_path, path, seed, targets=("q_proj", "v_proj", "down_proj"), **settings):
    """Write a random LoRA adapter, and return the oracle for the model with it."""
    model = with_lora(load_plain(model_path), seed, target_modules=list(targets), **settings)
    model.save_pretrained(path, save_embedding_layers=False)
    return Oracle(model)


def load_plain(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


class Oracle:
    """Rows from one uncached transformers forward pass per context."""

    tolerance = TOLERANCE

    def __init__(self, model, width=WIDTH):
        self.model = model.eval()
        self.width = width

    @torch.no_grad()
    def rows(self, ids):
        """The row after every prefix of `ids`."""
        inputs = torch.tensor([list(ids)], device=next(self.model.parameters()).device)
        logits = self.model(input_ids=inputs).logits[0]
        return logits[-len(ids) :, : self.width].float().log_softmax(-1).cpu()

    def row(self, ids):
        return self.rows(ids)[-1]

    def score(self, context, continuation):
        rows = self.rows(context + continuation[:-1])[len(context) - 1 :]
        return rows[range(len(continuation)), continuation]


class Custom(CustomLM):
    """A checkpoint served the way that a user would serve a model of their own."""

    def __init__(self, name, **options):
        super().__init__(AutoTokenizer.from_pretrained(name), 320, **options)
        self.oracle = Oracle(load_plain(name))

    def compute_logits(self, contexts):
        return [self.oracle.row(context) + 5 for context in contexts]


def load(name, backend, options):
    if backend == "remote":
        theirs = {key: value for key, value in options.items() if key != "device"}
        return connect_to_own_server(load(name, "hf", theirs), device=options.get("device"))
    if backend == "custom":
        return Custom(name, **options)
    return load_model_by_name(name, backend, options)


class MockOracle(Oracle):
    def __init__(self, lm):
        self.lm = copy.copy(lm)
        # The engine's thread reseeds the original at any moment. A shallow copy shares its state.
        self.lm._rng = copy.deepcopy(lm._rng)

    def row(self, ids):
        return self.lm._get_logprobs(list(ids))

    def rows(self, ids):
        return torch.stack([self.row(ids[: n + 1]) for n in range(len(ids))])


def assert_close(actual, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(
        torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0
    )


def assert_rows(rows, contexts, oracle):
    assert len(rows) == len(contexts)
    for row, context in zip(rows, contexts, strict=True):
        assert_close(row, oracle.row(context))


def tokens(rng, count, width=WIDTH):
    return [rng.randrange(width) for _ in range(count)]


class counted:
    """`with counted(lm) as used:` leaves in `used` how far each of `lm.stats` moved."""

    def __init__(self, lm):
        self.lm = lm

    def __enter__(self):
        self.before = self.lm.stats
        return self

    def __exit__(self, *exc_info):
        vars(self).update(vars(self.lm.stats - self.before))


def assert_frequencies(draws, probabilities):
    """A chi-squared test, with the rare tokens pooled, at about five standard deviations."""
    counts = torch.bincount(torch.tensor(draws), minlength=len(probabilities)).double()
    expected = probabilities.double() * len(draws)
    assert not counts[expected == 0].any()
    common = expected >= 5
    pooled = [(counts[~common].sum(), expected[~common].sum())] if expected[~common].any() else []
    cells = [*zip(counts[common], expected[common], strict=True), *pooled]
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    assert statistic < len(cells) + 5 * (2 * len(cells)) ** 0.5
