"""The parts of `HarnessLM` that are not about requests."""
