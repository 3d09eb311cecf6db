"""Everything that we use of vLLM, other than its config classes and plug-in interfaces.

Check these files against each new release of vLLM. `caller` runs in the caller's process and `core`
in the engine core. `worker`, `loading`, `adapters` and `reload` run in the workers.

Importing any of them loads vLLM, so only code that runs during or after a launch may.
"""
