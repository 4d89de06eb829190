"""Runs the two processes of a pair in turns: one works while the other is frozen. See timing/turns.py."""

import contextlib
import os
import random
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from kbench.results.result import Result
from kbench.runs.process import Command, CommandFailedError, RunningCommand
from kbench.timing.turns import END, MESSAGE_BYTES

_SHELL_OPERATORS = re.compile(r"[;&|`\n]|\$\(")
_QUOTED = re.compile(r"""'[^']*'|"[^"`$]*"|\d?>&\d""")
_LONGEST_SOCKET_PATH = 100


class TurnTaker:
    """One side of a pair. Its command starts at its first turn, so the two never build or load at once."""

    def __init__(self, name: str, command: Command, stack: contextlib.ExitStack, any_process: bool, core: int) -> None:
        self.results: list[Result] | None = None
        self.took_turns = False
        self._name = name
        self._command = command
        self._stack = stack
        self._any_process = any_process
        self._core = core
        self._listener = stack.enter_context(_listening_socket())
        self._running: RunningCommand | None = None
        self._connection: socket.socket | None = None
        self._place = b""

    def progress(self) -> tuple[int, bool]:
        """The side that is behind goes next, which keeps both on the same case."""
        if self._running is None:
            return -1, False
        return len(self._running.result_files()), self._place == END

    def take_turn(self) -> None:
        """Runs the command until it gives way or ends."""
        with naming_command(self._name):
            running = self._resume()
            while ready := running.wait([self._listener, *filter(None, [self._connection])]):
                if ready is self._listener:
                    self._admit(running)
                elif place := _receive(ready, 1):
                    self._place = place
                    _signal_group(running, signal.SIGSTOP)  # its other threads must not slow the other side
                    return
                else:
                    self._connection = None
            self.results = running.results()

    def _resume(self) -> RunningCommand:
        if self._running is None:
            self._running = self._stack.enter_context(self._command.started(self._listener.getsockname()))
        elif self._connection:
            _signal_group(self._running, signal.SIGCONT)
            _send(self._connection, self._core)
        return self._running

    def _admit(self, running: RunningCommand) -> None:
        connection = self._stack.enter_context(self._listener.accept()[0])
        process_id = int(_receive(connection, MESSAGE_BYTES) or 0)
        if not (self._any_process or self._is_the_command_itself(process_id, running)):
            connection.close()
        elif self._connection:
            raise CommandFailedError("it measures in several processes at once, which cannot take turns")
        else:
            self._connection, self.took_turns = connection, True
            _send(connection, self._core)

    def _is_the_command_itself(self, process_id: int, running: RunningCommand) -> bool:
        """A wrapper may change what both sides share, such as a build folder or a GPU's clock."""
        if _SHELL_OPERATORS.search(_QUOTED.sub("", str(self._command.line))):
            return False
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(psutil.Process(process_id).ppid())
            is_under_our_shell = parent.pid == running.process.pid and parent.cmdline()[-1:] == [self._command.line]
            return process_id == running.process.pid or is_under_our_shell
        return False


def run_in_turns(commands: dict[str, Command], any_process: bool) -> tuple[dict[str, list[Result]], bool]:
    """Each command's results by its name, and whether they took turns. The first command starts first.

    A command that cannot take turns runs from start to end in one.
    """
    core = psutil.Process().cpu_num() if sys.platform == "linux" else -1
    with contextlib.ExitStack() as stack:
        sides = {name: TurnTaker(name, command, stack, any_process, core) for name, command in commands.items()}
        order = list(sides.values())
        while waiting := [side for side in order if side.results is None]:
            least_progress = min(side.progress() for side in waiting)
            for side in [side for side in waiting if side.progress() == least_progress]:
                try:
                    side.take_turn()
                except CommandFailedError as error:
                    error.was_beside_another = any(other.took_turns for other in waiting if other is not side)
                    raise
            random.shuffle(order)  # going second has an effect of its own
    results = {name: side.results or [] for name, side in sides.items()}
    return results, all(side.took_turns for side in sides.values())


@contextlib.contextmanager
def naming_command(name: str) -> Iterator[None]:
    try:
        yield
    except CommandFailedError as error:
        raise CommandFailedError(f"command {name} failed: {error}") from error


@contextlib.contextmanager
def _listening_socket() -> Iterator[socket.socket]:
    is_short = len(os.fsencode(tempfile.gettempdir())) + len("/kbench-12345678/turns") < _LONGEST_SOCKET_PATH
    with (
        tempfile.TemporaryDirectory(prefix="kbench-", dir=None if is_short else "/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(str(Path(folder, "turns")))
        listener.listen()
        yield listener


# A process may die at any moment. Its exit status reports that, so these three stay silent.


def _receive(connection: socket.socket, most_bytes: int) -> bytes:
    with contextlib.suppress(OSError):
        return connection.recv(most_bytes)
    return b""


def _send(connection: socket.socket, core: int) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(str(core).encode())


def _signal_group(running: RunningCommand, number: signal.Signals) -> None:
    with contextlib.suppress(OSError):
        os.killpg(running.process.pid, number)
