"""The judgement that `check` and vLLM's start-up check share."""

import math

import pytest
import torch

from genlm.backend.llm._calls.rounding import (
    Precision,
    distance,
    equal_up_to_rounding,
    passes,
    rounding_limit,
)

ROW = torch.linspace(0, 30, 500).log_softmax(0)  # as wide as a real model's


@pytest.mark.parametrize(
    ("precision", "rounding", "fault"),
    [(Precision.FLOAT32, 5e-4, 2e-3), (Precision.MIXED, 1e-2, 5e-2), (Precision.LOW, 0.2, 1.0)],
)
def test_each_precision_has_its_limit(precision, rounding, fault):
    assert equal_up_to_rounding(ROW + rounding, ROW, precision)
    assert not equal_up_to_rounding(ROW + fault, ROW, precision)


def test_neither_a_large_contrast_nor_a_fault_that_looks_like_noise_excuses_an_error():
    assert rounding_limit(ROW, Precision.FLOAT32, contrast=9) < 2e-3
    assert rounding_limit(ROW, Precision.FLOAT32, noise=0.18, contrast=9) < 5e-3
    assert rounding_limit(ROW, Precision.LOW, noise=0.18, contrast=0.2) < 0.2


def test_ruled_out_tokens_must_agree_and_widen_nothing():
    row = torch.cat([ROW, torch.tensor([-math.inf, -1e30])])
    assert distance(row, row) == 0
    assert rounding_limit(row, Precision.FLOAT32) == rounding_limit(ROW, Precision.FLOAT32)
    for value in (-math.inf, math.nan):
        assert distance(row.index_fill(0, torch.tensor(3), value), row) == math.inf


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [([True], True), ([False, True, True], True), ([False, True, False], False)],
)
def test_one_failed_trial_is_forgiven_and_two_are_not(outcomes, verdict):
    assert passes(iter(outcomes).__next__) == verdict
