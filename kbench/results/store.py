"""The store: a folder of result files that are never changed."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from kbench.errors import KbenchError
from kbench.files import PathLike
from kbench.results.files import write_results
from kbench.results.result import Result

COLLECT_VARIABLE = "KBENCH_COLLECT_DIR"


def default_store() -> Path:
    return Path(os.environ.get("KBENCH_STORE") or ".kbench")


def add_to_store(folder: PathLike, results: Sequence[Result]) -> Path:
    """Names sort by time, and no two writers share one, so there is nothing to lock."""
    now_ns = time.time_ns()
    moment = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now_ns // 10**9))
    path = Path(folder, f"{moment}.{now_ns % 10**9:09}-{os.urandom(6).hex()}.json")
    write_results(path, results)
    return path


def hand_to_collector(results: Sequence[Result]) -> None:
    """`kbench ab`, `bisect` and `sweep` get the results of the processes that they start this way."""
    if folder := os.environ.get(COLLECT_VARIABLE):
        if "KBENCH_WORKTREE" in os.environ and not hasattr(sys, "kbench_redirects_imports"):
            raise KbenchError(
                "this Python may have imported your own tree, and not the commit's: add to PYTHONPATH rather than "
                "replacing it, and do without -E, -I and -S"
            )
        add_to_store(folder, results)
