"""Which release of vLLM is installed, and whether this package supports it."""

import importlib.util
import re
import runpy
from pathlib import Path

OLDEST, NEWEST = (0, 32), (0, 36)  # as the `vllm` extra in pyproject.toml has them


def installed_release() -> tuple[int, int]:
    """The major and minor number of the vLLM that an import would find, without importing it.

    Both are 0 if it states none. Metadata would not do, as its builds come under several names.
    """
    spec = importlib.util.find_spec("vllm")
    file = Path((spec and spec.origin) or "").with_name("_version.py")
    version = runpy.run_path(str(file))["__version__"] if file.is_file() else ""
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def check_release() -> None:
    """Raise `ImportError` for a release whose internals we don't know.

    A build that states no version is left to the start-up check.
    """
    if any(release := installed_release()) and not OLDEST <= release <= NEWEST:
        raise ImportError(
            f"vLLM {_dotted(release)} is installed, but only {_dotted(OLDEST)} to "
            f"{_dotted(NEWEST)} are supported; "
            f"run pip install 'vllm=={_dotted(NEWEST)}.*', or use backend='hf'"
        )


def _dotted(release: tuple[int, int]) -> str:
    return ".".join(map(str, release))
