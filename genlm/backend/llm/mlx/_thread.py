"""What a thread that uses MLX must do as it starts and ends."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def using_mlx() -> Iterator[None]:
    """Keep the weights wired, as mlx-lm does while it generates, and clear the thread's streams."""
    import mlx.core as mx

    with contextlib.ExitStack() as stack:
        stack.callback(mx.clear_streams)
        if mx.metal.is_available():
            before = mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
            stack.callback(mx.set_wired_limit, before)
            stack.callback(mx.synchronize)  # the limit must not change under running work
        yield
