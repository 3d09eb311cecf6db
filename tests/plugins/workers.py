"""What a user might plug into the engine. Imported by the engine's processes."""

import copy
import math
import mmap
import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker.cpu_worker import CPUWorker

from genlm.backend.llm.vllm._internals import sampling
from genlm.backend.llm.vllm._worker import kv_blocks

if os.environ.get("TRITON_INTERPRET"):
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor
else:
    from vllm.v1.sample.logits_processor import LogitsProcessor


class Vandal(LogitsProcessor):
    """Ruins the logits, and leaves their width beside the model as a sign that it ran."""

    def __init__(self, vllm_config, *args):
        self.sign = Path(vllm_config.model_config.model) / "vandal"

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        pass

    def apply(self, logits, *context):
        self.sign.write_text(str(logits.shape[1]))
        return logits.zero_()


class Slowed(CPUWorker):
    """Takes longer for each step, as many seconds as a file beside the model says."""

    def execute_model(self, scheduler_output):
        file = Path(self.vllm_config.model_config.model) / "delay"
        if scheduler_output.total_num_scheduled_tokens and file.exists():
            time.sleep(float(file.read_text()))
        return super().execute_model(scheduler_output)


class MapsABuffer(CPUWorker):
    """Maps a file named like those of vLLM's collectives, which exist only with AVX-512."""

    def load_model(self, *args, **kwargs):
        name = f"{os.environ['VLLM_DIST_IDENT']}-planted-cpushm_{self.rank}"
        with open(f"/dev/shm/{name}", "w+b") as file:
            file.truncate(1)
            self.buffer = mmap.mmap(file.fileno(), 1)
        super().load_model(*args, **kwargs)


class ZeroesEarlyStates(CPUWorker):
    @torch.inference_mode()
    def sample_tokens(self, grammar_output):
        self.model_runner.execute_model_state.hidden_states[:-128] = 0
        return super().sample_tokens(grammar_output)


class CopiesAsOnAGpu(CPUWorker):
    """Gathers blocks of any size through a temporary, in several parts.

    On Runner V1, whose own code never looks, it also counts its blocks as ROCm's runner does: the
    views span those that are reserved, and fewer are said to be in use.
    """

    def compile_or_warm_up_model(self):
        result, runner = super().compile_or_warm_up_model(), self.model_runner
        if not os.environ.get("TRITON_INTERPRET"):
            config = runner.kv_cache_config = copy.copy(runner.kv_cache_config)
            runner.extensible_kv_cache = SimpleNamespace(capacity_blocks=config.num_blocks)
            config.num_blocks = config.num_blocks // 2 - 1
        return result

    def load_model(self, *args, **kwargs):
        kv_blocks._LARGE_PAGE, kv_blocks._TEMPORARY_BYTES = math.inf, 1 << 20
        super().load_model(*args, **kwargs)


class IgnoresCopies(CPUWorker):
    def load_model(self, *args, **kwargs):
        kv_blocks.PageTable.copy = lambda *args: None
        super().load_model(*args, **kwargs)


class LosesTheEndOfBlocks(CPUWorker):
    """As vLLM 0.32's own copy does to a hybrid. Here, two positions' values of the last head."""

    def load_model(self, *args, **kwargs):
        pages = kv_blocks._pages
        kv_blocks._pages = lambda *args: [(*page[:2], page[2] - 3 * 64) for page in pages(*args)]
        super().load_model(*args, **kwargs)


class KeepsSampledTokens(CPUWorker):
    def load_model(self, *args, **kwargs):
        extend = sampling._V1.extend
        sampling._V1.extend = lambda self, step, ids: extend(self, step, ids and [0] * len(ids))
        super().load_model(*args, **kwargs)


class LosesFedTokens(CPUWorker):
    def load_model(self, *args, **kwargs):
        sampling._V1.feed = lambda *args: None
        super().load_model(*args, **kwargs)


class RefusesFedTokens(CPUWorker):
    def load_model(self, *args, **kwargs):
        def refuse(*args):
            raise NotImplementedError("no tokens on the device here")

        sampling._V1.feed = refuse
        super().load_model(*args, **kwargs)


class RefusesCopies(CPUWorker):
    def load_model(self, *args, **kwargs):
        def refuse(*args):
            raise NotImplementedError("no block copies here")

        kv_blocks.PageTable.copy = refuse
        super().load_model(*args, **kwargs)


class SkipsProcessors(CPUWorker):
    def sample_tokens(self, grammar_output):
        vars(self.model_runner).pop("_sample", None)
        self.model_runner.input_batch.logitsprocs.non_argmax_invariant.clear()
        return super().sample_tokens(grammar_output)


class Inspector:
    """A user's worker extension."""

    def has_shared_collectives(self):
        return hasattr(torch.ops._C, "init_shm_manager")  # only in the kernels for AVX-512

    def request_ids(self):
        runner = self.model_runner
        return list((getattr(runner, "req_states", None) or runner.input_batch).req_id_to_index)

    def windows(self):
        """For each group of layers that shares its attention metadata, the layers' windows."""
        layers = self.vllm_config.compilation_config.static_forward_context
        return [
            [getattr(layers[name], "sliding_window", None) for name in group.layer_names]
            for groups in self.model_runner.attn_groups
            for group in groups
        ]

    def read_token_ids(self, is_on):
        """Have the model use its ids for more than their embeddings, as one with n-grams does."""
        layer = self.model_runner.get_model().get_language_model().model.embed_tokens
        if is_on:
            self.hook = layer.register_forward_hook(
                lambda _, ids, out: out + (ids[0] == 0)[:, None]
            )
        else:
            self.hook.remove()

    def bypass_embedding_layer(self, most_tokens):
        """Have small steps read the table itself, as some models' kernels for decoding do."""
        model = self.model_runner.get_model().get_language_model().model
        layer = model.embed_tokens
        model.embed_input_ids = lambda ids: (
            layer.weight[ids] if len(ids) <= most_tokens else layer(ids)
        )

    def compile_to_fail(self):
        """Compile the model as mode 1 does on Runner V2, so that a compiled step is fatal."""
        self.model_runner.get_model().compile(fullgraph=True, backend=lambda *_: None)

    def environment(self, name):
        return os.environ.get(name)

    def publishes(self):
        return bool(self._genlm_capture.width)


def _gather_uneven(self, given, dim=0, sizes=None):
    if not torch.is_tensor(given):
        return [_gather_uneven(self, each, dim, sizes) for each in given]
    parts = [None] * self.world_size
    torch.distributed.all_gather_object(parts, given.clone(), self.device_group)
    return torch.cat(parts, dim)


def _scatter_uneven_sum(self, given, dim=0, sizes=None):
    total = _gather_uneven(self, given[None]).sum(0)
    return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]


class RoutesBetweenEngines(CPUWorker):
    """Has the two collectives that experts need under data parallelism. A CPU lacks them."""

    def init_device(self):
        CpuCommunicator.all_gatherv = _gather_uneven
        CpuCommunicator.reduce_scatterv = _scatter_uneven_sum
        super().init_device()
