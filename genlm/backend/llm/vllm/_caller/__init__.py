"""The part of the vLLM backend that runs in the user's process."""
