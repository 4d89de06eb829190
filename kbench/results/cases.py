"""Groups results into the runs of each case."""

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
