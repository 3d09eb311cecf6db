"""An engine on a thread of the caller's process, for transformers, MLX and the mock."""
