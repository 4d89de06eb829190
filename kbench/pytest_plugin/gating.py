"""The gate, on a pytest session and the saved runs that --benchmark-compare names."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pytest

from kbench.compare.comparison import compare
from kbench.compare.gate import DEFAULT_DETECT, Gate, Outcome
from kbench.export import pytest_benchmark
from kbench.report.comparison import comparison_text
from kbench.report.gate import gate_lines
from kbench.results.result import Result
from kbench.tables import plain

_REMEDY = "one run cannot settle that, but `kbench ab` can"
_NO_BASE = "there is no saved run of kernel_benchmark; make one with --benchmark-save, and pass --benchmark-compare"


def judge_session(
    config: pytest.Config, saved_runs: Sequence[dict[str, Any]], new: Sequence[Result]
) -> tuple[int, str]:
    """The exit status, and the text to show."""
    base = [result for run in saved_runs for result in _kbench_results(run)]
    limit = config.getoption("kbench_fail_above")
    if limit is None and not (base or new):
        return Outcome.PASSED.value, ""  # the suite uses pytest-benchmark alone
    gate = Gate(
        limit=_limit_of_checks(config.getoption("benchmark_compare_fail"), base) if limit is None else limit,
        detect=config.getoption("kbench_detect") or DEFAULT_DETECT,
        allows_missing=config.getoption("kbench_allow_missing"),
        allows_undecided=config.getoption("kbench_allow_undecided"),
    )
    comparison = compare(base, new)
    if not base:
        comparison.gaps.append(_NO_BASE)
    decision = gate.decide(comparison)
    lines = [f"warning: {warning}" for warning in comparison.warnings]
    lines += gate_lines(gate, decision, _REMEDY, option_prefix="--kbench-")
    return decision.outcome.value, "\n".join([comparison_text(comparison), *map(plain, lines)])


def _kbench_results(saved_run: dict[str, Any]) -> list[Result]:
    """Rows of the plain `benchmark` fixture are left to pytest-benchmark."""
    ours = [row for row in saved_run["benchmarks"] if "kbench_name" in row.get("extra_info", {})]
    content = msgspec.json.encode(saved_run | {"benchmarks": ours}, enc_hook=str)
    return pytest_benchmark.decode(content, "the saved run")


def _limit_of_checks(checks: Sequence[Any], base: Sequence[Result]) -> float:
    """The strictest of --benchmark-compare-fail. One in seconds becomes a share that is too strict for no case."""
    from pytest_benchmark.utils import PercentageRegressionCheck

    shortest_us = min((result.time_us or 0 for result in base), default=0) or 1
    return min(
        check.threshold / 100 if isinstance(check, PercentageRegressionCheck) else check.threshold * 1e6 / shortest_us
        for check in checks
    )
