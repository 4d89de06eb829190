"""The process in which one candidate file runs: python -m kbench.ops.worker FOLDER."""

import gc
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from kbench.errors import BadInputError
from kbench.ops.progress import WorkFolder
from kbench.results.result import Result


def work(folder: WorkFolder) -> None:
    gc.set_threshold(200_000)  # collecting while torch imports takes a good part of a short run
    from kbench.families.run import run_family
    from kbench.ops.family import OpsFamily
    from kbench.ops.load import sources_of

    job, first = folder.job()
    done: list[Sequence[Result]] = []

    class ReportingFamily(OpsFamily):
        def lineup_done(self, results: Sequence[Result]) -> None:
            folder.write_lineup(first + len(done), results)
            done.append(results)
            _beat(folder)

    family = ReportingFamily(sources_of(job), job)
    folder.write_plan([planned.row for planned in family.plan])
    del family.plan[:first]
    _beat(folder)
    run_family(family)
    if job.timing.trace:  # a failure to write it has become a warning on the results
        for number, results in enumerate(done, first):
            folder.write_lineup(number, results)


def _beat(folder: WorkFolder) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
        line.sendto(b".", folder.heartbeat)


if __name__ == "__main__":
    work_folder = WorkFolder(Path(sys.argv[1]))
    try:
        work(work_folder)
    except BadInputError as error:
        work_folder.write_refusal(str(error))
    sys.stdout.flush()
    os._exit(0)  # a thread that the candidate left behind must not hold the process
