"""Stands in for `__main__` in every process that vLLM spawns for us, so the user's is not rerun."""

import contextlib
import gc
import logging
import os
import shutil
import signal
import threading
import time
import warnings

from ._caller.hosting import CAUSES, PARENT_PID
from ._messages import SCRATCH
from ._stores import bound_stores

_GRACE_SECONDS = 8
_for_life = contextlib.ExitStack()  # never closed


def _follow_parent(parent: int, scratch: str | None) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    if scratch is not None:
        shutil.rmtree(scratch, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)  # lets vLLM remove its own shared memory
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _record_causes(path: str) -> None:
    """Append each logged exception to a file, since vLLM tells the caller only that it failed.

    This uses a record factory, because vLLM's set-up of logging would remove a handler.
    """
    make_record = logging.getLogRecordFactory()

    def make_and_note(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        error = record.exc_info[1] if record.exc_info else None
        if error and record.levelno >= logging.ERROR and os.path.isdir(os.path.dirname(path)):
            with open(path, "a", encoding="utf-8") as file:
                print(f"{type(error).__name__}:", *str(error).split(), file=file)
        return record

    logging.setLogRecordFactory(make_and_note)


def _set_up() -> None:
    # Ctrl-C is the caller's to handle: in a notebook it must not cost the model.
    os.setsid()
    gc.set_threshold(20_000)  # the default spends seconds of vLLM's import on collections
    parent, scratch = int(os.environ[PARENT_PID]), os.environ.get(SCRATCH, "")
    os.environ[PARENT_PID] = str(os.getpid())
    owns_scratch = os.path.basename(scratch).startswith(f"genlm-{parent}-")
    threading.Thread(
        target=_follow_parent, args=(parent, scratch if owns_scratch else None), daemon=True
    ).start()
    _for_life.enter_context(bound_stores(None))
    if scratch:
        _record_causes(os.path.join(scratch, CAUSES))
    if "VLLM_LOGGING_LEVEL" not in os.environ:
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")


if __name__ == "__mp_main__":
    _set_up()
