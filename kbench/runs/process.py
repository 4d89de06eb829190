"""Runs a command in a fresh process, and collects the results that kbench measures in it."""

import contextlib
import math
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbench.errors import KbenchError, describe_signal
from kbench.git import without_git_location
from kbench.results.files import read_results
from kbench.results.result import Result
from kbench.results.store import COLLECT_VARIABLE
from kbench.runs import reaper
from kbench.runs.forks import Fork, ForkParent
from kbench.timing.turns import TURNS_VARIABLE

_TAIL_BYTES = 4000
_POLL_S = 0.2
_LOG_NAME = "output.log"

KBENCH = (sys.executable, "-m", "kbench")
type Process = subprocess.Popen[bytes] | Fork


class CommandFailedError(KbenchError):
    was_beside_another = False  # another command was alive, and may have held memory or a port

    def __init__(self, cause: str, results: Sequence[Result] = ()) -> None:
        super().__init__(cause)
        self.results = list(results)


@dataclass(frozen=True)
class Command:
    line: str | Sequence[str]  # a string goes through the shell
    folder: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float | None = None
    fork_parent: ForkParent | None = None  # only for a line that starts with KBENCH, in this folder

    def run(self, cancelled: threading.Event | None = None) -> list[Result]:
        with self.started() as running:
            running.wait(cancelled=cancelled)
            return running.results()

    @contextlib.contextmanager
    def started(self, turns_socket: str = "") -> Iterator["RunningCommand"]:
        """On leaving, nothing that the command started is left running."""
        with contextlib.ExitStack() as stack:
            collected = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kbench-")))
            guard = stack.enter_context(_start_reaper())
            variables = {**self.environment, COLLECT_VARIABLE: str(collected), TURNS_VARIABLE: turns_socket}
            process = self._start(variables, collected / _LOG_NAME)
            stack.callback(process.wait)
            stack.callback(reaper.end_session, process.pid)
            assert guard.stdin is not None
            guard.stdin.write(str(process.pid).encode())
            yield RunningCommand(process, collected, self.timeout_s, stack.enter_context(_closed_at_exit(process)))

    def _start(self, variables: dict[str, str], log_path: Path) -> Process:
        """In a session of its own, so that whatever it starts can be ended with it."""
        if self.fork_parent and (fork := self.fork_parent.start(self.line[len(KBENCH) :], variables, log_path)):
            return fork
        with log_path.open("wb") as log:
            return subprocess.Popen(
                self.line,
                shell=isinstance(self.line, str),
                cwd=self.folder,
                env=without_git_location() | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


@dataclass
class RunningCommand:
    process: Process
    collected: Path  # the folder to which it hands its results
    timeout_s: float | None
    exit_signal: socket.socket
    waited_s: float = 0

    def wait(
        self, sockets: Sequence[socket.socket] = (), cancelled: threading.Event | None = None
    ) -> socket.socket | None:
        """Until one of `sockets` can be read, or with None until the command ends. Only this time can time out."""
        while True:
            start_s = time.monotonic()
            left_s = (self.timeout_s or math.inf) - self.waited_s
            if left_s <= 0:
                raise CommandFailedError(f"it timed out after {self.timeout_s:g} s")
            ready = select.select([self.exit_signal, *sockets], [], [], min(left_s, _POLL_S))[0]
            self.waited_s += time.monotonic() - start_s
            if cancelled and cancelled.is_set():
                raise KeyboardInterrupt
            if ready:
                return None if self.exit_signal in ready else ready[0]

    def result_files(self) -> list[Path]:
        return sorted(self.collected.glob("*.json"))

    def failure(self) -> str | None:
        """Of a command that has ended: how it failed, if it did."""
        status = self.process.wait()
        if status < 0:
            return f"it {describe_signal(-status)}"
        return f"it exited with {status}: {self._last_line()}" if status else None

    def results(self) -> list[Result]:
        """Of a command that has ended. Raises CommandFailedError unless it succeeded and measured something."""
        reaper.end_session(self.process.pid)
        files = self.result_files() if self.process.wait() >= 0 else []
        results = [result for path in files for result in read_results(path)]
        if failure := self.failure():
            raise CommandFailedError(failure, results)
        if not results:
            raise CommandFailedError("it measured nothing with kbench")
        return results

    def _last_line(self) -> str:
        with (self.collected / _LOG_NAME).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").strip().splitlines()
        return lines[-1].strip() if lines else "no message"


def _start_reaper() -> subprocess.Popen[bytes]:
    """In a session of its own, so that a signal to this process's group spares it."""
    line = [sys.executable, "-I", "-S", reaper.__file__]
    return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True)


def _closed_at_exit(process: Process) -> socket.socket:
    """A socket that `select` finds ready once the process has ended. Polling would disturb the measurement."""
    ours, waiters = socket.socketpair()

    def wait() -> None:
        with waiters:
            process.wait()

    threading.Thread(target=wait, daemon=True).start()
    return ours
