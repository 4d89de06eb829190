"""Times whole commands in turns, for the scripts beside this one."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from statistics import median

from kbench.tables import table

KBENCH = f"{shlex.quote(sys.executable)} -m kbench"
PYTHON = shlex.quote(sys.executable)


def run_once(command, folder):
    """Seconds, and peak memory in MB."""
    start_s = time.perf_counter()
    process = subprocess.Popen(shlex.split(command), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - start_s, usage.ru_maxrss * 1024 / 1e6


def compare_commands(commands, rounds=7):
    """Prints each command's median time and memory, and its time over the first one's."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [[run_once(command, folder) for command in commands.values()] for _ in range(rounds + 1)]
    medians = [tuple(map(median, zip(*own, strict=True))) for own in zip(*runs[1:], strict=True)]
    rows = [
        {
            "command": name,
            "time": f"{seconds:.2f} s",
            "ratio": f"{seconds / medians[0][0]:.2f}x",
            "memory": f"{mb:,.0f} MB",
        }
        for name, (seconds, mb) in zip(commands, medians, strict=True)
    ]
    print(table(rows, markdown=True))
