"""Rows from an mlx-lm model's own forward pass."""

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.cache import make_prompt_cache

from . import WIDTH, Oracle


class MlxOracle(Oracle):
    def __init__(self, model):
        self.model = model

    def rows(self, ids):
        logits = self.model(mx.array([ids]), cache=make_prompt_cache(self.model))[0, :, :WIDTH]
        return torch.from_numpy(np.array(logits)).log_softmax(-1)
