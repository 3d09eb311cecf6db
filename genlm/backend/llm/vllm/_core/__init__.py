"""The part of the vLLM backend that runs in the engine core's process."""
