"""For the workers: leaves out a model runner's sampler, and gives the runner our tokens instead."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import SamplerOutput

from ..._reduce.transfer import mark_stream, upload
from .._messages import FedToken
from .._replacing import replaced

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


class Sampling(ABC):
    """Sets the one token that some of the next step's requests compute."""

    @abstractmethod
    def extend(self, step: SchedulerOutput, tokens: list[int] | None) -> None:
        """Before each step, give the requests that it continues their `StepPlan.next_tokens`."""

    @abstractmethod
    def feed(self, places: Sequence[FedToken], tokens: torch.Tensor) -> None:
        """Set int32 tokens that are on the device. These may also end a new request."""


def take_over_sampling(worker: Worker, only_processor: Any | None) -> Sampling:
    """Change a runner that has warmed up, so that it never waits for the tokens that it samples.

    Given the `only_processor` of the logits, the runner calls that in place of its sampler.
    """
    runner = worker.model_runner
    return (_V2 if hasattr(runner, "req_states") else _V1)(runner, only_processor)


class _V1(Sampling):
    def __init__(self, runner: Any, only_processor: Any | None) -> None:
        self._runner = runner
        self._fed: tuple[Sequence[FedToken], torch.Tensor] | None = None
        self._prepare_ids = runner._prepare_input_ids
        runner._prepare_input_ids = self._prepare_and_write
        # Given no token, the runner skips its slow bookkeeping for each request.
        self._sampled: list[int] = []
        runner._to_list = lambda sampled: [self._sampled.copy() for _ in range(len(sampled))]
        # With this, the runner refills its pinned buffers only once the device has read them.
        runner.prepare_inputs_event = mark_stream(runner.device)

        def sample(logits: torch.Tensor, _: object) -> SamplerOutput:
            assert only_processor is not None
            only_processor.apply(logits)
            return SamplerOutput(torch.empty(len(logits), 1), None)  # only its shape is read

        if only_processor is not None:
            runner._sample = sample

    def extend(self, step: SchedulerOutput, tokens: list[int] | None) -> None:
        self._sampled = [0] if tokens is None else []  # vLLM's scheduler ends a request by a token
        ids = step.scheduled_cached_reqs.req_ids
        if tokens is None or not ids:
            return
        batch, requests = self._runner.input_batch, self._runner.requests
        tokens = tokens + [0] * (len(ids) - len(tokens))  # until `feed` has the guesses
        for request_id, token in zip(ids, tokens, strict=True):
            requests[request_id].output_token_ids.append(token)
        rows = np.array(list(map(batch.req_id_to_index.__getitem__, ids)))
        positions = np.array(step.scheduled_cached_reqs.num_computed_tokens)
        batch.token_ids_cpu[rows, positions] = tokens
        batch.is_token_ids[rows, positions] = True
        batch.num_tokens_no_spec[rows] = positions + 1

    def feed(self, places: Sequence[FedToken], tokens: torch.Tensor) -> None:
        self._fed = places, tokens

    def _prepare_and_write(
        self, step: SchedulerOutput, requests: int, total: int, ends: NDArray[np.integer]
    ) -> None:
        """Upload a step's ids, and then put the fed ones in. Request i's end at `ends[i]`."""
        self._prepare_ids(step, requests, total, ends)
        if self._fed is not None:
            (places, tokens), self._fed, runner = self._fed, None, self._runner
            rows = runner.input_batch.req_id_to_index
            cells = ends[[rows[place[0]] for place in places]].astype(np.int64) - 1
            runner.input_ids.gpu.scatter_(0, upload(cells, runner.device), tokens)


class _V2(Sampling):
    def __init__(self, runner: Any, only_processor: Any | None) -> None:
        self._states, self._device = runner.req_states, runner.device
        self._add_requests, runner.add_requests = runner.add_requests, self._add_and_write
        self._prepare_attention = runner.model_state.prepare_attn
        runner.model_state.prepare_attn = self._prepare_in_turn
        self._prepared = mark_stream(self._device)
        self._writes: list[tuple[Sequence[FedToken], torch.Tensor]] = []
        # Users' processors, and models with a state of their own, may read earlier tokens.
        is_usual = type(runner.model_state).__module__.startswith("vllm.v1.worker.")
        self._stages_all = only_processor is None or not is_usual

        def sample(logits: torch.Tensor, *args: Any, **_: object) -> tuple[torch.Tensor, ...]:
            assert only_processor is not None
            only_processor.apply(logits, SimpleNamespace(idx_mapping_np=args[2]))
            return logits.new_zeros(len(logits), dtype=torch.int64), logits

        if only_processor is not None:
            runner.sampler.sample = sample

    def extend(self, step: SchedulerOutput, tokens: list[int] | None) -> None:
        if tokens:
            cached = step.scheduled_cached_reqs
            places = list(zip(cached.req_ids, cached.num_computed_tokens, tokens, strict=False))
            self.feed(places, upload(np.array(tokens, np.int32), self._device))

    def feed(self, places: Sequence[FedToken], tokens: torch.Tensor) -> None:
        self._writes.append((places, tokens))

    def _prepare_in_turn(self, *args: object, **kwargs: object) -> object:
        """Build a step's attention metadata, once the device has read the last step's.

        FlashInfer has just one pinned buffer for that, which vLLM guards only from 0.35.
        """
        self._prepared.synchronize()
        metadata = self._prepare_attention(*args, **kwargs)
        self._prepared = mark_stream(self._device)
        return metadata

    def _add_and_write(self, step: SchedulerOutput) -> None:
        """Add a step's new requests. Only then do those have rows, to which tokens can go."""
        states, new = self._states, step.scheduled_new_reqs
        if self._stages_all or not new:
            self._add_requests(step)
        else:
            stage = states.all_token_ids.stage_write
            computed = {id(each.prefill_token_ids): each.num_computed_tokens for each in new}

            def stage_uncomputed(row: int, start: int, ids: Sequence[int]) -> None:
                skipped = computed.get(id(ids), 0)
                stage(row, start + skipped, ids[skipped:])

            with replaced(states.all_token_ids, "stage_write", stage_uncomputed):
                self._add_requests(step)
        writes, self._writes = self._writes, []
        for places, tokens in writes:
            cells = np.array([(states.req_id_to_index[i], at) for i, at, _ in places])
            rows, positions = upload(cells, self._device).T
            states.last_sampled_tokens[rows, 0] = tokens.long()
            states.all_token_ids.gpu[rows, positions] = tokens
