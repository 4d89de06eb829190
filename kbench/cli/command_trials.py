"""Runs the tiny cases, each in a process of its own, so that a fault on the device ends only that one."""

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import kbench
from kbench.cli.tiny_cases import INPUT_FILES, TinyCase
from kbench.errors import describe
from kbench.results.environment import usable_cpu_count

_TIMEOUT_S = 120
_MOST_AT_ONCE = 5
_KEPT_LINES = 12


@dataclass(frozen=True)
class CommandTrial:
    line: str
    verdict: Literal["ok", "loads", "skipped", "FAILED"]
    detail: str = ""  # the end of a failure's output, or the reason for skipping


def try_commands(cases: Sequence[TinyCase], device_name: str) -> list[CommandTrial]:
    """They share the device, so their times mean nothing, and nothing that they write is kept."""
    workers = min(_MOST_AT_ONCE, usable_cpu_count())
    with tempfile.TemporaryDirectory(prefix="kbench-") as folder, ThreadPoolExecutor(workers) as pool:
        for name, text in INPUT_FILES.items():
            Path(folder, name).write_text(text.format(device=device_name))
        run = functools.partial(_try_case, device_name=device_name, folder=folder)
        trials = list(pool.map(run, [case for case in cases if not case.reads_results]))
        return trials + list(pool.map(run, [case for case in cases if case.reads_results]))


def without_paths(text: str) -> str:
    """For a report that others will read: a path can name its user, so only the last part of each stays."""
    return re.sub(r"(?<![\w:/.])/(?:[^\s/\"']+/)+", ".../", text)


def _try_case(case: TinyCase, device_name: str, folder: str) -> CommandTrial:
    line = case.line.format(device=device_name)
    if missing := [module for module in case.needs if not importlib.util.find_spec(module)]:
        return CommandTrial(line, "skipped", f"{missing[0]} is not installed")
    command = [sys.executable, "-u", "-m", "kbench", *shlex.split(line)]
    with subprocess.Popen(
        command,
        cwd=folder,
        env=_environment(folder),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        watchdog = threading.Timer(_TIMEOUT_S, process.kill)
        watchdog.start()
        try:
            problem = _problem_of(process, case)
        finally:
            watchdog.cancel()
            process.kill()
    if problem:
        return CommandTrial(line, "FAILED", without_paths(problem))
    return CommandTrial(line, "loads" if line.endswith("--help") else "ok")


def _problem_of(process: subprocess.Popen[str], case: TinyCase) -> str | None:
    assert process.stdout
    lines = []
    for line in process.stdout:
        lines.append(line)
        if case.posts_to and (address := re.search(r"http://127\.0\.0\.1:\d+", line)):
            return _problem_with_post(address[0] + case.posts_to)
    if (status := process.wait()) or case.posts_to:
        return "".join(lines[-_KEPT_LINES:]) + f"exit status {status}"
    return None


def _problem_with_post(url: str) -> str | None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, b'{"data_type": "dummy"}', {"Content-Type": "application/json"})
    try:
        with contextlib.closing(opener.open(request, timeout=_TIMEOUT_S)):
            return None
    except OSError as error:
        return describe(error)


def _environment(folder: str) -> dict[str, str]:
    """Without the user's store, webhook, key and tuned tilings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KBENCH_")}
    search_path = [str(Path(kbench.__file__).parent.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    python_path = os.pathsep.join(str(Path(entry).resolve()) for entry in search_path if entry)
    return {**inherited, "PYTHONPATH": python_path, "KBENCH_CACHE_DIR": str(Path(folder, "cache"))}
