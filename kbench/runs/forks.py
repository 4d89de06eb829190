"""Starts `kbench` commands as forks of one process that has imported torch, which takes most of a short command's time.

Run as a module, this is that process. It does nothing but import and fork, so each command finds torch untouched.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

IS_SAFE = sys.platform == "linux"  # on macOS, the system's libraries do not survive a fork


class Fork:
    """Has as much of Popen as a Command uses."""

    def __init__(self, pid: int, replies: IO[bytes]) -> None:
        self.pid, self._replies = pid, replies
        self.returncode: int | None = None
        self._waiting = threading.Lock()

    def wait(self) -> int:
        with self._waiting:
            if self.returncode is None:
                self.returncode = int(self._replies.readline() or -signal.SIGKILL)  # empty if the parent was killed
            return self.returncode


class ForkParent:
    """Runs one command at a time."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for whoever started it, and it ends when its input closes
        )

    def start(self, arguments: Sequence[str], variables: Mapping[str, str], log: Path) -> Fork | None:
        """The fork leads a session of its own. None if the parent has ended, as when torch cannot be imported."""
        assert self._process.stdin and self._process.stdout
        request = {"arguments": list(arguments), "variables": dict(variables), "log": str(log)}
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        pid = int(self._process.stdout.readline() or 0)
        return Fork(pid, self._process.stdout) if pid > 0 else None

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _serve() -> dict[str, Any]:
    """Answers each request with the fork's id, and then its exit status. Returns only in a fork, with its request."""
    replies = os.dup(1)
    os.dup2(2, 1)  # an import may print
    gc.disable()
    importlib.import_module("torch")
    gc.freeze()  # a collection would write to every object, and so copy the memory that the forks share
    gc.enable()
    sys.stdout.flush()
    for line in sys.stdin:
        if not (pid := os.fork()):
            os.setsid()
            os.write(replies, b"%d\n" % os.getpid())
            os.close(replies)
            return dict(json.loads(line))
        os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def _run(arguments: Sequence[str], variables: Mapping[str, str], log: str) -> None:
    with Path(os.devnull).open("rb") as nothing, Path(log).open("ab") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.environ.update(variables)
    sys.argv[1:] = arguments
    runpy.run_module("kbench", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(**_serve())
