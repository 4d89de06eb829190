"""Runs a command in a fresh process, and collects the results that kbench measures in it."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbench.errors import KbenchError
from kbench.git import without_git_location
from kbench.results.files import read_results
from kbench.results.result import Result
from kbench.results.store import COLLECT_VARIABLE

_TAIL_BYTES = 4000
_POLL_S = 0.2


class CommandFailedError(KbenchError):
    def __init__(self, cause: str, results: Sequence[Result] = ()) -> None:
        super().__init__(cause)
        self.results = list(results)


@dataclass(frozen=True)
class Command:
    line: str | Sequence[str]  # a string goes through the shell
    folder: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float | None = None

    def run(self, cancelled: threading.Event | None = None) -> list[Result]:
        with tempfile.TemporaryDirectory(prefix="kbench-") as collected, tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                self.line,
                shell=isinstance(self.line, str),
                cwd=self.folder,
                env={**without_git_location(), **self.environment, COLLECT_VARIABLE: collected},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that whatever it starts can be ended with it
            )
            try:
                status = self._wait(process, cancelled)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            results = [result for path in sorted(Path(collected).glob("*.json")) for result in read_results(path)]
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").strip().splitlines()
        if status < 0:
            hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
            raise CommandFailedError(f"it was ended by {signal.Signals(-status).name}{hint}")
        if status:
            raise CommandFailedError(
                f"it exited with {status}: {lines[-1].strip() if lines else 'no message'}", results
            )
        if not results:
            raise CommandFailedError("it measured nothing with kbench")
        return results

    def _wait(self, process: subprocess.Popen[bytes], cancelled: threading.Event | None) -> int:
        # Popen.wait with a timeout polls, and would disturb the measurement.
        waiter = threading.Thread(target=process.wait, daemon=True)
        waiter.start()
        deadline_s = time.monotonic() + (self.timeout_s or math.inf)
        while waiter.is_alive():
            waiter.join(_POLL_S)
            if cancelled and cancelled.is_set():
                raise KeyboardInterrupt
            if waiter.is_alive() and time.monotonic() > deadline_s:
                raise CommandFailedError(f"it timed out after {self.timeout_s:g} s")
        return process.returncode
