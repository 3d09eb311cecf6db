"""Says where room is lacking when a temporary file cannot be written."""

import contextlib
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def writing_temporary(what: str, whose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"{what} could not be written to {whose} temporary folder, "
            f"{tempfile.tempdir or 'TMPDIR'} ({error.strerror or error}); make room on that disk, "
            "or start the process with TMPDIR on another"
        ) from error
