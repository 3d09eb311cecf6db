"""The part of the vLLM backend that runs in each worker's process."""
