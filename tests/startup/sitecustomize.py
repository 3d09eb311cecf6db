"""Python runs this first in each process that `make` starts for the tests."""

import gc

# By default, a quarter of the time to import torch, transformers and vLLM goes on collections.
gc.set_threshold(20_000)
