"""Finds runs that were read twice, such as a result file and its export. They would count as two runs."""

import re
from collections.abc import Sequence

from kbench.results.cases import environment_of, plain_key
from kbench.results.result import Result

_NAMESAKE_SUFFIX = re.compile(r"( @[0-9a-f]{6})?( #\d+)?$")
_TO_THE_SECOND = len("2000-01-01T00:00:00")


def without_duplicates(files: Sequence[Sequence[Result]]) -> list[Result]:
    """The results of all files, in order. Of a run and its export, the run is kept."""
    kept: dict[tuple[object, ...], list[tuple[int, Result]]] = {}
    dropped = set()
    numbered = [(number, result) for number, results in enumerate(files) for result in results]
    for number, result in sorted(numbered, key=lambda entry: not environment_of(entry[1]).process):
        alike = kept.setdefault(_fingerprint(result), [])
        if any(other_number != number and _is_same_run(other, result) for other_number, other in alike):
            dropped.add(id(result))
        else:
            alike.append((number, result))
    return [result for _, result in numbered if id(result) not in dropped]


def not_among(results: Sequence[Result], others: Sequence[Result]) -> list[Result]:
    """The results that are not the very runs of `others`, as they are in a copied folder."""

    def identity(result: Result) -> tuple[object, ...]:
        return environment_of(result).process, environment_of(result).time, *_fingerprint(result)

    known = {identity(other) for other in others if environment_of(other).process}
    return [result for result in results if identity(result) not in known]


def _fingerprint(result: Result) -> tuple[object, ...]:
    """The fields that every format keeps. Times are rounded, since a change of unit alters the last digits."""
    key, metrics = plain_key(result), result.metrics
    telling = next((name for name in ("wall_time_us", "kernel_time_us", "latency_ms") if name in metrics), None)
    values = sorted(f"{metrics[name]:.10g}" for name in ([telling] if telling else metrics))
    return _NAMESAKE_SUFFIX.sub("", key.name, count=1), key.params, environment_of(result).git_commit, *values


def _is_same_run(original: Result, other: Result) -> bool:
    """Whether two results with equal fingerprints are one run. Only kbench's own format names the process."""
    first, second = environment_of(original), environment_of(other)
    if second.process:
        return (first.process, first.time) == (second.process, second.time)
    return bool(first.process) or "" != first.time[:_TO_THE_SECOND] == second.time[:_TO_THE_SECOND]
