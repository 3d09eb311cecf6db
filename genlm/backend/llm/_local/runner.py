"""The runner of both embedded backends."""

import pathlib
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from .._front.options import Options, parse_options
from .._front.validation import check_int
from .._seam.adapter_config import AdapterError
from .._seam.engine import Work
from .._seam.jobs import BASE_MODEL, Job
from .engine import Runner
from .kv.strategy import Ask, Chunks
from .lora import Factors, read_adapter
from .network import Network
from .self_check import choose_paths


class Settings(NamedTuple):
    common: Options
    kv_cache_bytes: int | None
    prefill_step_size: int | None


def parse_settings(
    kv_cache_bytes: int | None = None, prefill_step_size: int | None = None, **others: Any
) -> Settings:
    if kv_cache_bytes is not None:
        kv_cache_bytes = check_int(kv_cache_bytes, "kv_cache_bytes", 0)
    if prefill_step_size is not None:
        prefill_step_size = check_int(prefill_step_size, "prefill_step_size", 1)
    return Settings(parse_options(**others), kv_cache_bytes, prefill_step_size)


class EmbeddedRunner(Runner):
    def __init__(self, network: Network, settings: Settings) -> None:
        self.network = network
        self.max_context_length = network.max_context_length
        self.num_embeddings = network.num_embeddings
        budget = settings.kv_cache_bytes
        if budget is None:
            budget = network.default_kv_bytes
        step_size = settings.prefill_step_size or network.default_step_size
        self.path, self._plain = choose_paths(network, budget, step_size)
        self._adapted: set[str] = set()
        self._warned = False
        self._stale = False

    @property
    def peak_kv_bytes(self) -> int:
        """The most memory that KV state has taken."""
        return self.path.peak_bytes

    def forward(self, jobs: list[Job], work: Work) -> Chunks:
        if self._stale:
            self.network.refresh()
            self._stale = False
        stable = self.network.stable_length
        cached: list[Ask] = []
        plain: list[Ask] = []
        for job in jobs:
            if job.length > stable:
                plain.append(Ask(job, max(job.first, stable), job.length))
            if job.first < stable:
                ask = Ask(job, job.first, min(job.length, stable))
                fits = ask.length <= self.path.max_length
                (cached if fits else plain).append(ask)
                if not fits:
                    self._warn_too_long(ask.length)
        yield from self.path.forward(cached, work)
        yield from self._plain.forward(plain, work)

    def clear_kv(self) -> None:
        self.path.clear()
        self._stale = True

    @torch.no_grad()
    def load_adapter(self, adapter_id: int, path: pathlib.Path) -> None:
        network = self.network
        layers: dict[str, Factors] = {}
        for given, (down, up) in read_adapter(path).items():
            found = network.find_linear(given)
            if found is None or found[0] in layers:
                raise AdapterError(f"the model has no linear layer {given!r}")
            name, *shape = found
            if shape != [len(down), up.shape[1]]:
                raise AdapterError(
                    f"{given!r} is {len(down)} to {up.shape[1]} wide in the adapter, and "
                    f"{shape[0]} to {shape[1]} in the model"
                )
            if ".experts." in name:
                raise AdapterError(f"{given!r} belongs to a routed expert")
            layers[name] = Factors(network.upload(name, down), network.upload(name, up))
        if new := layers.keys() - self._adapted:
            for name in new:
                network.adapt(name)
            self._adapted |= new
        if not layers.keys() <= network.adapters.reached:
            network.run_batch(np.zeros((1, 2), dtype=np.int64), BASE_MODEL, [], None, None)
        if missed := layers.keys() - network.adapters.reached:
            raise AdapterError(f"the model does not call {min(missed)!r} as a layer")
        network.adapters.loaded[adapter_id] = layers

    def unload_adapter(self, adapter_id: int) -> None:
        self.network.adapters.loaded.pop(adapter_id, None)
        self.path.drop(adapter_id)

    def close(self) -> None:
        self.path.clear()
        self.network.close()

    def _warn_too_long(self, length: int) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"kv_cache_bytes has room for {self.path.max_length} tokens, so a context of "
                f"{length} is computed afresh on every call",
                stacklevel=1,
            )
