"""The `kernel_benchmark` fixture: kernel times, through pytest-benchmark. pytest loads it by its entry point.

Every pytest run loads this file, so the rest is imported only when it is needed.
"""

import argparse
import math
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from kbench.results.result import Result

_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_MEASURED = pytest.StashKey[list["Result"]]()
_SAVED_RUNS = pytest.StashKey[list[dict[str, Any]]]()
_GATE_TEXT = pytest.StashKey[str]()


class MeasurementWarning(UserWarning):
    """One of kbench's warnings on a measurement."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kbench").addoption
    add("--kbench-trace", metavar="FOLDER", type=Path, help="Write a Chrome trace of each kernel_benchmark there.")
    add("--kbench-save", action="store_true", help="Add each kernel_benchmark to kbench's store.")
    add("--kbench-fail-above", metavar="PERCENT", type=_share, help="Gate on --benchmark-compare with this limit.")
    add("--kbench-detect", metavar="PERCENT", type=_share, help="The smallest slowdown not to miss. Default: 5%%.")
    add("--kbench-allow-missing", action="store_true", help="Let the gate pass although saved cases are gone.")
    add("--kbench-allow-undecided", action="store_true", help="Let the gate pass where the data cannot tell.")


def _share(text: str) -> float:
    if not (text.endswith("%") and 0 <= float(text[:-1]) < math.inf):
        raise argparse.ArgumentTypeError(f"write {text} as a percentage, as in 2.5%")
    return float(text[:-1]) / 100


@pytest.fixture
def kernel_benchmark(benchmark: Any, request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`kernel_benchmark(fn, *args, **options)` times fn's kernels with `kbench.measure`, and returns fn's result."""

    def run(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if "inputs" in options and args:
            raise TypeError("give fn's arguments, or inputs, but not both")
        options["inputs"] = list(options.get("inputs", [args]))

        def call() -> Any:
            if options.get("setup"):
                options["setup"]()
            return fn(*options["inputs"][0])

        if benchmark.disabled:
            return benchmark.pedantic(call)
        from kbench.pytest_plugin.fixture import benchmark_kernels

        returned, result = benchmark_kernels(fn, call, options, benchmark, request, MeasurementWarning)
        request.config.stash.setdefault(_MEASURED, []).append(result)
        return returned

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    """A failed test is stored too, or the history would show nothing wrong."""
    report = yield
    if (
        report.failed
        and item.config.getoption("kbench_save")
        and "kernel_benchmark" in getattr(item, "fixturenames", ())
    ):
        from kbench.results.environment import current_environment
        from kbench.results.result import Result
        from kbench.results.store import add_to_store, default_store

        # The exception's message may hold paths, which a result file never does.
        cause = f"its test raised {call.excinfo.typename}" if call.excinfo else "its test failed"
        add_to_store(default_store(), [Result(name=item.nodeid, error=cause, environment=current_environment())])
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    """Called only to save or compare. It must answer alike before and after the tests have run."""
    from kbench.results.environment import cpu_name

    machine_info["device"] = cpu_name()
    if any(Path(path).exists() for path in _GPU_DRIVER_FILES):
        import torch

        if torch.cuda.is_available():
            machine_info["device"] = torch.cuda.get_device_name(0)


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_compare_machine_info(config: pytest.Config, compared_benchmark: dict[str, Any]) -> None:
    """Called with each saved run that --benchmark-compare loads."""
    config.stash.setdefault(_SAVED_RUNS, []).append(compared_benchmark)


def pytest_sessionfinish(session: pytest.Session) -> None:
    config = session.config
    is_gate = config.getoption("kbench_fail_above") is not None or config.getoption("benchmark_compare_fail", None)
    if is_gate and not config.getoption("collectonly") and not hasattr(config, "workerinput"):
        from kbench.pytest_plugin.gating import judge_session

        status, text = judge_session(config, config.stash.get(_SAVED_RUNS, []), config.stash.get(_MEASURED, []))
        config.stash[_GATE_TEXT] = text
        session.exitstatus = session.exitstatus or status


@pytest.hookimpl(tryfirst=True)  # pytest-benchmark's own summary may raise
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if text := config.stash.get(_GATE_TEXT, ""):
        terminalreporter.section("kbench")
        terminalreporter.line(text)
