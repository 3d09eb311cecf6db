"""Drives the engine's matcher with no engine."""

import json
from pathlib import Path

import mistral_common
import numpy as np
from transformers import MistralCommonBackend

from genlm.backend.llm._grammars.vocabulary import Index, TokenizerFacts
from genlm.backend.tokenization import decode_vocab


def mistral(folder, name, saved_as):
    (folder / saved_as).symlink_to(Path(mistral_common.__file__).parent / "data" / name)
    return MistralCommonBackend.from_pretrained(folder)


def tekken(folder):
    return mistral(folder, "tekken_240911.json", "tekken.json")


def index_of(tokenizer):
    vocab, _ = decode_vocab(tokenizer)
    return Index(vocab, TokenizerFacts.of(tokenizer, vocab, len(vocab)))


def source_of(lark):
    return json.dumps({"grammars": [{"lark_grammar": lark}]}).encode()


def ids_in(mask, index):
    bits = np.frombuffer(mask, np.uint8, index.mask_size)
    return set(np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist())
