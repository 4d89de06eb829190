"""Finds the benchmarks that a target names."""

import importlib
from collections.abc import Collection, Sequence

from kbench.errors import BadInputError
from kbench.imports import load_module
from kbench.ops.benchmark import Benchmark
from kbench.ops.constants import is_kernelbench_problem, syntax_of
from kbench.ops.job import BUILT_IN, OpsJob, split_location
from kbench.ops.kernelbench import KernelBenchProblem
from kbench.ops.source import ProblemSource


def sources_of(job: OpsJob) -> Sequence[ProblemSource]:
    if job.target not in BUILT_IN:
        path, _ = split_location(job.target)
        if is_kernelbench_problem(syntax_of(path)):
            problem = KernelBenchProblem(path, job.overrides)
            _check_overrides(job, problem.settable, "constant")
            return [problem]
    benchmarks = _benchmarks_in(job.target)
    _check_overrides(job, dict.fromkeys(axis for benchmark in benchmarks for axis in benchmark.axes), "axis")
    return benchmarks


def _benchmarks_in(target: str) -> list[Benchmark]:
    if target in BUILT_IN:
        built_in = getattr(importlib.import_module(f"kbench.ops.built_in.{target}"), target)
        built_in.compiles_by_default = True
        return [built_in]
    path, chosen = split_location(target)
    found = {name: value for name, value in vars(load_module(str(path))).items() if isinstance(value, Benchmark)}
    if not found:
        raise BadInputError(f"{path} has no function with @kbench.benchmark, and no Model with get_inputs")
    if chosen and chosen not in found:
        raise BadInputError(f"{path} has no benchmark {chosen!r}; it has {', '.join(found)}")
    return [found[chosen]] if chosen else list(dict.fromkeys(found.values()))


def _check_overrides(job: OpsJob, known: Collection[str], noun: str) -> None:
    for name in job.overrides:
        if name not in known:
            raise BadInputError(f"--set {name}: {job.target} has no such {noun}; it has {', '.join(known) or 'none'}")
