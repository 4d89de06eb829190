"""Lets the two processes of a `kbench ab` pair sample in turns. Outside `ab` this does nothing.

A machine's speed changes over seconds, so samples that are milliseconds apart compare far better.
runs/turns.py is the other end of the socket.
"""

import atexit
import contextlib
import functools
import gc
import math
import os
import socket
import sys
from collections.abc import Iterator

TURNS_VARIABLE = "KBENCH_TURNS_SOCKET"
# Where a process is when it gives way: before its samples, between two blocks of them, or after them.
START, BLOCK, END = b"s", b"b", b"e"
MESSAGE_BYTES = 32  # a process opens with its id; each answer is the number of the core to use
PROFILED_BLOCKS = 8
WALL_BLOCKS = 32  # these need no capture to be read, so they are cheap
_SETTLING_US = 1500  # after a switch, the first calls are up to a fifth slower
_LONGEST_CALL_US = 20_000
_BRIEF_ITERS_US = 100_000
_speaks_for_parent = False


def speak_for_parent() -> None:
    """For a process that does all of a kbench command's measuring. `ab` refuses turns to any other child."""
    global _speaks_for_parent
    _speaks_for_parent = True


def fixes_turns(call_us: float, iters: int | None) -> bool:
    """Whether to take a fixed number of blocks, so that each block has a twin on the other side.

    That replaces the time budget, and a brief `iters` too: samples cost far less than processes do.
    """
    is_brief = call_us < _LONGEST_CALL_US and (iters or 0) * call_us < _BRIEF_ITERS_US
    return is_brief and _connection(os.getpid()) is not None


def block_size(usual_calls: int) -> int:
    """Shorter blocks lie closer to their twins."""
    return math.ceil(usual_calls / 2)


def give_way(place: bytes = BLOCK) -> float:
    """Waits while the other process has its turn. Returns the microseconds of calls needed to undo its effect."""
    if connection := _connection(os.getpid()):
        with contextlib.suppress(OSError):
            connection.sendall(place)
            _move_to(int(connection.recv(MESSAGE_BYTES) or -1))
        return _SETTLING_US
    return 0


def _move_to(core: int) -> None:
    """Cores differ in speed from moment to moment, so both sides use one. The thread stays free to leave it."""
    if sys.platform == "linux" and core in (allowed := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def sampling_in_turns() -> Iterator[None]:
    give_way(START)
    yield
    give_way(END)


@functools.cache  # by process id, so that a forked child does not speak for its parent
def _connection(process_id: int) -> socket.socket | None:
    """None unless `ab` started this process, and agrees."""
    if not (path := os.environ.get(TURNS_VARIABLE)):
        return None
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        connection.settimeout(None)
        connection.connect(path)
        connection.sendall(str(os.getppid() if _speaks_for_parent else process_id).encode())
        if connection.recv(MESSAGE_BYTES):
            atexit.register(gc.freeze)  # collecting torch's objects at exit takes a fifth of a short run
            return connection
    connection.close()
    return None
