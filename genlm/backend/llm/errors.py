"""Errors and warnings about a model's state. Bad input raises `ValueError` or `TypeError`."""


class BackendError(RuntimeError):
    """Base class of this library's errors."""


class EngineStartError(BackendError):
    """The engine could not be started, or a server not reached. Nothing is left running."""


class EngineDeadError(BackendError):
    """The engine, a host or a server has died, or an update of the weights failed half-way.

    Every later call fails too; load the model again.
    """


class ModelClosedError(BackendError):
    """The model has been cleaned up."""


class QueryResetError(BackendError):
    """`reset_async_queries` discarded the call before the engine saw it."""


class NonFiniteError(BackendError):
    """The model gave NaN or an overflow for this query. Other queries are not affected.

    The likeliest causes are float16 and a broken adapter.
    """


class KVCacheWarning(UserWarning):
    """The contexts in use do not fit in the KV cache, so they are computed again and again.

    A model gives it once, from the next call to end. Other calls, or a server's other clients, may
    be the cause. To make that call raise it, use `warnings.simplefilter("error", KVCacheWarning)`.
    """
