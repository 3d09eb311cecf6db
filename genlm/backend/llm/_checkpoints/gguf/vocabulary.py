"""A GGUF file's tokens and special ids, with llama.cpp's defaults for what the file leaves out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from .header import Entry
from .splitting import SPLITTINGS, Splitting

TOKENS_KEY = "tokenizer.ggml.tokens"
_TEMPLATE_KEY = "tokenizer.chat_template"
FILL_IN_ROLES = ("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep")
# Each role's name in transformers, and in a file.
_ROLES = {"unk": "unknown", "pad": "padding", "sep": "seperator"} | {
    role: role for role in ("cls", "mask", *FILL_IN_ROLES, "eom", "eot", "bos", "eos")
}
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "gpt2": {"bos": 11, "eos": 11},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}


class TokenKind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


SPECIAL = (TokenKind.UNKNOWN, TokenKind.CONTROL)
MATCHED_WHOLE = (*SPECIAL, TokenKind.USER_DEFINED)


@dataclass
class Vocabulary:
    """What a file says of its tokenizer.

    Attributes:
        settings: The file's `tokenizer.ggml` values, by the rest of their keys.
        model: The algorithm, such as `"llama"` for SentencePiece and `"gpt2"` for BPE.
        pre: The name of BPE's pre-tokenizer.
        tokens: Each token, as the file spells it.
        kinds: Each token's `TokenKind`.
        roles: The ids of `"bos"`, `"eos"`, `"eot"` and so on.
        strips: The tokens that swallow the white space after them.
        templates: The chat templates by name. The unnamed one is `"default"`.
    """

    settings: dict[str, Any]
    model: str
    pre: str
    tokens: list[bytes]
    kinds: list[int]
    roles: dict[str, int]
    adds_bos: bool
    adds_eos: bool
    strips: set[int]
    templates: dict[str, str]

    @property
    def splitting(self) -> Splitting:
        return SPLITTINGS.get(self.pre, SPLITTINGS["gpt-2"])

    @property
    def is_byte_level(self) -> bool:
        return self.model == "gpt2" and self.splitting.byte_level

    def is_guessed(self, role: str) -> bool:
        """Whether a role has llama.cpp's default for BPE, and that is an ordinary token."""
        return (
            self.model == "gpt2"
            and role in self.roles
            and self.settings.get(f"{_ROLES[role]}_token_id") != self.roles[role]
            and self.kinds[self.roles[role]] not in SPECIAL
        )

    def without_guessed_end(self, ends: set[int]) -> set[int]:
        return ends - {self.roles["eos"]} if self.is_guessed("eos") else ends

    def unpadded_size(self) -> int:
        """The count of tokens, less those that a converter adds to fill the embedding matrix."""
        size = len(self.tokens)
        while size and self.kinds[size - 1] == TokenKind.UNUSED:
            if not self.tokens[size - 1].startswith(b"[PAD") or size - 1 in self.roles.values():
                break
            size -= 1
        return size

    def repeats(self) -> dict[int, int]:
        """For each id whose text is encoded as another id, that other id."""
        counts = Counter(self.tokens)
        ids = [i for i, text in enumerate(self.tokens) if counts[text] > 1]
        roles = {token: rank for rank, token in enumerate(self.roles.values())}

        def priority(token: int) -> tuple[int, bool, bool, int]:
            # Outside ASCII, an ordinary byte-level token means other bytes than an added one.
            needed = self.is_byte_level and not self.tokens[token].isascii()
            kind = self.kinds[token]
            preferred = (kind in MATCHED_WHOLE) != needed
            return roles.get(token, -1), kind != TokenKind.UNUSED, preferred, token

        chosen = {self.tokens[i]: i for i in sorted(ids, key=priority)}
        return {i: twin for i in ids if (twin := chosen[self.tokens[i]]) != i}

    def hidden_ids(self) -> set[int]:
        """The ids that no text is encoded as: repeats, and any that has a zero byte.

        llama.cpp cuts a token at that byte, which may make it a repeat.
        """
        return {*self.repeats(), *(i for i, text in enumerate(self.tokens) if 0 in text)}


def read_vocabulary(entries: Mapping[str, Entry], path: Path) -> Vocabulary:
    """The vocabulary in a file's metadata, which has no tokens if the file has none."""
    values = {key: entry.value for key, entry in entries.items()}
    settings = _with_prefix(values, "tokenizer.ggml.")
    model = _text(settings.get("model"))
    pre = "gemma4" if model == "gemma4" else _text(settings.get("pre")) or "default"
    listed = [] if model in ("none", "no_vocab") else settings.get("tokens", [])
    kinds = settings.get("token_type") or []
    if not _is_list_of(listed, bytes) or not _is_list_of(kinds, int):
        raise ValueError(
            f"the tokens of {str(path)!r}, or their types, are stored as the wrong type"
        )
    tokens = [text or b"[EMPTY_%d]" % i for i, text in enumerate(listed)]
    kinds = (kinds + [TokenKind.NORMAL] * len(tokens))[: len(tokens)]
    roles = {}
    for role, name in _ROLES.items():
        for token in (_DEFAULT_IDS.get(model, {}).get(role), settings.get(f"{name}_token_id")):
            if isinstance(token, int) and 0 <= token < len(tokens):
                roles[role] = token
    adds_bos = model == "llama" or (pre in SPLITTINGS and SPLITTINGS[pre].adds_bos)
    templates = _with_prefix(values, f"{_TEMPLATE_KEY}.")
    if _TEMPLATE_KEY in values:
        templates["default"] = values[_TEMPLATE_KEY]
    return Vocabulary(
        settings,
        model,
        pre,
        tokens,
        kinds,
        roles,
        settings.get("add_bos_token", adds_bos) or pre == "gemma4",
        settings.get("add_eos_token", model == "t5"),
        _stripping_ids(_text(values.get("general.name")), tokens, kinds),
        {name: _text(template) for name, template in templates.items()},
    )


def _stripping_ids(name: str, tokens: list[bytes], kinds: list[int]) -> set[int]:
    """A file has no place for this, so llama.cpp knows it of Phi-3 by the model's name."""
    if "phi3" not in name.lower().replace("phi-3", "phi3"):
        return set()
    whole = (i for i, kind in enumerate(kinds) if kind in MATCHED_WHOLE)
    return {i for i in whole if tokens[i] not in (b"<unk>", b"<s>", b"<|endoftext|>")}


def _with_prefix(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in values.items() if key.startswith(prefix)}


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else ""


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value[:1])
