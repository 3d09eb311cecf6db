"""The runner of the transformers and MLX backends."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._batch import BASE_MODEL
from .._calls.options import Options, parse_options
from .._calls.validation import check_int
from .._checkpoints.adapter_config import AdapterError
from .._checkpoints.adapter_files import Factors, checked_factors
from .._inputs import Input
from .._schedule.engine import Origin, SavedAdapter
from .._schedule.jobs import Job, Piece
from .engine import Chunks, Runner
from .input_check import Verdict, check_inputs
from .inputs import HeldInputs, InputKind
from .kv.strategy import Strategy
from .network import Network, UnsupportedModelError
from .self_check import Choice, Probe

_log = logging.getLogger("genlm.backend")
_CHOICES_KEPT = 16
_MAX_CONTEXTS = 2048  # that a step takes a token of, whatever the default limit on its tokens


class LocalOptions(NamedTuple):
    common: Options
    kv_cache_bytes: int | None
    prefill_step_size: int | None


def parse_local_options(
    kv_cache_bytes: int | None = None, prefill_step_size: int | None = None, **others: Any
) -> LocalOptions:
    if kv_cache_bytes is not None:
        kv_cache_bytes = check_int(kv_cache_bytes, "kv_cache_bytes", 0)
    if prefill_step_size is not None:
        prefill_step_size = check_int(prefill_step_size, "prefill_step_size", 1)
    return LocalOptions(parse_options(**others), kv_cache_bytes, prefill_step_size)


class LocalRunner(Runner):
    """Runs a copy of the user's module tree, and moves on to a newer copy after `clear_kv`.

    Args:
        copies: Holds the newest copy that has not been used, as a function that makes a network of
            it. The caller's thread appends to it.
        options: The user's options.
    """

    strategy: Strategy
    _choice: Choice
    _verdicts: dict[InputKind, Verdict]

    def __init__(self, copies: deque[Callable[[], Network]], options: LocalOptions) -> None:
        self._copies = copies
        self._step_size = options.prefill_step_size
        # As saved, so that they outlive a network.
        self._adapters: dict[int, tuple[dict[str, Factors[torch.Tensor]], Origin]] = {}
        self._choices: dict[int, Choice] = {}  # by the network's structure
        self._fit: set[tuple[int, InputKind]] = set()  # structures, and the inputs that they take
        self._inputs = HeldInputs()
        self._unfit: set[InputKind] = set()  # their kinds that are refused or recomputed
        self._warnings: set[str] = set()
        self._cleared = False
        self._failure: Exception | None = None  # of the newest copy
        self.needs_new_copy = False  # to be checked again, even if only the weights change
        self.network = copies.pop()()
        self.info = self.network.info  # callers were told its limits, so later copies keep them
        # Fixed now: later, an accelerator reports the memory of a released pool as taken.
        budget = options.kv_cache_bytes
        self._kv_bytes = self.network.default_kv_bytes if budget is None else budget
        self._make_strategies()

    @property
    def peak_kv_bytes(self) -> int:
        """The most memory that KV state has taken."""
        return self.strategy.peak_bytes

    def prepare(self) -> None:
        self._use_newest_copy()
        self._unfit = {kind for kind in self._inputs.kinds if any(self._verdict(kind))}

    def kind(self, job: Job) -> Strategy:
        if job.isolated or job.first >= self.network.stable_length:
            return self._plain
        if self._unfit and not self._unfit.isdisjoint(self._inputs.kinds_in(job.tokens)):
            return self._plain
        if (length := self.strategy.stable_end(job)) > self.strategy.max_length:
            self._warn_once(
                "too long",
                f"kv_cache_bytes has room for {self.strategy.max_length} tokens, so a context "
                f"of {length} is computed afresh on every call",
            )
            return self._plain
        return self.strategy

    def first_job_shapes_step(self, job: Job) -> bool:
        return self.kind(job).name != "packed"

    def cost(self, job: Job) -> int:
        return job.length - self.kind(job).cached(job)

    def forward(self, jobs: list[Job], pieces: list[Piece]) -> Chunks:
        for adapter_id in {job.adapter_id for job in jobs} - {BASE_MODEL}:
            if adapter_id not in self.network.adapters.loaded:
                self._apply_adapter(adapter_id, *self._adapters[adapter_id])
        default = max(self.network.default_step_size, min(len(jobs), _MAX_CONTEXTS))
        max_tokens = self._step_size or default
        if self._choice.checked_length is not None:
            self._check_lengths(jobs, max_tokens, self._choice.checked_length)
        for job in jobs if self._unfit else ():
            self._refuse_unfit(self._inputs.kinds_in(job.tokens))
        if self._choice.has_unread_code and self._choice.kv == "packed":
            max_tokens = min(max_tokens, self._choice.step_limit)
        return self.kind(jobs[0]).forward(jobs, pieces, max_tokens)

    def hidden_states(self) -> torch.Tensor:
        return self.network.hidden_states()

    def take_evicted(self) -> int:
        return self.strategy.take_evicted()

    def discard(self, job: Job) -> None:
        self.strategy.discard(job)

    def audit(self) -> None:
        self.strategy.audit()

    def clear_kv(self) -> None:
        self.strategy.clear()
        self._cleared = True

    def reread_weights(self, parameter_ids: Collection[int]) -> None:
        # A refusal may have come from NaN in them.
        self._verdicts = {kind: v for kind, v in self._verdicts.items() if not v.why_refused}
        self.network.reread_weights(parameter_ids)

    @torch.no_grad()
    def load_adapter(self, adapter_id: int, saved: SavedAdapter) -> None:
        self._use_newest_copy()
        factors = checked_factors(saved, self.network.find_parameter)
        self._apply_adapter(adapter_id, factors, saved.origin)
        self._adapters[adapter_id] = factors, saved.origin

    def unload_adapter(self, adapter_id: int) -> None:
        self._adapters.pop(adapter_id, None)
        self.network.adapters.loaded.pop(adapter_id, None)
        self.strategy.drop(adapter_id)

    def load_inputs(self, inputs: Sequence[Input]) -> None:
        self._use_newest_copy()
        self._refuse_unfit(set(map(InputKind.of, inputs)))
        self._inputs.add(inputs)

    def unload_input(self, ids: range) -> None:
        self._inputs.remove(ids)

    def close(self) -> None:
        self.network.inputs = self._inputs = HeldInputs()
        self._copies.clear()
        self._adapters.clear()
        self.strategy.clear()
        self.network.close()

    def _use_newest_copy(self) -> None:
        if self._cleared and self._copies:
            self._failure, self.needs_new_copy = None, False
            self.network.close()
            try:
                self.network = self._copies.pop()()
                self._check_limits()
                peak = self.strategy.peak_bytes
                self._make_strategies()
                self.strategy.peak_bytes = peak
            except Exception as error:  # noqa: BLE001 - raised below, and until the next copy
                self._failure, self.needs_new_copy = error, True
        self._cleared = False
        if self._failure is not None:
            raise UnsupportedModelError(
                f"the model can't be run since it was changed: {self._failure}"
            ) from self._failure

    def _check_limits(self) -> None:
        if (
            self.network.info.max_context_length < self.info.max_context_length
            or self.network.info.num_embeddings < self.info.num_embeddings
        ):
            raise UnsupportedModelError("it now takes fewer tokens or ids; make a new backend")

    @torch.no_grad()
    def _make_strategies(self) -> None:
        self._adapted: set[str] = set()
        self.network.inputs = self._inputs
        self._verdicts = {}
        self._use(self._choose(keep_kv=self._kv_bytes > 0))

    def _check_lengths(self, jobs: list[Job], max_tokens: int, checked: int) -> None:
        """Before a step is longer than the choice has been checked for, check it further."""
        before, length = self._choice, max(job.length for job in jobs)
        if before.has_unread_code and before.kv == "packed":  # to which a step is one sequence
            length = max(length, min(max_tokens, sum(map(self.cost, jobs))))
        if length <= checked:
            return
        if (probe := Probe(self.network)).has_nan:
            return
        self._choice = choice = probe.check_longer(before, length, max_tokens)
        if not self.network.has_custom_code:
            self._choices[self.network.structure] = choice
        if (choice.kv, choice.causal) != (before.kv, before.causal):
            self.strategy.clear()
            self._use(choice)

    def _use(self, choice: Choice) -> None:
        """Make the model's strategy, and the plain one for contexts too long for that."""
        network, budget, self._choice = self.network, self._kv_bytes, choice
        self._plain = choice._replace(kv=None).make_strategy(network, budget)
        self.strategy = choice.make_strategy(network, budget)
        self.info = self.info._replace(
            dtype=network.info.dtype,
            device=network.info.device,
            kv_reuse=self.strategy.name,
            why_slower=choice.why_slower,
            kv_option="kv_cache_bytes",
        )
        _log.info("this model takes the %s path", self.strategy.name)
        if choice.why_slower:
            self._warn_once(
                self.strategy.name,
                f"this model takes the slower {self.strategy.name} path: {choice.why_slower}",
            )

    def _choose(self, keep_kv: bool) -> Choice:
        network = self.network
        # What a hook, a patch or a user's class does can change with no trace in the structure.
        if not network.has_custom_code and network.structure in self._choices:
            network.prepack()
            return self._choices[network.structure]
        probe = Probe(network)
        network.prepack()  # after the probe has taken the model's own logits
        if probe.has_nan:
            self.needs_new_copy = True
            return Choice(why_slower="its logits are NaN, so no other can be checked")
        choice = probe.choose(keep_kv)
        if not network.has_custom_code:
            if len(self._choices) == _CHOICES_KEPT:
                self._choices.clear()
                self._fit.clear()
            self._choices[network.structure] = choice
        return choice

    def _verdict(self, kind: InputKind) -> Verdict:
        """How the network takes a kind of input, from a trial when that is first asked."""
        network = self.network
        if (network.structure, kind) in self._fit and not network.has_custom_code:
            return Verdict()
        if kind not in self._verdicts:
            self._verdicts[kind] = verdict = check_inputs(network, self._choice, kind)
            if not any(verdict):
                self._fit.add((network.structure, kind))
            if reason := verdict.why_recomputed:
                self._warn_once(
                    "inputs", f"contexts with such inputs are computed afresh each time: {reason}"
                )
        return self._verdicts[kind]

    def _refuse_unfit(self, kinds: set[InputKind]) -> None:
        for kind in kinds:
            if reason := self._verdict(kind).why_refused:
                what = "these images" if any(kind) else "images or embeddings"
                raise UnsupportedModelError(f"this model can't take {what}: {reason}")

    def _apply_adapter(
        self, adapter_id: int, factors: dict[str, Factors[torch.Tensor]], origin: Origin
    ) -> None:
        network = self.network
        if origin and (weight := origin()) is not None and network.applies_lora_weight(weight):
            raise ValueError(
                "this backend runs the peft model that the adapter comes from, so the adapter "
                "would be applied twice. Query it with no lora_name, or have the backend take "
                "the base model: `with model.disable_adapter(): lm.clear_cache()`"
            )
        layers: dict[str, Factors[object]] = {}
        for given, (down, up) in factors.items():
            found = network.find_layer(given)
            if found is None or found[0] in layers:
                raise AdapterError(f"the model has no linear layer or input embedding {given!r}")
            name, *shape = found
            if shape != [len(down), up.shape[1]]:
                raise AdapterError(
                    f"{given!r} is {len(down)} to {up.shape[1]} wide in the adapter, and "
                    f"{shape[0]} to {shape[1]} in the model"
                )
            if ".experts." in name:
                raise AdapterError(f"{given!r} belongs to a routed expert")
            layers[name] = Factors(network.upload(name, down), network.upload(name, up))
        for name in layers.keys() - self._adapted:
            network.adapt(name)
            self._adapted.add(name)
        if not layers.keys() <= network.adapters.reached:
            network.run_batch(np.zeros((1, 2), dtype=np.int64), BASE_MODEL, [], None, None)
        if missed := layers.keys() - network.adapters.reached:
            raise AdapterError(f"the model does not call {min(missed)!r} as a layer")
        network.adapters.loaded[adapter_id] = layers

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warnings:
            self._warnings.add(subject)
            warnings.warn(message, stacklevel=1)
