"""The ways in which an in-process engine computes a pass and keeps its KV state."""
