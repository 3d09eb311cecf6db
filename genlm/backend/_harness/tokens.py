"""Keeps a server's token out of all that lm-eval records.

lm-eval logs a model's arguments, names folders after them, and writes them into its results and
each task's config. Some of that comes before it makes the model, and it has no hook for secrets. So
the arguments are cleaned where they enter those parts of it.
"""

import functools
import inspect
import logging
import re
import sys
from collections.abc import Callable
from typing import Any

from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.loggers.evaluation_tracker import GeneralConfigTracker
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string

_ADDRESS = re.compile(r"""((?:wss?|unix)://[^\s,?]*)\?[^\s,]*[^\s,'"}]""", re.IGNORECASE)
_ANY_TOKEN = re.compile(r"""[?&]token=\S*[^\s,'"}]""")  # also that of a mistyped address
_LOGGERS = "lm_eval.evaluator", "lm_eval.config.evaluate_config"


class BareAddress(str):
    """An address that shows no token, however it is printed or saved. `whole` has the token."""

    whole: str

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def without_tokens(arguments: Any) -> Any:
    """A model's arguments, as one string or a dict, with each address cut before its token."""
    if isinstance(arguments, dict):
        return {name: _value_without_token(value) for name, value in arguments.items()}
    return _ADDRESS.sub(r"\1", str(arguments)) if isinstance(arguments, str) else arguments


def hide_tokens_from_lm_eval() -> None:
    _clean_argument(TaskManager, "__init__", "metadata", without_tokens)
    _clean_argument(GeneralConfigTracker, "log_experiment_args", "model_args", without_tokens)
    _clean_argument(EvaluatorConfig, "__init__", "model_args", _for_the_command)
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_clean_record)


def _value_without_token(value: Any) -> Any:
    """In an argument by itself, no comma or quote ends the token."""
    if isinstance(value, str) and _ADDRESS.match(value):
        return value.partition("?")[0]
    return without_tokens(value)


def _for_the_command(arguments: Any) -> Any:
    """The arguments from its flags or config file, which it prints and also gives the model."""
    if without_tokens(arguments) == arguments:
        return arguments
    sys.argv[:] = map(without_tokens, sys.argv)  # wandb records the command line
    cleaned = simple_parse_args_string(arguments) if isinstance(arguments, str) else dict(arguments)
    if isinstance(whole := cleaned.get("pretrained"), str):
        cleaned["pretrained"] = bare = BareAddress(_value_without_token(whole))
        bare.whole = whole
    return cleaned


def _clean_argument(owner: type, method: str, name: str, clean: Callable[[Any], Any]) -> None:
    original = getattr(owner, method)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def cleaning(*args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        if name in bound.arguments:
            bound.arguments[name] = clean(bound.arguments[name])
        return original(*bound.args, **bound.kwargs)

    setattr(owner, method, cleaning)


def _clean_record(record: logging.LogRecord) -> bool:
    if _ANY_TOKEN.search(message := record.getMessage()):
        record.msg, record.args = _ANY_TOKEN.sub("", message), None
    return True
