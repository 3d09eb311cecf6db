"""Rows from an mlx-lm model's own forward pass."""

import mlx.core as mx
import numpy as np
import torch
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache

from . import WIDTH, Oracle, assert_close


class MlxOracle(Oracle):
    def __init__(self, model):
        self.model = model

    def rows(self, ids):
        logits = self.model(mx.array([ids]), cache=make_prompt_cache(self.model))[0, :, :WIDTH]
        return torch.from_numpy(np.array(logits)).log_softmax(-1)


def assert_plain(rows, contexts, model):
    for row, context in zip(rows, contexts, strict=True):
        logits = model(mx.array([context]))[0, -1, :WIDTH]
        assert_close(row, nn.log_softmax(logits).tolist())
