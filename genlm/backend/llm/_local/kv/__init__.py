"""The ways in which an in-process engine computes a step and keeps its KV state."""
