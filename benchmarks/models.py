"""The models that benchmarks run on, and the plain forward pass that checks their rows."""

import inspect
import tempfile
import textwrap
from contextlib import contextmanager

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging

PROSE = inspect.getdoc(textwrap.TextWrapper)  # English that every Python has
PROSE_TOKENS = 128  # how much of it is used
SMOLLM, _SMOLLM_COMMIT = "HuggingFaceTB/SmolLM2-135M", "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
WEIGHTLESS, BARE, BARE_WORDS, BARE_DRAFT = "weightless", "bare", "bare-words", "bare-draft"
_TWO_LAYERS = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,  # so that a wrong context gives a visibly wrong row
}
_NEXT_TO_NOTHING = {
    "vocab_size": 384,
    "hidden_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
    "initializer_range": 0.15,
}
_WINDOWED = _NEXT_TO_NOTHING | {  # so that attention costs the same at any length
    "model_type": "mistral",
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "sliding_window": 48,
}
RANDOM_MODELS = {
    BARE: _WINDOWED,
    BARE_WORDS: _WINDOWED | {"vocab_size": 2048, "eos_token_id": 0},
    BARE_DRAFT: _WINDOWED | {"vocab_size": 2048, "eos_token_id": 0, "intermediate_size": 16},
    "bare-recurrent": _NEXT_TO_NOTHING
    | {
        "model_type": "mamba2",
        "num_hidden_layers": 1,
        "num_heads": 1,
        "head_dim": 64,
        "state_size": 16,
        "n_groups": 1,
    },
    WEIGHTLESS: _TWO_LAYERS,
    "weightless-wide": _TWO_LAYERS | {"vocab_size": 151936},
    "dense": {  # the shape of Qwen3 0.6B
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "windowed": {  # the layers of Gemma 3 270M
        "model_type": "gemma3_text",
        "vocab_size": 49152,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "hybrid": {  # the layers of Granite 4.0 H 350M
        "model_type": "granitemoehybrid",
        "vocab_size": 49152,
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_hidden_layers": 8,
        "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "position_embedding_type": "nope",
    },
}
COMMITS = {
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    "EleutherAI/pythia-70m": "a39f36b100fe8a5377810d56c3f4789b9c53ac42",
}

logging.disable_progress_bar()


def download_smollm():
    files = ["*.json", "*.txt", "*.safetensors"]
    return snapshot_download(
        SMOLLM, revision=_SMOLLM_COMMIT, allow_patterns=files, ignore_patterns="*/*"
    )


@contextmanager
def located(name):
    """A name that every library can load. A random model is made in a temporary folder."""
    if name in COMMITS:
        files = ["*.json", "*.txt", "*.safetensors"]
        name = snapshot_download(
            name, revision=COMMITS[name], allow_patterns=files, ignore_patterns="*/*"
        )
    if name not in RANDOM_MODELS:
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model(**{"max_position_embeddings": 4096} | RANDOM_MODELS[name])
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        made_up_tokenizer(config.vocab_size).save_pretrained(folder)
        yield folder


def made_up_tokenizer(size):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"word{n}" for n in range(size - len(pieces))]
    tokenizer = Tokenizer(BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=pieces[-1])


class Plain:
    def __init__(self, path):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()
        self.width = len(AutoTokenizer.from_pretrained(path))
        self.vocabulary = min(self.width, self.model.config.get_text_config().vocab_size)
        self.positions = getattr(self.model.config, "max_position_embeddings", 1 << 20)

    @torch.no_grad()
    def score(self, context, continuation, temperature=1):
        logits = self.model(torch.tensor([context + continuation[:-1]])).logits[0]
        rows = (logits[len(context) - 1 :, : self.width] / temperature).log_softmax(1)
        return rows[range(len(continuation)), continuation]

    @torch.no_grad()
    def error(self, context, token_ids, logprobs, dtype="float32"):
        """How far `logprobs` are from the truth about `token_ids` (None: all) after `context`.

        In a narrow dtype single columns stray by several nats, so there it is the mean.
        """
        logits = self.model(torch.tensor([context]), logits_to_keep=1).logits[0, -1]
        row = logits[: self.width].log_softmax(0)
        errors = (
            torch.tensor(logprobs)[: len(row)] - (row if token_ids is None else row[token_ids])
        ).abs()
        return (errors.max() if dtype == "float32" else errors.mean()).item()


def options(backend, dtype, **engine_opts):
    """`llm_opts` that leave all but the dtype at its default."""
    if backend == "vllm":
        return {"engine_opts": {"dtype": dtype, **engine_opts}}
    return {"hf_opts": {"dtype": dtype}} if backend == "hf" else {}
