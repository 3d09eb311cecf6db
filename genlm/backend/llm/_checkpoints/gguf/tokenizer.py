"""Builds a Hugging Face tokenizer that encodes text as llama.cpp does for a GGUF file.

The one that transformers builds knows few pre-tokenizers, and changes or drops some tokens.
"""

import warnings
from collections.abc import Callable
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ....tokenization._spelling import ALIAS_PATTERN, alias_piece
from .comparing import REMEDY, broken_ties, check_ids, differences
from .header import read_entries
from .markers import apply_markers
from .splitting import SPLITTINGS
from .vocabulary import MATCHED_WHOLE, SPECIAL, TokenKind, Vocabulary, read_vocabulary

_SPACE = "\u2581"


def load_gguf_tokenizer(
    path: Path,
    given: PreTrainedTokenizerBase | None = None,
    vocabulary: Vocabulary | None = None,
    encode: Callable[[str], list[int]] | None = None,
) -> PreTrainedTokenizerBase:
    """The `given` tokenizer, or else one with exactly the file's tokens, less padding at the end.

    With llama.cpp at hand, give the `vocabulary` as it has it, and its `encode` to compare with.

    Raises:
        ValueError: If none can be built, or it may not be the model's own.
    """
    if vocabulary is None:
        apply_markers(vocabulary := read_vocabulary(dict(read_entries(path)), path))
    if given is not None:
        check_ids(given, vocabulary, path)
        return given
    try:
        _refuse_guesses(vocabulary)
        pieces = _pieces(vocabulary)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=_backend(vocabulary, pieces))
        _name_special_tokens(tokenizer, vocabulary, pieces)
    except Exception as error:  # the tokenizers library raises plain `Exception`
        raise ValueError(
            f"could not build a tokenizer from {str(path)!r} ({error}); {REMEDY}"
        ) from error
    tokenizer.name_or_path = str(path)  # the constructor might look it up on the hub
    templates = vocabulary.templates
    tokenizer.chat_template = (
        templates if set(templates) - {"default"} else templates.get("default")
    )
    wrong = list(differences(tokenizer, vocabulary, encode)) if encode else []
    wrong += broken_ties(tokenizer, vocabulary) if vocabulary.model == "llama" else []
    if wrong:
        raise ValueError(
            f"a tokenizer built from {str(path)!r} would split some text otherwise than llama.cpp "
            f"does, such as {min(wrong, key=len)!r}; {REMEDY}"
        )
    _warn_of_repeats(vocabulary, path)
    return tokenizer


def _pieces(vocabulary: Vocabulary) -> list[str]:
    """A distinct text for each id."""
    pieces = [text.decode() for text in vocabulary.tokens[: vocabulary.unpadded_size()]]
    for token in vocabulary.hidden_ids():
        if token < len(pieces):
            pieces[token] = alias_piece(pieces[token], token)
    return pieces


def _backend(vocabulary: Vocabulary, pieces: list[str]) -> Tokenizer:
    if not pieces:
        raise ValueError("it has no vocabulary")
    builders = {"gpt2": _bpe, "gemma4": _bpe, "llama": _sentencepiece, "t5": _unigram}
    if vocabulary.model not in builders:
        raise ValueError(f"its tokenizer is of the kind {vocabulary.model!r}")
    backend = builders[vocabulary.model](vocabulary, {piece: i for i, piece in enumerate(pieces)})
    if vocabulary.hidden_ids():
        unalias = decoders.Replace(Regex(ALIAS_PATTERN), "")
        backend.decoder = decoders.Sequence([unalias, backend.decoder])
    backend.add_tokens(
        [
            AddedToken(
                piece, special=kind in SPECIAL, normalized=False, rstrip=i in vocabulary.strips
            )
            for i, (piece, kind) in enumerate(zip(pieces, vocabulary.kinds, strict=False))
            if kind in MATCHED_WHOLE
        ]
    )
    return backend


