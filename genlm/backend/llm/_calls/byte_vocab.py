"""The `byte_vocab` of a model that takes images or soft prompts."""

import operator
from typing import Any

from ...tokenization import Token
from .._inputs import END_OF_IDS, FIRST_INPUT_ID


class ByteVocab(list[Token]):
    """A list in which the id of an input can be looked up too.

    genlm-control looks up a prompt's ids for a `repr`, and makes one for some of its warnings.
    """

    def __getitem__(self, index: Any) -> Any:
        try:
            return list.__getitem__(self, index)
        except IndexError:
            if FIRST_INPUT_ID <= index < END_OF_IDS:
                return Token(operator.index(index), b"<|input|>")
            raise
