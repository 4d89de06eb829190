"""pytest-benchmark's saved runs. Its times are in seconds."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import msgspec

from kbench.errors import BadInputError
from kbench.files import PathLike
from kbench.results.cases import conditions_fields, environment_of, full_labels, restore_conditions
from kbench.results.environment import Environment
from kbench.results.result import Params, Result
from kbench.results.statistics import MIN_SAMPLES_FOR_INTERVAL, median, quantile, time_metrics

Json = dict[str, Any]
_TIMERS = {"kernel_time_us": "kbench kernel time", "wall_time_us": "kbench wall time"}
_EXTRA_METRICS = ("wall_time_us", "overhead_pct", "bandwidth_gb_s", "gflop_s")
_MEDIAN_INTERVAL_IQRS = 1.58  # the notch of a box plot is this many IQRs / sqrt(count)


class _Stats(msgspec.Struct):
    median: float
    iqr: float = 0
    rounds: int = 0
    data: list[float] | None = None


class _Entry(msgspec.Struct):
    name: str
    stats: _Stats
    fullname: str = ""
    extra_info: Json = {}
    options: Json = {}


class _File(msgspec.Struct):
    benchmarks: list[_Entry]
    machine_info: Json = {}
    commit_info: Json = {}
    datetime: str = ""


def timer_and_extra_info(result: Result) -> tuple[str, Json]:
    extra_info: Json = {name: result.metrics[name] for name in _EXTRA_METRICS if name in result.metrics}
    extra_info |= {
        "device": environment_of(result).device_name,
        "device_type": environment_of(result).device_type,
        "kbench_name": result.name,
        "kbench_params": result.params,
        **conditions_fields(result),
    }
    if result.method.yardsticks:
        extra_info["kbench_yardsticks"] = result.method.yardsticks
    return _TIMERS[result.time_metric], extra_info


def decode(content: bytes, source: PathLike) -> list[Result]:
    file = msgspec.json.decode(content, type=_File)
    results = []
    for entry in file.benchmarks:
        if entry.stats.data == [] or not (entry.stats.data or entry.stats.rounds):
            raise BadInputError(f"{source}: {entry.name} has no samples")
        result = _timed_result(entry)
        result.environment = _environment(file)
        if entry.options.get("timer") in _TIMERS.values():
            _restore_from_extra_info(result, result.environment, entry.extra_info)
        results.append(result)
    return results


def _timed_result(entry: _Entry) -> Result:
    stats = entry.stats
    stem = "kernel_time" if entry.options.get("timer") == _TIMERS["kernel_time_us"] else "wall_time"
    result = Result(name=entry.fullname or entry.name, metrics={f"{stem}_us": stats.median * 1e6})
    if stats.data:
        result.samples[f"{stem}_us"] = [seconds * 1e6 for seconds in stats.data]
        result.metrics = time_metrics(stem, result.samples[f"{stem}_us"])
    elif stats.rounds >= MIN_SAMPLES_FOR_INTERVAL and stats.median > 0:
        spread = _MEDIAN_INTERVAL_IQRS * stats.iqr / math.sqrt(stats.rounds)
        result.metrics[f"{stem}_interval_pct"] = 100 * spread / stats.median
    return result


def _environment(file: _File) -> Environment:
    cpu, commit = file.machine_info.get("cpu"), file.commit_info
    cpu_name = str(cpu.get("brand_raw", "")) if isinstance(cpu, dict) else ""
    return Environment(
        device_name=cpu_name,
        device_type="cpu",
        cpu=cpu_name,
        git_commit=None if commit.get("id") in (None, "unversioned", "unknown") else str(commit["id"]),
        git_branch=str(commit.get("branch") or "") or None,
        git_dirty=bool(commit.get("dirty")),
        time=file.datetime,
    )


def _restore_from_extra_info(result: Result, environment: Environment, extra_info: Json) -> None:
    """Undoes `timer_and_extra_info`."""
    result.name = str(extra_info.get("kbench_name", result.name))
    result.params = msgspec.convert(extra_info.get("kbench_params", {}), Params)
    extra_metrics = {name: extra_info[name] for name in _EXTRA_METRICS if name in extra_info}
    result.metrics = msgspec.convert(extra_metrics, dict[str, float]) | result.metrics
    environment.device_name = str(extra_info.get("device", ""))
    environment.device_type = str(extra_info.get("device_type", ""))
    restore_conditions(result, extra_info)
    result.method.yardsticks = msgspec.convert(extra_info.get("kbench_yardsticks"), dict[str, float] | None)


def can_hold(result: Result) -> bool:
    return bool(result.samples.get(result.time_metric))


def encode(results: Sequence[Result]) -> bytes:
    """One run, which that tool matches by `fullname` alone."""
    timed = list(filter(can_hold, results))
    if not timed:
        raise BadInputError(
            "pytest-benchmark's format needs samples of kernel or wall time, and these results have none"
        )
    labels = full_labels(timed)
    if len(set(labels)) < len(timed):
        raise BadInputError("pytest-benchmark's format holds one run of each case; export the runs one at a time")
    environment = environment_of(timed[0])
    commit = {
        "id": environment.git_commit or "unversioned",
        "branch": environment.git_branch,
        "dirty": bool(environment.git_dirty),
    }
    document = {
        "machine_info": {"device": environment.device_name, "cpu": {"brand_raw": environment.cpu}},
        "commit_info": commit,
        "benchmarks": list(map(_entry, timed, labels)),
        "datetime": environment.time,
        "version": "5.3.1",
    }
    return msgspec.json.encode(document) + b"\n"


def _entry(result: Result, label: str) -> Json:
    timer, extra_info = timer_and_extra_info(result)
    return {
        "group": None,
        "name": label,
        "fullname": label,
        "params": result.params or None,
        "param": None,
        "extra_info": extra_info,
        "options": {"timer": timer},
        "stats": _stats([time_us / 1e6 for time_us in result.samples[result.time_metric]]),
    }


def _stats(times_s: list[float]) -> Json:
    mean = statistics.fmean(times_s)
    deviation = statistics.stdev(times_s) if len(times_s) > 1 else 0.0
    q1, q3 = quantile(times_s, 0.25), quantile(times_s, 0.75)
    iqr = q3 - q1
    usual = [time_s for time_s in times_s if q1 - 1.5 * iqr <= time_s <= q3 + 1.5 * iqr]
    far_by_deviation = sum(abs(time_s - mean) > deviation for time_s in times_s)
    far_by_iqr = len(times_s) - len(usual)
    return {
        "min": min(times_s),
        "max": max(times_s),
        "mean": mean,
        "stddev": deviation,
        "median": median(times_s),
        "q1": q1,
        "q3": q3,
        "iqr": iqr,
        "ld15iqr": min(usual),
        "hd15iqr": max(usual),
        "stddev_outliers": far_by_deviation,
        "iqr_outliers": far_by_iqr,
        "outliers": f"{far_by_deviation};{far_by_iqr}",
        "rounds": len(times_s),
        "iterations": 1,
        "total": sum(times_s),
        "ops": 1 / mean,
        "data": times_s,
    }
