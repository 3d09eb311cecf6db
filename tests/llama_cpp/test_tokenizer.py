"""The tokenizer that is built from a file, against llama.cpp's own."""

import contextlib
import itertools
import pickle
import random
import shutil
from pathlib import Path

import llama_cpp
import pytest
import torch
from transformers import AutoTokenizer

from genlm.backend.llm import AsyncTransformer
from genlm.backend.llm._checkpoints.gguf import markers as gguf_markers
from genlm.backend.llm._checkpoints.gguf.splitting import SPLITTINGS
from genlm.backend.llm._checkpoints.gguf.tokenizer import load_gguf_tokenizer
from genlm.backend.tokenization._spelling import byte_level_piece

from ..support import GPT2, WIDTH, pinned
from ..support.gguf_files import (
    ALPHABET,
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    serve,
    write_byte_level,
    write_sentencepiece,
)
from ..support.gguf_writer import write_gguf
from ..support.internals import engine_of

CHARACTERS = "astAS019.,!'/_($~` \t\r\néЖжა你のก한४\u0301½€—。\u00a0\u3000\u200d🙂"
PARTS = [*CHARACTERS, *"a1 \n" * 3, "'s", "'LL", "'re", "  ", "1234", "\r\n"]
PIECES = ["▁a", "ab", "ba", "▁ab", "aba", "▁▁", "bb", "▁", "a", "b"]


def random_texts(parts, count):
    rng = random.Random(1)
    return ["".join(rng.choices(parts, k=rng.randint(0, 30))) for _ in range(count)]


@contextlib.contextmanager
def reference(path):
    """llama-cpp-python's wrapper of a file's vocabulary."""
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(path), params=params, verbose=False)
    with contextlib.closing(model):
        yield model


def assert_same_ids(tokenizer, path, texts):
    with reference(path) as model:
        for text in texts:
            assert tokenizer.encode(text) == model.tokenize(text.encode(), True, True), text
        assert tokenizer.eos_token_id == model.token_eos()


@pytest.fixture(scope="module")
def every_pair():
    """Merges that first make each character, then join any two, so that each cut shows."""
    characters = [byte_level_piece(char.encode()) for char in dict.fromkeys("".join(PARTS))]
    merges = [(char[:n], char[n]) for char in characters for n in range(1, len(char))]
    pairs = list(itertools.product(characters, repeat=2))
    random.Random(0).shuffle(pairs)
    merges = list(dict.fromkeys(merges + pairs))
    words = [*map("".join, merges), "Ġaaa", "123"]  # no merge makes the last two
    return [(word, NORMAL) for word in words], [" ".join(merge) for merge in merges]


@pytest.mark.parametrize("pre", [name for name, kind in SPLITTINGS.items() if kind.byte_level])
def test_each_pre_tokenizer(every_pair, tmp_path, pre):
    path = write_byte_level(tmp_path / "m.gguf", *every_pair, tokenizer_pre=pre)
    texts = ["a aaa 123", *random_texts(PARTS, 100)]
    assert_same_ids(load_gguf_tokenizer(path), path, texts)


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"token_types": None},
        {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True},
        {"name": "Phi-3 Mini", "bos_token_id": 2, "eos_token_id": 1},
        {"tokenizer_model": "gemma4", "bos_token_id": 1, "eos_token_id": 2},
        {"tokenizer_model": "gpt2", "tokenizer_pre": "sarvam-moe", "eos_token_id": 2},
        {"tokenizer_model": "t5", "add_space_prefix": True, "remove_extra_whitespaces": True},
    ],
    ids=str,
)
def test_vocabularies_that_spell_a_space_with_a_mark(tmp_path, metadata):
    extra = [("<|endoftext|>", CONTROL), ("<|user|>", CONTROL), ("<think>", USER_DEFINED)]
    if metadata.get("tokenizer_model") in ("gemma4", "gpt2"):
        metadata = metadata | {"token_merges": ["▁ a", "a b", "▁a b", "▁ ▁", "b b"]}
    if metadata.get("tokenizer_model") == "t5":  # whose best split must not be a tie
        rng = random.Random(0)
        metadata = metadata | {"token_scores": [-rng.random() for _ in range(16)]}
        metadata |= {"has_bytes": False, "unk_token_id": 0}
    path = write_sentencepiece(tmp_path / "m.gguf", PIECES, extra, **metadata)
    texts = random_texts([*"aabb  \né🙂", "<s>", "<|user|>", "<think>"], 200)
    with serve(path) as lm:
        assert_same_ids(lm.tokenizer, path, texts)
        assert lm.tokenizer.decode(lm.tokenizer.encode("ab a", add_special_tokens=False)) == "ab a"
    assert_same_ids(load_gguf_tokenizer(path), path, texts)


def test_sentencepiece_without_byte_tokens(tmp_path):
    """llama.cpp would end the process if it were asked to encode another character."""
    path = write_sentencepiece(tmp_path / "m.gguf", PIECES, has_bytes=False)
    with serve(path) as lm:
        assert_same_ids(lm.tokenizer, path, random_texts("ab ", 50))
        assert lm.tokenizer.encode("é")[-1] == lm.tokenizer.unk_token_id == 0


