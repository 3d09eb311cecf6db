"""Finds out whether a model takes a kind of input exactly, and on which strategy."""

from typing import NamedTuple

import numpy as np
import torch

from .._inputs import FIRST_INPUT_ID, Input
from .inputs import HeldInputs, InputKind
from .network import PROBE_ERRORS, Network
from .self_check import Choice, Probe

_LENGTH = 6
_LONGEST_WINDOW = 64  # that the trial's image is made to exceed


class Verdict(NamedTuple):
    """By default, contexts with such inputs run as all others do."""

    why_refused: str | None = None
    why_recomputed: str | None = None


@torch.no_grad()
def check_inputs(network: Network, choice: Choice, kind: InputKind) -> Verdict:
    """Compare a choice with the model's own forward pass from embeddings, on a random input."""
    if reason := network.why_no_inputs(kind):
        return Verdict(reason)
    held = network.inputs
    try:
        network.inputs = HeldInputs([trial := _random_input(network, kind)])
        with network.spare_pool():
            probe = Probe(network, trial.ids)
            if (failure := probe.failure_after_input(choice)) is None:
                return Verdict()
            if choice.kv and not probe.failure_after_input(choice._replace(kv=None)):
                return Verdict(why_recomputed=failure)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except PROBE_ERRORS as error:
        failure = f"{type(error).__name__}: {error}"
    finally:
        network.inputs = held
    return Verdict(
        "its forward pass from inputs_embeds can't be reproduced, as when a model or a hook scales "
        f"only tokens' embeddings, or needs their ids ({failure})"
    )


def _random_input(network: Network, kind: InputKind) -> Input:
    window = network.window if kind.is_two_way and network.window <= _LONGEST_WINDOW else 0
    length, rng = max(_LENGTH, window + 2), np.random.default_rng(0)
    like = network.embed(rng.integers(network.info.num_embeddings, size=length)).float().cpu()
    embeddings = torch.from_numpy(rng.standard_normal(like.shape, np.float32)) * like.std()
    positions = rng.integers(3, size=(kind.axes, length), dtype=np.int32) if kind.axes else None
    ids = range(FIRST_INPUT_ID, FIRST_INPUT_ID + length)
    return Input(ids, embeddings, positions, kind.is_two_way)
