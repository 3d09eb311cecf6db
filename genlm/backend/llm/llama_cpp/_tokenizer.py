"""Gets a Hugging Face tokenizer for a GGUF file, and checks it against llama.cpp's own."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from .._front.checkpoint import load_tokenizer
from ._weights import Weights

_REMEDY = "give the original model's name or tokenizer as the option tokenizer"
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_MIN_AGREEMENT = 0.95  # converters respell a few tokens, such as runs of spaces
_SAMPLE = (
    "It's 2024, and WE'VE paid $1234567.89!\n\n    if x_1 >= f(y):\n\treturn 'café 你好'  # 🔥"
)


def get_tokenizer(path: Path, weights: Weights, given: Any) -> Any:
    """`given` is a tokenizer, the name of one, or None to build one from the file."""
    if given is None:
        tokenizer = _build(path, weights)
    else:
        tokenizer = load_tokenizer(given) if isinstance(given, str | os.PathLike) else given
    if weights.has_vocabulary:
        _check_ids(tokenizer, path, weights)
    return tokenizer


def _build(path: Path, weights: Weights) -> Any:
    # `from_pretrained` would prefer any tokenizer files that lie in the same folder.
    try:
        draft = PreTrainedTokenizerFast(gguf_file=path.name, name_or_path=str(path.parent))
        backend = _with_own_ids(draft.backend_tokenizer, weights)
    except Exception as error:  # the tokenizers library raises plain `Exception`
        raise ValueError(
            f"transformers could not build a tokenizer from {str(path)!r} ({error}); {_REMEDY}"
        ) from error
    roles = {role: draft.init_kwargs.get(role) for role in _ROLES}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, name_or_path=str(path), chat_template=draft.chat_template, **roles
    )
    tokenizer.add_bos_token = weights.adds_bos
    if tokenizer.encode(_SAMPLE, add_special_tokens=False) != weights.encode(_SAMPLE):
        warnings.warn(
            f"the tokenizer built from {str(path)!r} splits some text otherwise than llama.cpp "
            f"does; {_REMEDY}",
            stacklevel=4,
        )
    return tokenizer


def _with_own_ids(draft: Tokenizer, weights: Weights) -> Tokenizer:
    """The same tokenizer with exactly the file's tokens, less any padding at the end.

    transformers adds tokens that the model lacks, and gives new ids to some that it has.
    """
    spec = json.loads(draft.to_str())
    pieces, added = weights.pieces()[: weights.unpadded_size()], weights.added_tokens()
    if spec["decoder"]["type"] != "ByteLevel":  # keep its spelling of spaces
        pieces = [draft.id_to_token(i) or piece for i, piece in enumerate(pieces)]
    spec["model"]["vocab"] = {piece: i for i, piece in enumerate(pieces)}
    if len(spec["model"]["vocab"]) != len(pieces):
        raise ValueError("several ids have the same text")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec["added_tokens"] = [
        {"id": i, "content": pieces[i], "special": special, **flags} for i, special in added.items()
    ]
    spec["post_processor"] = None
    return Tokenizer.from_str(json.dumps(spec))


def _check_ids(tokenizer: Any, path: Path, weights: Weights) -> None:
    count = min(len(tokenizer), weights.vocab_size)
    pairs = zip(tokenizer.convert_ids_to_tokens(range(count)), weights.pieces(), strict=False)
    different = [(i, ours, its) for i, (ours, its) in enumerate(pairs) if ours != its]
    if len(different) > (1 - _MIN_AGREEMENT) * count:
        index, ours, its = different[0]
        raise ValueError(
            f"the tokenizer does not belong to {str(path)!r}: {len(different)} ids differ, such as "
            f"{index}, which is {ours!r} in the tokenizer and {its!r} in the file; {_REMEDY}"
        )
