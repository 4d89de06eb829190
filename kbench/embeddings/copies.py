"""Runs a CPU benchmark in several processes at once, for the bandwidth of the whole machine."""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from kbench.embeddings.benchmark import Benchmark, check_runnable, measure_prepared, prepare, scripts
from kbench.errors import BadInputError, KbenchError
from kbench.results.result import Result
from kbench.timing.runner import Runner
from kbench.timing.state import preserved_state

_WINDOW_S = 0.5
_BATCH_US = 2000
_shared: dict[str, Any] = {}


def run_copies(benchmark: Benchmark, copies: int) -> list[Result]:
    """For each backend, the median copy's result, with the bandwidth of all copies together."""
    if not check_runnable(benchmark, copies)[0].runs_kernels_on_host:
        raise BadInputError("--copies runs CPU processes, so it needs --use-cpu")
    context = multiprocessing.get_context("spawn")  # a fork inherits thread pools that no longer have threads
    barrier, finished = context.Barrier(copies), context.Value("i", 0)
    with ProcessPoolExecutor(copies, context, _start_copy, (barrier, finished)) as pool:
        futures = [pool.submit(_run_copy, benchmark, number, copies) for number in range(copies)]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BrokenProcessPool as error:
            raise KbenchError("a copy was killed, perhaps for lack of memory") from error
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()
            raise
    return [_combined(list(same), copies) for same in zip(*(future.result() for future in futures), strict=True)]


def _start_copy(barrier: Any, finished: Any) -> None:
    _shared.update(barrier=barrier, finished=finished)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the copies
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_copy(benchmark: Benchmark, number: int, copies: int) -> list[Result]:
    barrier, finished = _shared["barrier"], _shared["finished"]
    results = []
    with preserved_state(benchmark.settings.threads), torch.no_grad(), contextlib.ExitStack() as stack:
        prepared = prepare(benchmark)
        barrier.wait()
        if number == 0:
            stack.enter_context(scripts(benchmark, copies))
        for turn, case in enumerate(prepared.cases, start=1):
            barrier.wait()
            [result] = measure_prepared(prepared, [case], benchmark.settings, alone=False)
            with finished.get_lock():
                finished.value += 1
            runner = Runner(case, prepared.device)
            _calls_until(runner, lambda: finished.value >= turn * copies)  # noqa: B023  keeps the load up
            # Copies pause to read their captures, so the total comes from a window in which none does.
            start_s = time.perf_counter()
            calls = _calls_until(runner, lambda: time.perf_counter() - start_s >= _WINDOW_S)  # noqa: B023
            result.metrics["total_bandwidth_gb_s"] = calls * (case.bytes or 0) / (time.perf_counter() - start_s) / 1e9
            results.append(result)
    return results + prepared.failures


def _calls_until(runner: Runner, is_done: Callable[[], bool]) -> int:
    calls = 0
    while not is_done():
        count = min(math.ceil(_BATCH_US / runner.call_us), calls + 1)
        runner.warm(calls, count)
        calls += count
    return calls


def _combined(results: list[Result], copies: int) -> Result:
    results.sort(key=lambda result: result.wall_time_us or math.inf)
    middle = results[len(results) // 2]
    middle.params = {**middle.params, "copies": copies}
    if not middle.error:
        middle.metrics["total_bandwidth_gb_s"] = sum(result.metrics["total_bandwidth_gb_s"] for result in results)
    return middle
