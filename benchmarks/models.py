"""The models that benchmarks run on, and the plain forward pass that checks their rows."""

import tempfile
from contextlib import contextmanager

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

WEIGHTLESS = "weightless"
COMMITS = {
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    "EleutherAI/pythia-70m": "a39f36b100fe8a5377810d56c3f4789b9c53ac42",
}

logging.disable_progress_bar()


@contextmanager
def located(name):
    """A name that every library can load. The weightless model is made in a temporary folder."""
    if name in COMMITS:
        files = ["*.json", "*.txt", "*.safetensors"]
        name = snapshot_download(
            name, revision=COMMITS[name], allow_patterns=files, ignore_patterns="*/*"
        )
    if name != WEIGHTLESS:
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=4096,
            initializer_range=0.15,  # so that a wrong context gives a visibly wrong row
        )
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


class Plain:
    def __init__(self, path):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()
        self.width = len(AutoTokenizer.from_pretrained(path))
        self.vocabulary = min(self.width, self.model.config.get_text_config().vocab_size)
        self.positions = getattr(self.model.config, "max_position_embeddings", 1 << 20)

    @torch.no_grad()
    def error(self, context, token_ids, logprobs):
        """How far `logprobs` are from the truth about `token_ids` (None: all) after `context`."""
        logits = self.model(torch.tensor([context]), logits_to_keep=1).logits[0, -1]
        row = logits[: self.width].log_softmax(0)
        actual = torch.tensor(logprobs)
        if token_ids is None:
            return (actual[: len(row)].log_softmax(0) - row).abs().max().item()
        return (actual - row[token_ids]).abs().max().item()


def options(backend, dtype, **engine_opts):
    """`llm_opts` that leave all but the dtype at its default."""
    if backend == "vllm":
        return {"engine_opts": {"dtype": dtype, **engine_opts}}
    return {"hf_opts": {"dtype": dtype}} if backend == "hf" else {}
