"""Decides whether two computations of a row differ by more than the model's own rounding."""

import enum
import math
from collections.abc import Callable

import torch

_REAL = -1e4  # some models rule ids out with a huge negative logit
_ANY_MODEL = 1e-3  # nats that the contract allows in float32
_NEGLIGIBLE = 1e-4
NOISE_MARGIN = 8  # an error may be this many times a difference that rounding was seen to make


class Precision(enum.Enum):
    """How coarse a model's arithmetic is, and so how large an error rounding may explain.

    Attributes:
        of_range: That error, as a share of the range of a row's values. Larger logits round more.
        of_contrast: The most that it may be of what a few wrong tokens of context do to the row.
    """

    FLOAT32 = 128 * torch.finfo(torch.float32).eps, 0.02  # pythia-70m reaches 35 of these 128
    MIXED = torch.finfo(torch.float16).eps, 0.02  # float32, with some steps in TF32 or float16
    LOW = 2 * torch.finfo(torch.bfloat16).eps, 0.5  # half precision, or anything quantised

    def __init__(self, of_range: float, of_contrast: float) -> None:
        self.of_range, self.of_contrast = of_range, of_contrast


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The mean difference of logprobs, in nats. It is infinite if only one rules a token out."""
    a, b = a.cpu(), b.cpu()
    ruled_out = (a < _REAL) & (b < _REAL)
    mean = float((a - b).masked_fill(ruled_out, 0).abs().mean())
    return math.inf if math.isnan(mean) else mean


def rounding_limit(
    row: torch.Tensor, precision: Precision, noise: float = 0.0, contrast: float = math.inf
) -> float:
    """The largest `distance` from a row that rounding explains.

    Args:
        row: A whole row that is trusted.
        precision: The model's.
        noise: The distance between two trusted computations of the row, if that was measured. It
            raises the limit only a few times, since it may be a fault's doing.
        contrast: The distance to the row of a slightly wrong context, if that was measured. It
            keeps the limit low enough to show such a fault in a model that heeds context little.
    """
    real = row[row >= _REAL]
    usual = max(_ANY_MODEL, precision.of_range * float(real.max() - real.min()))
    expected = min(usual, precision.of_contrast * contrast)
    seen = min(NOISE_MARGIN * noise, 4 * usual, 0.75 * contrast)
    return _NEGLIGIBLE + max(expected, seen)


def equal_up_to_rounding(row: torch.Tensor, trusted: torch.Tensor, precision: Precision) -> bool:
    return distance(row, trusted) <= rounding_limit(trusted, precision)


def passes(trial: Callable[[], bool]) -> bool:
    """Whether a trial succeeds at once, or else twice more. It must take new tokens each time.

    Rounding now and then sends a token to another expert, which moves a row far. A fault recurs.
    """
    return trial() or (trial() and trial())
