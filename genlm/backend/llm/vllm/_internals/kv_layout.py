"""For the engine core: how KV blocks are laid out, and whether they can be reused by token."""

from . import core

# With a block for every token, these layers' kernels still apply their own window.
_ATTENTION_MANAGERS = (
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
)
_RECURRENT_MANAGER = "MambaManager"
_WINDOWS = ("sliding_window", "attention_chunk_size")


class KvLayout:
    def __init__(self, stock: core.StockScheduler) -> None:
        self._stock = stock
        self._why_unreadable: str | None = None
        try:
            self._groups = stock.kv_specs()
        except (AttributeError, TypeError, ValueError) as error:
            self._groups, self._why_unreadable = [], str(error)
        self._attention = [
            spec for name, specs in self._groups if name != _RECURRENT_MANAGER for spec in specs
        ]
        self.recurrent = [name == _RECURRENT_MANAGER for name, _ in self._groups]  # by group
        self.block_size: int = self._attention[0].block_size if self._attention else 1
        text_config = stock.config.model_config.hf_text_config
        sizes = (
            getattr(source, name, 0)
            for source in [text_config, *self._attention]
            for name in _WINDOWS
        )
        self.window = max(size if isinstance(size, int) else 0 for size in sizes)

    def longest_context(self, by_token: bool) -> int:
        longest = self._stock.max_length - 1  # the runner needs room for a sampled token
        attention, states = self.recurrent.count(False), self.recurrent.count(True)
        if not by_token and [name for name, _ in self._groups] != ["FullAttentionManager"]:
            return longest  # vLLM has checked that it fits
        # A recurrent piece holds its source's state and its own, and may copy an attention block.
        spare = len(self._stock.block_ids) - (2 * states + attention if states else 0)
        if not attention:
            return longest if spare >= 0 else 0
        return min(longest, max(0, spare) // attention * self.block_size)

    def why_by_block(self) -> str | None:
        """Why KV cannot be reused by token, if so."""
        config, kind = self._stock.config, self._stock.kind
        if self._why_unreadable:
            return f"this vLLM's KV layout cannot be read ({self._why_unreadable})"
        for name, specs in self._groups:
            if name not in (*_ATTENTION_MANAGERS, _RECURRENT_MANAGER):
                return f"the model keeps state of another kind ({type(specs[0]).__name__})"
        for spec in self._attention:
            if getattr(spec, "tokens_per_state", None) != 1:
                return "the model's attention is compressed"
            if spec.block_size != self.block_size:
                return "the model's layers have blocks of different sizes"
        if any(self.recurrent) and config.cache_config.enable_prefix_caching:
            return "vLLM's own caching of recurrent states is on (enable_prefix_caching)"
        if config.parallel_config.decode_context_parallel_size > 1:
            return "KV blocks are sharded over devices"
        if not config.scheduler_config.enable_chunked_prefill:  # also if attention is not causal
            return "chunked prefill is off"
        if self._stock.has_connector:
            return "a KV connector manages the cache"
        if not kind.__module__.startswith("vllm."):
            return f"scheduler_cls is {kind.__name__}"
        if change := core.why_steps_are_unusable():
            return f"this vLLM's scheduler output has changed ({change})"
        if self.longest_context(by_token=True) < 1:
            return "the KV cache has no room for two recurrent states"
        return None
