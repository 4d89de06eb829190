"""Ends all that a command started, even if the process that ran the command is killed.

As a script, it reads a session's id, waits until its input closes, and ends that session.
The script runs without site-packages, so this file imports only the standard library.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path


def end_session(session_id: int) -> None:
    """Programs such as `timeout` move to a process group of their own, but stay in the session."""
    groups = {session_id}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == session_id:
                groups.add(os.getpgid(int(entry.name)))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    if session := sys.stdin.read():
        end_session(int(session))
