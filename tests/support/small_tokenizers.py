"""A small tokenizer of each kind."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

CORPUS = ["the quick brown fox jumps over the lazy dog", "a café by the naïve sea"] * 20
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]


def wrap(backend):
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def edit_model(tokenizer, edit):
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    edit(state["model"])
    return wrap(Tokenizer.from_str(json.dumps(state)))


def byte_level(decoder=True, **options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if decoder:
        backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, **options)
    backend.train_from_iterator(CORPUS, trainer)
    return wrap(backend)


def metaspace():
    backend = Tokenizer(models.Unigram())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer(vocab_size=60, special_tokens=["<unk>"], unk_token="<unk>")
    backend.train_from_iterator(CORPUS, trainer)
    return wrap(backend)


def byte_fallback():
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=60))

    def add_bytes(model):
        model["vocab"] |= {piece: i for i, piece in enumerate(BYTE_PIECES, len(model["vocab"]))}

    return edit_model(wrap(backend), add_bytes)
