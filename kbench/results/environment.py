"""Where and when a result was measured. It names no host, user or path."""

import contextlib
import functools
import os
import platform
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

import kbench
from kbench.git import GitError, git


class Environment(msgspec.Struct, kw_only=True, omit_defaults=True):
    device_type: str = ""
    device_name: str = ""
    driver: str = ""
    cpu: str = ""
    cpu_count: int = 0
    threads: int = 0
    platform: str = ""
    versions: dict[str, str] = {}
    git_commit: str | None = None
    git_branch: str | None = None
    git_dirty: bool | None = None
    time: str = ""
    process: str = ""  # a random token: results that share it are not independent runs

    def __post_init__(self) -> None:
        if self.time:
            datetime.fromisoformat(self.time)  # a reader reports its ValueError as bad input


def current_environment(versions: Any = (), **device_fields: Any) -> Environment:
    """This process's environment, with the library `versions` and device fields that the caller knows."""
    return Environment(
        cpu=cpu_name(),
        cpu_count=usable_cpu_count(),
        platform=f"{platform.system()} {platform.machine()}",
        versions={"kbench": kbench.__version__, "python": platform.python_version(), **dict(versions)},
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        process=_token_of(os.getpid()),
        **_git_state(Path.cwd()),
        **device_fields,
    )


@functools.cache
def _token_of(process_id: int) -> str:
    return os.urandom(6).hex()


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1].strip()
    return platform.machine()


def usable_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache  # the code that this process runs was loaded once, too
def _git_state(folder: Path) -> dict[str, Any]:
    try:
        status = git("status", "--porcelain=v2", "--branch", "--untracked-files=no", folder=folder)
    except GitError:
        return {}
    # git puts "(initial)" and "(detached)" where there is no commit or no branch.
    headers = dict(re.findall(r"^# branch\.(oid|head) ([^(].*)$", status, re.MULTILINE))
    return {
        "git_commit": headers.get("oid"),
        "git_branch": headers.get("head"),
        "git_dirty": any(not line.startswith("#") for line in status.splitlines()),
    }
