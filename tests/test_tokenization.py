import copy
import io
import operator
import pickle
import shutil
from pathlib import Path

import mistral_common
import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, trainers
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    MistralCommonBackend,
    SentencePieceBackend,
)

from genlm.backend.tokenization import Token, decode_vocab

from .support import GPT2, PYTHIA, SMOLLM, pinned
from .support.small_tokenizers import (
    CORPUS,
    byte_fallback,
    byte_level,
    edit_model,
    metaspace,
    wrap,
)

TEXT = "the naïve fox\n\tsaid 日本語 🙂    twice"


def spell(tokenizer, text):
    byte_vocab, str_vocab = decode_vocab(tokenizer)
    assert len(byte_vocab) == len(str_vocab) == len(tokenizer)
    assert [token.token_id for token in byte_vocab] == list(range(len(tokenizer)))
    assert all(type(token) is Token for token in byte_vocab)
    assert all(str_vocab)
    return b"".join(byte_vocab[i] for i in tokenizer.encode(text, add_special_tokens=False))


def test_token_is_bytes_with_an_id():
    token = Token(token_id=7, byte_string=b"ab")
    assert (token.token_id, list(token), token[0]) == (7, [97, 98], 97)
    assert b"".join([token, token]) == b"abab"
    assert repr(token) == "Token(token_id=7, byte_string=b'ab')"
    for plain in (token.byte_string, bytes(token), Token.as_bytes(token)):
        assert type(plain) is bytes
        assert plain == b"ab"
    assert Token.as_bytes("ab") == "ab"
    assert [Token.is_plain_bytes(x) for x in (b"ab", token, "ab")] == [True, False, False]


@pytest.mark.parametrize("args", [("1", b"a"), (1.0, b"a"), (1, "a"), (1, 3), (1, bytearray(1))])
def test_token_rejects_other_types(args):
    with pytest.raises(TypeError):
        Token(*args)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_tokens_compare_by_id_and_with_bytes_by_content(name):
    compare = getattr(operator, name)
    pairs = [(1, b"a"), (1, b"b"), (2, b"a")]
    for i, x in pairs:
        for j, y in pairs:
            assert compare(Token(i, x), Token(j, y)) == compare(i, j)
            assert compare(Token(i, x), y) == compare(x, Token(j, y)) == compare(x, y)


def test_token_hashes_by_id():
    token = Token(7, b"a")
    assert hash(token) == hash(7)
    assert Token(7, b"a") in {token}
    assert b"a" not in {token}
    assert 7 not in {token}


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_token_survives_copying(clone):
    assert repr(clone(Token(7, b"a"))) == "Token(token_id=7, byte_string=b'a')"


@pytest.mark.parametrize("name", [GPT2, SMOLLM, PYTHIA])
def test_published_tokenizers(name):
    tokenizer = AutoTokenizer.from_pretrained(pinned(name))
    assert spell(tokenizer, TEXT + tokenizer.eos_token) == (TEXT + tokenizer.eos_token).encode()
    _, texts = decode_vocab(tokenizer, "replace")
    singles = [[i] for i in range(len(tokenizer))]
    assert texts == tokenizer.backend_tokenizer.decode_batch(singles, skip_special_tokens=False)


@pytest.mark.parametrize("make", [byte_level, lambda: byte_level(decoder=False), byte_fallback])
def test_any_text_round_trips(make):
    assert spell(make(), TEXT) == TEXT.encode()


@pytest.mark.parametrize(
    ("source", "name", "prefix"),
    [
        ("tekken_240718.json", "tekken.json", ""),
        ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3", " "),
    ],
)
def test_mistrals_own_formats(source, name, prefix, tmp_path):
    shutil.copyfile(Path(mistral_common.__file__).parent / "data" / source, tmp_path / name)
    tokenizer, text = MistralCommonBackend.from_pretrained(tmp_path), TEXT + " 歪𝔘"
    assert spell(tokenizer, text) == (prefix + text).encode()
    assert decode_vocab(tokenizer)[0][tokenizer.eos_token_id] == b"</s>"


def test_a_tokenizer_of_bytes():
    assert spell(ByT5Tokenizer(), TEXT) == TEXT.encode()


@pytest.mark.parametrize("decoder", [None, decoders.Fuse()])
def test_a_tokenizer_of_characters(decoder):
    backend = Tokenizer(models.BPE())
    backend.decoder = decoder
    backend.train_from_iterator([*CORPUS, TEXT], trainers.BpeTrainer(vocab_size=60))
    assert spell(wrap(backend), TEXT) == TEXT.encode()