def test_missing_bytes_and_stray_merges(tmp_path):
    alphabet = [char for char in ALPHABET if char != byte_level_piece(b"\x04")]
    extra = [(word, NORMAL) for word in ("!!", "qz", "zq")]
    merges = ["q z", "z q", "q z", "! !", "x yy"]
    path = write_byte_level(tmp_path / "m.gguf", extra, merges, alphabet)
    with serve(path) as lm:
        assert_same_ids(lm.tokenizer, path, ["!\x04!", "zqz", "xyy"])


def test_all_special_tokens_and_chat_templates_are_kept(tmp_path):
    extra = [("qz", NORMAL), ("<think>", USER_DEFINED), ("<|im_end|>", NORMAL)]
    extra += [(f"<{name}>", CONTROL) for name in ("eot", "eom", "pad", "sep", "mask", "tool")]
    roles = {"eot": 260, "eom": 261, "pad": 262, "sep": 263, "mask": 264}
    ids = {f"{role}_token_id": token for role, token in roles.items()}
    templates = {"default": "{{ eot_token }}", "tool_use": "{{ tools[0].name }}", "rag": "r"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    path = write_byte_level(tmp_path / "m.gguf", extra, chat_template=listed, **ids)
    with serve(path) as lm:
        assert sorted(engine_of(lm).info.end_ids) == [0, 259, 260, 261]
    lm.tokenizer.save_pretrained(tmp_path / "saved")
    copies = (
        pickle.loads(pickle.dumps(lm.tokenizer)),
        AutoTokenizer.from_pretrained(tmp_path / "saved"),
    )
    for tokenizer in (lm.tokenizer, *copies):
        assert {name: getattr(tokenizer, name) for name in ids} == ids
        assert sorted(tokenizer.all_special_ids) == [0, *range(259, 266)]
        assert tokenizer.encode("<think><|im_end|><tool>") == [258, 259, 265]
        assert tokenizer.decode([258, 259, 265], skip_special_tokens=True) == "<think>"
        assert tokenizer.chat_template == templates
        chat = [{"role": "user", "content": "a"}]
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "<eot>"
        assert tokenizer.apply_chat_template(chat, [{"name": "f"}], tokenize=False) == "f"


@pytest.mark.parametrize(
    "markers",
    [
        "<end_of_turn> <|end|> </s> <start_of_turn> <|fim_prefix|> <SUF> <|file_sep|> <PAD>",
        f"{gguf_markers._ENDS} <|channel|>".replace("<|endoftext|>", ""),
    ],
    ids=["some", "all ends"],
)
def test_markers_that_the_file_calls_ordinary_are_known_on_transformers_too(tmp_path, markers):
    path = write_byte_level(tmp_path / "m.gguf", [(text, NORMAL) for text in markers.split()])
    with serve(path) as own, AsyncTransformer.from_name(path) as lm:
        assert_same_ids(lm.tokenizer, path, [markers])
        assert set(engine_of(lm).info.end_ids) == set(engine_of(own).info.end_ids)
        assert set(lm.tokenizer.all_special_ids) == set(own.tokenizer.all_special_ids)


def test_a_model_without_bos_is_not_given_llama_cpps_default(tmp_path):
    with serve(write_byte_level(tmp_path / "m.gguf", bos_token_id=None)) as lm:
        assert lm.tokenizer.bos_token is None


@pytest.mark.parametrize(
    ("metadata", "doubt"),
    [
        ({"eos_token_id": None}, "states no EOS"),
        ({"bos_token_id": None, "tokenizer_pre": "llama-bpe"}, "states no BOS"),
        ({"tokenizer_pre": None}, "names no pre-tokenizer"),
        ({"tokenizer_pre": "roberta-bpe"}, "'roberta-bpe', is not one"),
    ],
)
@pytest.mark.parametrize("load", [serve, AsyncTransformer.from_name])
def test_a_guess_is_refused(tmp_path, metadata, doubt, load):
    with pytest.raises(ValueError, match=rf"{doubt}.*option tokenizer"):
        load(write_byte_level(tmp_path / "m.gguf", **metadata))


@pytest.mark.parametrize("load", [serve, AsyncTransformer.from_name])
def test_llama_cpps_guess_of_an_end_token_is_not_kept(tmp_path, load):
    own = load_gguf_tokenizer(write_byte_level(tmp_path / "whole.gguf"))
    with load(write_byte_level(tmp_path / "m.gguf", eos_token_id=None), tokenizer=own) as lm:
        assert set(engine_of(lm).info.end_ids) == {0}


@pytest.mark.parametrize("load", [serve, AsyncTransformer.from_name])
def test_equal_scores_are_refused_only_if_they_change_ids(tmp_path, load):
    """Merges can't say that the leftmost of two equal scores wins."""
    tied = {"token_scores": [0.0] * 265}
    path = write_sentencepiece(tmp_path / "m.gguf", ["▁", *"щюя", "щю", "ющ"], **tied)
    state = random.getstate()
    with pytest.raises(ValueError, match=r"otherwise than llama.cpp.*'ющю'.*option tokenizer"):
        load(path)
    assert random.getstate() == state
    pieces = ["▁", *"щюя", "щю", "юя", *("\n" * count for count in range(1, 6))]
    path = write_sentencepiece(tmp_path / "sound.gguf", pieces, token_scores=[0.0] * 270)
    with load(path) as lm:
        assert_same_ids(lm.tokenizer, path, random_texts([*"щюя \n", "\n" * 4], 50))


def test_repeated_tokens_keep_their_ids_and_bytes(tmp_path):
    extra = [("qz", NORMAL), ("qz", NORMAL), ("<|endoftext|>", CONTROL), ("é", USER_DEFINED)]
    extra += [("qz\0", USER_DEFINED), ("[PAD0]", UNUSED), ("[PAD0]", UNUSED)]
    with pytest.warns(UserWarning, match="'qz', which is encoded as id 258 and never as 257"):
        lm = serve(write_byte_level(tmp_path / "m.gguf", extra))
    distinct = [("qz", NORMAL), *((f"<{i}>", NORMAL) for i in range(6))]
    with lm, serve(write_byte_level(tmp_path / "twin.gguf", distinct)) as twin:
        context, tokenizer = [257, 258, 259, 260, 261], lm.tokenizer
        rows = [model.next_token_logprobs_sync(context) for model in (lm, twin)]
        torch.testing.assert_close(rows[0], rows[1][:262].log_softmax(-1))
        assert engine_of(lm).info.end_ids == [0, 259]
    text = "qzqz<|endoftext|>éqz\0"
    assert b"".join(lm.byte_vocab[i] for i in context) == text.encode()
    assert tokenizer.decode(context[:3]) == "qzqz<|endoftext|>"
    assert tokenizer.encode("qz<|endoftext|>") == [258, tokenizer.eos_token_id] == [258, 0]
    assert b"".join(lm.byte_vocab[i] for i in tokenizer.encode("é雨")) == "é雨".encode()


def test_a_repeated_piece_in_sentencepiece(tmp_path):
    path = write_sentencepiece(tmp_path / "m.gguf", ["▁", "a", "▁a", "▁a"])
    with pytest.warns(UserWarning, match="repeated tokens"), serve(path) as lm:
        assert [bytes(token) for token in lm.byte_vocab[261:]] == [b" a", b" a"]
        assert lm.tokenizer.decode([261, 262]) == "a a"
        assert lm.tokenizer.encode("a") == [1, 262]


def test_a_file_without_a_usable_vocabulary_needs_a_tokenizer(tiny_model, tmp_path):
    def edit(writer):
        writer.kv_data[0]["tokenizer.ggml.model"].value = "none"
        writer.add_vocab_size(len(writer.kv_data[0]["tokenizer.ggml.tokens"].value))

    path = write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)
    with pytest.raises(ValueError, match=r"no vocabulary.*option tokenizer"):
        serve(path)
    with serve(path, tokenizer=tiny_model) as lm:
        assert len(lm.next_token_logprobs_sync([1])) == WIDTH


