"""Schedulers as another release of vLLM might have them. Imported by the engine core."""

import copy

from vllm.v1.core.sched.scheduler import Scheduler


class HasAnotherLayout(Scheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.kv_cache_config = config = copy.copy(self.kv_cache_config)
        config.kv_cache_groups = [object() for _ in config.kv_cache_groups]
