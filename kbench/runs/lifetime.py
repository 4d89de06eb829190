"""Ties a sweep's case to the process that started it, so that no orphan shares a device with the next case."""

import os
import signal
import sys

PARENT_VARIABLE = "KBENCH_END_WITH_PARENT"
_PR_SET_PDEATHSIG = 1


def end_with_parent_if_asked() -> None:
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent and sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(parent):  # it died before the line above
            sys.exit(1)
