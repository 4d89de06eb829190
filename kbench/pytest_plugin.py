"""The `kernel_benchmark` fixture: kernel times, through pytest-benchmark. pytest loads it by its entry point."""

import hashlib
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from kbench.results.result import Result

_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_LONGEST_FILE_STEM = 150


class MeasurementWarning(UserWarning):
    """One of kbench's warnings on a measurement."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kbench")
    group.addoption(
        "--kbench-trace", metavar="FOLDER", type=Path, help="Write a Chrome trace of each kernel_benchmark there."
    )
    group.addoption("--kbench-save", action="store_true", help="Add each kernel_benchmark to kbench's store.")


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    """Called only to save or compare. It must answer alike before and after the tests have run."""
    from kbench.results.environment import cpu_name

    machine_info["device"] = cpu_name()
    if any(Path(path).exists() for path in _GPU_DRIVER_FILES):
        import torch

        if torch.cuda.is_available():
            machine_info["device"] = torch.cuda.get_device_name(0)


@pytest.fixture
def kernel_benchmark(benchmark: Any, request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`kernel_benchmark(fn, *args, **options)` times fn's kernels with `kbench.measure`, and returns fn's result."""

    def run(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if "inputs" in options and args:
            raise TypeError("give fn's arguments, or inputs, but not both")
        options["inputs"] = list(options.get("inputs", [args]))

        def first_call() -> Any:
            if options.get("setup"):
                options["setup"]()
            return fn(*options["inputs"][0])

        if benchmark.disabled:
            return benchmark.pedantic(first_call)
        result = _measure(fn, options, request)
        benchmark.pedantic(lambda: None)  # registers the row
        _feed(benchmark, result)
        return first_call()  # last, since it may overwrite its arguments

    return run


def _measure(fn: Callable[..., Any], options: dict[str, Any], request: pytest.FixtureRequest) -> "Result":
    from kbench.families.functions import measure
    from kbench.results.store import add_to_store, default_store

    test_id = request.node.nodeid
    if (folder := request.config.getoption("kbench_trace")) and options.get("profile", True):
        stem = re.sub(r"[^\w.-]+", "_", test_id, flags=re.ASCII)[-_LONGEST_FILE_STEM:]
        options.setdefault("trace", folder / f"{stem}-{hashlib.sha256(test_id.encode()).hexdigest()[:6]}.json")
    result = measure(fn, **{"name": test_id, **options})
    if result.kernel_time_us is None and options.get("profile", True):
        pytest.fail(
            f"there is no kernel time: {result.warnings[0].message}. profile=False benchmarks wall time.", pytrace=False
        )
    for notice in result.warnings:
        warnings.warn(MeasurementWarning(f"[{notice.code}] {notice.message}"), stacklevel=3)
    if request.config.getoption("kbench_save"):
        add_to_store(default_store(), [result])
    return result


def _feed(benchmark: Any, result: "Result") -> None:
    """pytest-benchmark has no public way to take samples, so this checks that they arrived."""
    from kbench.export.pytest_benchmark import timed_metric, timer_and_extra_info

    times_s = [time_us / 1e6 for time_us in result.samples[timed_metric(result)]]
    row = benchmark.stats
    row.stats.data[:] = times_s
    row.options["timer"], extra_info = timer_and_extra_info(result)
    benchmark.extra_info.update(extra_info)
    if (row.stats.min, row.stats.rounds) != (min(times_s), len(times_s)):
        raise RuntimeError("this pytest-benchmark does not take kbench's samples; install version 5.3.1")
