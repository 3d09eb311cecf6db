"""What the backends that run in the caller's process, transformers and MLX, have in common."""
