"""The forms that arguments may take. Every backend shares this code, so the mock stands for all."""

import itertools

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from genlm.backend.llm._front import validation

from .support import WIDTH

pytestmark = pytest.mark.parametrize("backend", ["mock"])


def packed(mask, size=512):
    return np.packbits(np.pad(mask, (0, size - WIDTH)), bitorder="little").view(np.int32)


@pytest.mark.parametrize("ids", [[3], [0, 32, 97], range(1, WIDTH), range(WIDTH)])
def test_a_mask_of_integers_is_refused(lm, ids):
    mask = np.isin(np.arange(WIDTH), ids)
    ints, words = mask.astype(np.int64), packed(mask)
    forms = [ints, ints.astype(np.uint8), torch.tensor(ints), ints.tolist(), np.pad(ints, (0, 12))]
    forms += [iter(ints), list(torch.tensor(ints)), words, words.view(np.uint32), words.tolist()]
    forms += [words.view(np.uint8), torch.tensor(words)[None], packed(mask, 608)]
    for form in forms:
        with pytest.raises(ValueError, match=r"mask of integers.*boolean mask"):
            lm.sample_next_sync([1], form)
    advised = np.unpackbits(np.asarray(words).view(np.uint8), count=WIDTH, bitorder="little")
    assert lm.sample_next_sync([1], advised.astype(bool)).token_id in ids


@pytest.mark.parametrize("ids", [[0], [0, 1], [1, 1, 0], range(16), range(WIDTH)])
def test_ids_in_any_iterable(lm, ids):
    expected = lm.sample_next_sync([1], [i in ids for i in range(WIDTH)], seed=0)
    forms = [np.array(ids, dtype=np.int32), iter(ids), dict.fromkeys(ids), dict(enumerate(ids))]
    for form in [*forms[:3], forms[3].values(), (i in ids for i in range(WIDTH))]:
        assert lm.sample_next_sync([1], form, seed=0) == expected


async def test_stop_ids_from_a_generator(lm):
    assert await lm.sample([1], 5, (i for i in range(WIDTH))) == []


@pytest.mark.parametrize(
    ("context", "message"),
    [(BatchEncoding({"input_ids": [1]}), r"\['input_ids'\]"), ([None], "bos_token_id")],
)
def test_a_common_slip_is_named(lm, context, message):
    with pytest.raises(TypeError, match=message):
        lm.next_token_logprobs_sync(context)


def test_a_long_context_is_refused_unread(lm):
    for call in (lm.next_token_logprobs_sync, lambda ids: lm.score_sync([1], ids)):
        with pytest.raises(ValueError, match="max_context_length"):
            call(range(-1, 10**12))


def test_endless_input_is_refused(lm, monkeypatch):
    monkeypatch.setattr(validation, "MAX_BATCH_SIZE", 100)
    monkeypatch.setattr(validation, "MAX_BATCH_TOKENS", 1000)
    for call, message in (
        (lambda: lm.batch_next_token_logprobs_sync(itertools.repeat([1])), "100 items"),
        (lambda: lm.batch_score_sync(itertools.repeat(([1], [2]))), "100 items"),
        (lambda: lm.batch_next_token_logprobs_sync(itertools.repeat([1] * 50)), "1,000 tokens"),
        (lambda: lm.sample_next_sync([1], itertools.repeat(5)), "4,194,304 ids"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
