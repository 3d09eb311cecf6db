"""Random texts that a JSON grammar's masks allow, drawn without a model."""

import numpy as np

from genlm.backend.llm._grammars.matcher import Matcher

_WEIGHTS = np.ones(256)  # that make values short
_WEIGHTS[128:], _WEIGHTS[list(b" \t\r\n\\")], _WEIGHTS[list(b'",]}')] = 0.03, 0.2, 12


def random_texts(grammar, rng, tries, max_bytes=200):
    """The texts that end in time. No verdict has been passed on them."""
    index, _, source = grammar._language._for_bytes
    start, texts = Matcher(index, source), []
    for _ in range(tries):
        matcher, text = start.copy(), bytearray()
        while len(text) < max_bytes:
            if matcher.is_complete and (matcher.must_end or rng.random() < 0.3):
                texts.append(text.decode())
                break
            if (byte := matcher.forced) is None:
                bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
                (byte,) = rng.choices(range(256), (bits[:256] * _WEIGHTS).tolist())
            assert matcher.take(byte)
            text.append(byte)
    return texts
