"""Groups results into the runs of each case."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from kbench.results.environment import Environment
from kbench.results.result import Result, params_text

_UNKNOWN = Environment()


class CaseKey(NamedTuple):
    name: str
    params: bytes
    hardware: str  # unlike hardware is never averaged together


def environment_of(result: Result) -> Environment:
    return result.environment or _UNKNOWN


def case_key(result: Result) -> CaseKey:
    environment = environment_of(result)
    params = msgspec.json.encode(result.params, order="sorted")
    return CaseKey(result.name, params, environment.device_name or environment.cpu)


def by_case(results: Iterable[Result]) -> dict[CaseKey, list[Result]]:
    groups: dict[CaseKey, list[Result]] = {}
    for result in results:
        groups.setdefault(case_key(result), []).append(result)
    return groups


def comparable_in(runs: Iterable[Result], metrics: Iterable[str]) -> list[str]:
    """Those of `metrics` that no run holds without being able to stand by it."""
    unsound = {
        name
        for run in runs
        if (sound := run.comparable_metrics) is not run.metrics
        for name in run.metrics.keys() - sound.keys()
    }
    return [name for name in metrics if name not in unsound]


def tell_namesakes_apart(results: Sequence[Result]) -> None:
    """Renames results that share a name and parameters, yet are not runs of one case.

    One process may measure several functions called <lambda>, and two points of a sweep may differ in a folder only.
    """
    for runs in by_case(results).values():
        is_several_points = len({run.method.get("sweep_point") for run in runs} - {None}) > 1
        seen: Counter[str] = Counter()
        for run in runs:
            if is_several_points and "sweep_point" in run.method:
                run.name += f" @{run.method['sweep_point']}"
            if process := environment_of(run).process:
                seen[process] += 1
                run.name += f" #{seen[process]}" if seen[process] > 1 else ""


def full_label(result: Result) -> str:
    return f"{result.name} [{params_text(result.params)}]" if result.params else result.name


def short_labels(cases: Sequence[Result]) -> list[str]:
    """For one result of each case: its name, and only what tells it from the others of that name."""
    namesakes: dict[str, list[Result]] = {}
    for case in cases:
        namesakes.setdefault(case.name, []).append(case)
    telling = {}
    for name, group in namesakes.items():
        keys = dict.fromkeys(key for case in group for key in case.params)
        differing = [k for k in keys if k == "model" or any(c.params.get(k) != group[0].params.get(k) for c in group)]
        telling[name] = differing, len({environment_of(case).device_name for case in group}) > 1
    labels = []
    for case in cases:
        differing, names_device = telling[case.name]
        details = params_text({key: case.params[key] for key in differing if key in case.params}).removeprefix("model=")
        device = f" on {environment_of(case).device_name}" if names_device else ""
        labels.append(f"{case.name} {details}".strip() + device)
    return labels