def test_sentencepiece_without_a_decoder():
    tokenizer = byte_fallback()
    tokenizer.backend_tokenizer.decoder = None
    assert spell(tokenizer, TEXT) == TEXT.encode()


def test_sentencepiece_without_byte_fallback():
    assert spell(metaspace(), "the naïve fox") == " the naïve fox".encode()


@pytest.mark.parametrize(("fallback", "text"), [(True, "the 日本 fox"), (False, "the naïve fox")])
def test_sentencepiece_model_file(tmp_path, fallback, text):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=320 if fallback else 60,
        hard_vocab_limit=False,
        byte_fallback=fallback,
        minloglevel=2,
    )
    path = tmp_path / "tokenizer.model"
    path.write_bytes(model.getvalue())
    tokenizer = SentencePieceBackend(vocab_file=str(path), unk_token="<unk>")
    assert spell(tokenizer, text) == f" {text}".encode()


@pytest.mark.parametrize("make", [byte_level, byte_fallback, metaspace])
@pytest.mark.parametrize("text", ["crème", "Ġü", "<|日本|>", "two words", "ick", "本"])
def test_added_tokens_are_literal(make, text):
    tokenizer = make()
    tokenizer.add_tokens([text])
    byte_vocab, str_vocab = decode_vocab(tokenizer)
    i = tokenizer.convert_tokens_to_ids(text)
    assert (byte_vocab[i], str_vocab[i]) == (text.encode(), text)


@pytest.mark.parametrize(("make", "text"), [(byte_level, "<a▁b>"), (byte_fallback, "<a b>")])
def test_space_mark_in_added_tokens_follows_the_decoder(make, text):
    tokenizer = make()
    tokenizer.add_tokens(["<a▁b>"])
    assert decode_vocab(tokenizer)[1][-1] == text == tokenizer.decode([len(tokenizer) - 1])


@pytest.mark.parametrize(("make", "piece"), [(byte_level, "Ĺ"), (byte_fallback, "<0x97>")])
def test_part_of_a_character(make, piece):
    tokenizer = make()
    i = tokenizer.convert_tokens_to_ids(piece)
    for fallback, text in {"tokenizer": piece, "latin1": "\x97", "replace": "\ufffd"}.items():
        byte_vocab, str_vocab = decode_vocab(tokenizer, byte2str_fallback=fallback)
        assert (byte_vocab[i], str_vocab[i]) == (b"\x97", text)


def test_unknown_fallback():
    with pytest.raises(ValueError, match="byte2str_fallback"):
        decode_vocab(byte_level(), "ignore")


def test_two_ids_with_equal_bytes_stay_distinct():
    byte_vocab, _ = decode_vocab(byte_fallback())
    first, second = (token for token in byte_vocab if token == b"a")
    assert first != second


def test_two_ids_with_the_same_piece():
    tokenizer = edit_model(metaspace(), lambda model: model["vocab"].extend([["zz", -9.0]] * 2))
    assert decode_vocab(tokenizer)[1][-2:] == ["zz", "zz"]


def test_gaps_keep_index_equal_to_id():
    dense = byte_level()
    end = len(dense)
    tokenizer = edit_model(
        dense, lambda model: model["vocab"].update({"Ġfar": end + 2, "": end + 3})
    )
    byte_vocab, str_vocab = decode_vocab(tokenizer)
    assert [token.token_id for token in byte_vocab] == list(range(end + 4))
    unused = [f"<|unused_{end + k}|>" for k in (0, 1, 3)]
    assert str_vocab[end:] == [unused[0], unused[1], " far", unused[2]]
    assert byte_vocab[end:] == [text.encode() for text in str_vocab[end:]]


def test_piece_outside_the_byte_level_alphabet():
    def add(model):
        model["vocab"]["a b"] = len(model["vocab"])

    assert decode_vocab(edit_model(byte_level(), add))[0][-1] == b"a b"
    with pytest.raises(ValueError, match="Could not decode byte representation"):
        decode_vocab(edit_model(byte_level(decoder=False), add))


def test_wordpiece_is_refused():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}))
    backend.decoder = decoders.WordPiece()
    with pytest.raises(ValueError, match=r"Could not decode byte representation.*WordPiece"):
        decode_vocab(wrap(backend))


def test_failed_round_trip_is_refused():
    with pytest.raises(ValueError, match=r"Could not decode byte representation.*comes back"):
        decode_vocab(byte_level(end_of_word_suffix="</w>"))


@pytest.mark.parametrize("length", [3, 200])
def test_tokenizer_is_left_alone(length):
    tokenizer = byte_level()
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(length)
    backend.enable_padding(length=length)
    before = backend.to_str()
    decode_vocab(tokenizer)
    assert backend.to_str() == before
