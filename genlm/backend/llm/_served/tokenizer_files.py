"""Carries a tokenizer from a server to its clients as data, never as code."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...tokenization import Token, decode_vocab
from .._wire import encode
from .disk import writing_temporary
from .protocol import Hello

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NAME = re.compile(r"(additional_chat_templates/)?\w[\w.-]*\.(json|txt|jinja|tiktoken|model[\w.]*)")
_NOT_DATA = re.compile(r"auto_map|.*_files?|_?name_or_path")  # settings that name code or paths
_CONFIG = "tokenizer_config.json"
_PROBE = " Hello,  wORLD's 1234567 naïve\n\n\t日本語 🙂 x_y.z(); \ufb01"
_FLAGS = "_add_bos_token", "_add_eos_token", "padding_side", "truncation_side"
_STAGES = "normalizer", "pre_tokenizer", "model", "post_processor", "decoder", "added_tokens"


class Vocabulary(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    byte_vocab: list[Token]
    str_vocab: list[str]


def digest(parts: Sequence[bytes]) -> str:
    return hashlib.sha256(encode([bytes(part) for part in parts])).hexdigest()


def probe_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    special = tokenizer.eos_token or ""  # the text after one may be spelled otherwise
    return list(tokenizer.encode(f"{_PROBE}{special}a {special} b"))


def flags(tokenizer: PreTrainedTokenizerBase) -> dict[str, bool | str | None]:
    return {name: value for name, value in vars(tokenizer).items() if name in _FLAGS}


def save_files(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """The files of `save_pretrained` that are data, by name. Empty if it cannot be saved."""
    with (
        writing_temporary("the tokenizer", "the server's"),
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            tokenizer.save_pretrained(folder)
        except (NotImplementedError, FileNotFoundError, TypeError, ValueError):
            return {}  # clients then bring their own
        except Exception as error:
            if "(os error " in str(error):  # `tokenizers` raises plain `Exception`
                raise OSError(str(error)) from error
            raise
        files = {file.relative_to(folder).as_posix(): file for file in Path(folder).rglob("*")}
        return _only_data({n: file.read_bytes() for n, file in files.items() if file.is_file()})


def load_vocabulary(hello: Hello, own: PreTrainedTokenizerBase | None) -> Vocabulary:
    """The server's tokenizer, or the client's `own`, checked against what the server says of it."""
    if own is not None:
        vocabulary = Vocabulary(own, *decode_vocab(own))
        if digest(vocabulary.byte_vocab) != hello.vocabulary_digest:
            raise ValueError("this tokenizer has another vocabulary than the server's")
        return vocabulary
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    writing = writing_temporary("the server's tokenizer", "this client's")
    with writing, tempfile.TemporaryDirectory() as folder:
        for name, content in _only_data(hello.tokenizer_files).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        failure = None
        # The first keeps its class. The second takes tokenizer.json just as it is.
        for kind in AutoTokenizer, PreTrainedTokenizerFast:
            try:
                found = kind.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
                vocabulary = Vocabulary(found, *decode_vocab(found))
            except Exception as error:  # noqa: BLE001 - `tokenizers` raises plain `Exception`
                failure = error
                continue
            is_alike = digest(vocabulary.byte_vocab) == hello.vocabulary_digest
            if is_alike and probe_ids(found) == hello.probe_ids and _is_as_saved(found, hello):
                vars(found).update({k: v for k, v in hello.tokenizer_flags.items() if k in _FLAGS})
                found.name_or_path = hello.info.name
                return vocabulary
    raise ValueError(
        "the server's tokenizer cannot be rebuilt here from its files, as when it needs code of "
        "its own; load it yourself, and pass it as the option tokenizer"
    ) from failure


def _is_as_saved(tokenizer: PreTrainedTokenizerBase, hello: Hello) -> bool:
    """False if its class has rebuilt it otherwise than tokenizer.json says."""
    saved = hello.tokenizer_files.get("tokenizer.json")
    if saved is None or not hasattr(tokenizer, "backend_tokenizer"):
        return saved is None
    theirs, ours = json.loads(saved), json.loads(tokenizer.backend_tokenizer.to_str())
    if theirs.get("post_processor") is None:  # transformers adds one that changes nothing
        theirs["post_processor"] = ours.get("post_processor")
    return all(theirs.get(stage) == ours.get(stage) for stage in _STAGES)


def _only_data(files: dict[str, bytes]) -> dict[str, bytes]:
    kept = {n: data for n, data in files.items() if _NAME.fullmatch(n) and n != "config.json"}
    if _CONFIG in kept:
        settings = dict(json.loads(kept[_CONFIG])).items()
        kept[_CONFIG] = json.dumps(
            {k: v for k, v in settings if not _NOT_DATA.fullmatch(k)}
        ).encode()
    return kept
