"""Which release of vLLM is installed, and whether this package supports it."""

import importlib.util
import re
import runpy
from pathlib import Path

OLDEST, NEWEST = (0, 32), (0, 36)  # as the `vllm` extra in pyproject.toml has them


def installed_release() -> tuple[int, int]:
    """The major and minor number of the vLLM that an import would find, without importing it.

    A package's metadata would not do, as builds of vLLM come under several names.
    """
    spec = importlib.util.find_spec("vllm")
    file = Path((spec and spec.origin) or "").with_name("_version.py")
    version = runpy.run_path(str(file))["__version__"] if file.is_file() else ""
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def check_release() -> None:
    """Raise `ImportError` unless the installed vLLM is one whose internals we know."""
    if not OLDEST <= (release := installed_release()) <= NEWEST:
        found = f"vLLM {_dotted(release)}" if any(release) else "a vLLM that states no version"
        raise ImportError(
            f"{found} is installed, but only {_dotted(OLDEST)} to {_dotted(NEWEST)} are supported; "
            f"run pip install 'vllm=={_dotted(NEWEST)}.*', or use backend='hf'"
        )


def _dotted(release: tuple[int, int]) -> str:
    return ".".join(map(str, release))