def _bpe(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    splitting = vocabulary.splitting
    merges = []
    for merge in map(bytes.decode, dict.fromkeys(vocabulary.settings.get("merges", ()))):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    options = {"ignore_merges": splitting.whole_words, "byte_fallback": not splitting.byte_level}
    backend = Tokenizer(models.BPE(ids, merges, **options))
    steps: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(Regex(p), "isolated") for p in splitting.patterns
    ]
    if splitting.byte_level:
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        # Both libraries drop a byte that has no token, but only llama.cpp does not merge across it.
        if missing := sorted(set(pre_tokenizers.ByteLevel.alphabet()) - ids.keys()):
            escaped = "".join(rf"\u{ord(char):04x}" for char in missing)
            steps.append(pre_tokenizers.Split(Regex(f"[{escaped}]"), "removed"))
        backend.decoder = decoders.ByteLevel()
    else:
        prefix = vocabulary.settings.get("metaspace.prepend_scheme") == b"first"
        steps.insert(0, pre_tokenizers.Metaspace(_SPACE, "first" if prefix else "never", False))
        backend.decoder = _space_decoder(prefix)
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    """SentencePiece joins the neighbours that make the best token, and the leftmost in a tie."""
    scores = vocabulary.settings.get("scores") or [0.0] * len(ids)
    ranked = [
        # Runs of one character often share a score. Growing the longest first imitates "leftmost".
        (-scores[i], 0 if piece.strip(piece[0]) else -cut, i, -cut, piece[:cut], piece[cut:])
        for piece, i in ids.items()
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    merges = [merge[-2:] for merge in sorted(ranked)]
    unknown = list(ids)[vocabulary.roles["unk"]]
    backend = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefix = vocabulary.settings.get("add_space_prefix", True)
    steps: list[normalizers.Normalizer] = [normalizers.Prepend(_SPACE)] if prefix else []
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.decoder = _space_decoder(prefix)
    return backend


def _unigram(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    settings = vocabulary.settings
    scored = list(zip(ids, map(float, settings["scores"]), strict=False))
    backend = Tokenizer(models.Unigram(scored, vocabulary.roles["unk"]))
    steps: list[normalizers.Normalizer] = (
        [normalizers.NFC()] if settings.get("normalizer.nfc") else []
    )
    if table := settings.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(number & 0xFF for number in table)))
    if settings.get("remove_extra_whitespaces"):
        steps.append(normalizers.Replace(Regex(r" +(?= |\z)"), ""))
    prefix = settings.get("add_space_prefix", False)
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "always" if prefix else "never", False)
    backend.decoder = _space_decoder(prefix)
    return backend


def _space_decoder(has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def _name_special_tokens(
    tokenizer: PreTrainedTokenizerFast, vocabulary: Vocabulary, pieces: list[str]
) -> None:
    """Set the roles. The constructor would also match each whole in a text, whatever its kind."""
    roles = dict(vocabulary.roles)
    if vocabulary.is_guessed("bos") and not vocabulary.adds_bos:
        del roles["bos"]  # the model has none
    named = {f"{role}_token": pieces[token] for role, token in roles.items()}
    tokenizer.SPECIAL_TOKENS_ATTRIBUTES = [
        *dict.fromkeys([*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *named])
    ]
    for name, piece in named.items():
        setattr(tokenizer, name, piece)
    kinds = zip(pieces, vocabulary.kinds, strict=False)
    special = (piece for piece, kind in kinds if kind in SPECIAL)
    tokenizer.extra_special_tokens = [piece for piece in special if piece not in named.values()]
    tokenizer.add_bos_token, tokenizer.add_eos_token = vocabulary.adds_bos, vocabulary.adds_eos


def _refuse_guesses(vocabulary: Vocabulary) -> None:
    if vocabulary.model != "gpt2" or not vocabulary.tokens:
        return
    if not vocabulary.settings.get("pre"):
        raise ValueError("the file names no pre-tokenizer, so how it splits text is not known")
    if vocabulary.pre not in SPLITTINGS:
        raise ValueError(
            f"its pre-tokenizer, {vocabulary.pre!r}, is not one that this library knows"
        )
    for role in ("bos", "eos") if vocabulary.adds_bos else ("eos",):
        if vocabulary.is_guessed(role):
            raise ValueError(f"the file states no {role.upper()} token")


def _warn_of_repeats(vocabulary: Vocabulary, path: Path) -> None:
    repeats = vocabulary.repeats()
    if ordinary := [token for token in repeats if vocabulary.kinds[token] != TokenKind.UNUSED]:
        token, text = ordinary[0], vocabulary.tokens[ordinary[0]].decode(errors="replace")
        warnings.warn(
            f"{str(path)!r} has repeated tokens, such as {text!r}, which is encoded as id "
            f"{repeats[token]} and never as {token}",
            stacklevel=5,
        )
