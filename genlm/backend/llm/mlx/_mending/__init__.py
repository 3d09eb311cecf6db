"""Makes an mlx-lm model compute what transformers does for the same config, or refuses it."""
