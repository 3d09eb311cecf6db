"""vLLM's CPU platform with the timed device. Like a GPU's, it allows async scheduling."""

from vllm.platforms.cpu import CpuPlatform


class TimedPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = f"{__package__}.device.TimedWorker"
        is_async = config.scheduler_config.async_scheduling
        super().check_and_update_config(config)
        config.scheduler_config.async_scheduling = is_async