def test_the_tokenizer_comes_from_the_file_alone(tiny_model, tmp_path):
    def edit(writer):
        writer.add_add_bos_token(True)
        writer.add_chat_template("{{ messages[0].content }}!")
        writer.add_eot_token_id(7)

    shutil.copy(Path(pinned(GPT2), "tokenizer.json"), tmp_path)
    original, text = AutoTokenizer.from_pretrained(tiny_model), "the  tide's out, café<|end|>"
    with serve(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)) as lm:
        built = lm.tokenizer
        assert sorted(engine_of(lm).info.end_ids) == [0, 7]
    assert len(built) == WIDTH
    assert built.encode(text) == [0, *original.encode(text)]
    assert built.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"


def test_a_special_token_outside_the_byte_alphabet_keeps_its_id(tiny_model, tmp_path):
    def edit(writer):
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[0] = "<▁end▁>"

    with serve(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)) as lm:
        assert (lm.tokenizer.eos_token_id, len(lm.byte_vocab)) == (0, WIDTH)
        assert lm.byte_vocab[0] == "<▁end▁>".encode()


def test_a_named_tokenizer_must_be_the_models(tiny_model):
    file = Path(tiny_model, "model.gguf")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    with serve(file, tokenizer=tokenizer) as lm:
        assert lm.tokenizer is tokenizer
    with serve(file, tokenizer=tiny_model) as lm:
        assert lm.tokenizer.name_or_path == tiny_model
    with pytest.raises(ValueError, match="does not belong"):
        serve(file, tokenizer=pinned(GPT2))
    with pytest.raises(ValueError, match="does not belong"):
        AsyncTransformer.from_name(file, tokenizer=pinned(GPT2))
