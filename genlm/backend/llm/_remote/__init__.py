"""The parts of an engine in another process that need no vLLM."""
