"""Counts the calls of the library's Python functions on one thread, in any process."""

import sys
from pathlib import Path

import genlm.backend

OURS = str(Path(genlm.backend.__file__).parent)
# These read the caller's lists or build its results, so they and all below them are left out.
PER_CONTEXT = {"BatchBuilder.many", "Draw.decode", "Generate.decode", "Generate.rows_read"}


class CallCounter:
    """Each comprehension counts as a call, and so does each resumption of a generator."""

    count = 0

    def start(self):
        sys.setprofile(self._note)

    def stop(self):
        sys.setprofile(None)

    def take(self):
        count, self.count = self.count, 0
        return count

    def _note(self, frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(OURS):
            while frame is not None and frame.f_code.co_qualname not in PER_CONTEXT:
                frame = frame.f_back
            self.count += frame is None
