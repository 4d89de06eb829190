"""Runs a sweep's jobs in shuffled order, over slots."""

import collections
import random
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from tqdm import tqdm

from kbench.errors import KbenchError
from kbench.runs.slots import Slot, SlotLostError, Stage
from kbench.runs.sweep_file import SweepJob
from kbench.runs.sweep_folder import SweepFolder


def run_sweep(jobs: Sequence[SweepJob], stages: Sequence[Stage], folder: SweepFolder, timeout_s: float) -> None:
    # In rounds of one run of each case, so that drift over the sweep favours none.
    shuffled = sorted(random.sample(jobs, len(jobs)), key=lambda job: job.repeat)
    cancelled = threading.Event()
    lost: set[Slot] = set()

    def work(slot: Slot, waiting: collections.deque[SweepJob]) -> None:
        while not cancelled.is_set():
            try:
                job = waiting.popleft()
            except IndexError:  # another slot may take the last job at any moment
                return
            try:
                folder.write(job, slot(job.point, timeout_s, cancelled))
            except SlotLostError:
                waiting.append(job)
                lost.add(slot)
                return
            progress.update()

    with tqdm(total=len(jobs), unit="run", leave=False, disable=None) as progress:
        for stage in stages:
            waiting = collections.deque(job for job in shuffled if stage.takes(job.point))
            while waiting:
                slots = [slot for slot in stage.slots if slot not in lost]
                if not slots:
                    raise KbenchError("every node has gone; run this again to resume")
                with ThreadPoolExecutor(len(slots)) as pool:
                    try:
                        futures = [pool.submit(work, slot, waiting) for slot in slots]
                        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                            future.result()
                    except BaseException:
                        cancelled.set()
                        raise
