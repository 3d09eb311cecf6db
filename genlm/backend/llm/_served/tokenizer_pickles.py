"""Carries a client's tokenizer, as it is now, to its pickled copies.

A pool pickles its model for every task, and a tokenizer takes tenths of a second to pickle or to
load. So neither is done again for a tokenizer that has not changed.
"""

from __future__ import annotations

import pickle
import secrets
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_UNREAD = "_tokenizer", "_vocab", "_merges"  # the backend, and the large tables it was made from
_STAGES = "normalizer", "pre_tokenizer", "post_processor", "decoder", "truncation", "padding"
_SAMPLES = 256  # tokens of the vocabulary, whose splitting stands for the model's tables


class PickledTokenizer(NamedTuple):
    id: str
    content: bytes


class _Spare(NamedTuple):
    """The attributes of a loaded tokenizer, which another can have once that one is gone."""

    user: weakref.ref[PreTrainedTokenizerBase]
    kind: type
    attributes: dict[str, Any]
    outline: object


_pickles: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, tuple[object, PickledTokenizer]]
_pickles = weakref.WeakKeyDictionary()
_spare: dict[str, _Spare] = {}  # the last one, by its pickle's id


def dump_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PickledTokenizer:
    outline = _outline(vars(tokenizer))
    before, pickled = _pickles.get(tokenizer, (None, None))
    if pickled is None or before != outline:
        pickled = PickledTokenizer(secrets.token_hex(8), pickle.dumps(tokenizer))
        _pickles[tokenizer] = outline, pickled
    return pickled


def load_pickled_tokenizer(pickled: PickledTokenizer) -> PreTrainedTokenizerBase:
    """A tokenizer that nobody else holds."""
    spare = _spare.pop(pickled.id, None)
    tokenizer: PreTrainedTokenizerBase
    if spare and spare.user() is None and spare.outline == (outline := _outline(spare.attributes)):
        tokenizer = object.__new__(spare.kind)
        vars(tokenizer).update(spare.attributes)
    else:
        tokenizer = pickle.loads(pickled.content)
        outline = _outline(vars(tokenizer))
    _spare.clear()
    _spare[pickled.id] = _Spare(weakref.ref(tokenizer), type(tokenizer), vars(tokenizer), outline)
    return tokenizer


def _outline(attributes: dict[str, Any]) -> object:
    """What tells, at little cost, that a tokenizer has changed."""
    from tokenizers import Tokenizer

    if not isinstance(backend := attributes.get("_tokenizer"), Tokenizer):
        return object()  # which equals no other outline
    model, size = backend.model, backend.get_vocab_size(with_added_tokens=False)
    settings = {name: getattr(model, name) for name in dir(model) if not name.startswith("_")}
    samples = filter(None, map(model.id_to_token, range(0, size, size // _SAMPLES + 1)))
    try:
        splits = [[token.id for token in model.tokenize(sample)] for sample in samples]
    except Exception:  # noqa: BLE001 - `tokenizers` raises that for a character that it lacks
        return object()
    return (
        pickle.dumps({name: value for name, value in attributes.items() if name not in _UNREAD}),
        [pickle.dumps(getattr(backend, stage)) for stage in _STAGES],
        repr(backend.get_added_tokens_decoder()),
        {name: value for name, value in settings.items() if not callable(value)},
        splits,
        size,
    )
