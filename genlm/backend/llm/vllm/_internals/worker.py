"""For the workers: the model runner, V1 or V2, and what it takes and returns in a step."""

import contextlib
import copy
import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput

from .._messages import KEY, StepPlan, StepResult

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

Output: TypeAlias = ModelRunnerOutput | AsyncModelRunnerOutput


class ModelRunner:
    """A worker's model runner, once that has loaded its model."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self.device: torch.device = self._runner.device

    @property
    def _runner(self) -> Any:
        return self._worker.model_runner

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self._runner.get_model()
        return model

    def hidden_states(self) -> torch.Tensor | None:
        """The last layer's output for every token of a step that has run and awaits sampling."""
        state = self._runner.execute_model_state
        return None if state is None else state.hidden_states

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._runner.get_model().compute_logits(hidden)
        return logits

    def kv_caches(self) -> tuple[list[torch.Tensor], int]:
        """Each layer's view of the KV memory, and how many blocks those views span."""
        runner = self._runner
        caches, in_use = list(runner.kv_caches), runner.kv_cache_config.num_blocks
        # From 0.34 a GPU reserves more blocks than it uses. The views are then cut to those in
        # use, unless a block is in several pieces, as in the layout that ROCm prefers.
        reserved = getattr(getattr(runner, "extensible_kv_cache", None), "capacity_blocks", in_use)
        are_cut = reserved == in_use or (
            all(len(cache) % in_use == 0 for cache in caches)
            and runner.cache_config.get_resolved_kv_cache_layout().is_block_compact
        )
        return caches, in_use if are_cut else reserved

    def should_copy_blocks_itself(self) -> bool:
        """Whether it has state outside its blocks, or one kernel for all copies (from 0.35).

        That kernel needs views of just the blocks in use.
        """
        from vllm.v1.worker import utils

        return bool(getattr(self._runner, "replayssm_block_copy_tensors", None)) or (
            self.device.type == "cuda"
            and hasattr(utils, "_copy_runs_kernel")
            and self.kv_caches()[1] == self._runner.kv_cache_config.num_blocks
        )


def plan_of(step: SchedulerOutput) -> StepPlan | None:
    """The plan that our scheduler attached to a step. vLLM's own warm-up steps have none."""
    return vars(step).get(KEY)


def has_block_copies(step: SchedulerOutput) -> bool:
    return bool(getattr(step, "kv_cache_block_copies", None))


def take_block_copies(step: SchedulerOutput) -> list[tuple[int, int]]:
    """Remove a step's (source, target) block copies, so that the runner does not make them."""
    copies, step.kv_cache_block_copies = step.kv_cache_block_copies, None
    pairs = [(source, target) for source, target in copies or ()]
    if pairs and step.new_block_ids_to_zero:  # the runner would zero them after our copy
        targets = {target for _, target in pairs}
        step.new_block_ids_to_zero = [i for i in step.new_block_ids_to_zero if i not in targets]
    return pairs


def wait_for_output(output: Output | None) -> ModelRunnerOutput:
    """The runner's output for a step, once that has ended. None gives an empty one."""
    if isinstance(output, AsyncModelRunnerOutput):
        return output.get_output()
    return output or copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)


def attach_result(output: ModelRunnerOutput, result: StepResult) -> ModelRunnerOutput:
    # The scheduler only looks up request ids here, so another key passes through.
    output.prompt_logprobs_dict = {**output.prompt_logprobs_dict, KEY: result}
    return output


def skip_installed_logits_processors() -> None:
    """Keep this process from loading those of vLLM's entry points, which would run before ours.

    Their only other effect would be on vLLM's sampled token, which nobody reads.
    """
    for name in "v1.sample.logits_processor", "v1.worker.gpu.sample.logits_processor.loader":
        with contextlib.suppress(ModuleNotFoundError):  # 0.34 has dropped the first
            vars(importlib.import_module(f"vllm.{name}"))["LOGITSPROCS_GROUP"] = f"{KEY}.none"


def has_logits() -> bool:
    return bool(get_pp_group().is_last_rank)


def is_first_tensor_rank() -> bool:
    return bool(get_tp_group().rank_in_group == 0)


def from_first_tensor_rank(values: torch.Tensor) -> torch.Tensor:
    """The first rank's vector, on every rank. It takes the collective that logits take."""
    gathered: torch.Tensor = get_tp_group().all_gather(values, dim=0)
    return gathered[: len(values)]


def unlink_collective_buffers() -> None:
    """Unlink the shared memory that CPU workers would leave behind if killed.

    Call it once every rank has mapped that memory.
    """
    if engine := os.environ.get("VLLM_DIST_IDENT"):
        for file in Path("/dev/shm").glob(f"{engine}-*-cpushm_*"):
            file.unlink(missing_ok=True)
