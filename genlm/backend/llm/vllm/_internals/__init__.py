"""The backend's uses of vLLM's private members. Check them against each new release.

Elsewhere the backend uses only vLLM's config classes, `AsyncLLM`'s public methods, and the methods
that a scheduler, a worker or a logits processor overrides.

`caller` runs in the caller's process, `core` and `kv_layout` in the engine core, and `common` in
any. The others run in the workers.

Importing any of them loads vLLM, so only code that runs during or after a launch may.
"""
