"""Classes that vLLM's processes load by name. They import nothing of `tests.support`."""
