"""Groups results into the runs of each case, and labels the cases."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from kbench.results.environment import Environment
from kbench.results.result import Params, Result, params_text

_UNKNOWN = Environment()
_FLUSH_SIZE = re.compile(r"\(([^(),]+) flush")


class Conditions(NamedTuple):
    """Settings that make another case of the same code. Every result file has them, so old and new files agree."""

    threads: int = 0  # 0 if the file does not say
    cache: str = "warm"
    flush: str = ""


class CaseKey(NamedTuple):
    name: str  # with a suffix for namesakes, as in "<lambda> #2"
    params: bytes
    hardware: str  # unlike hardware is never averaged together
    conditions: Conditions


Cases = dict[CaseKey, list[Result]]


def environment_of(result: Result) -> Environment:
    return result.environment or _UNKNOWN


def plain_key(result: Result) -> CaseKey:
    """The key that a result has on its own, with no namesake beside it."""
    environment = environment_of(result)
    # For a warm cache, cache_state describes the working set, which a change to the code may alter.
    flush = _FLUSH_SIZE.search(result.method.cache_state or "")
    cache = result.method.cache or "warm"
    return CaseKey(
        name=result.name,
        params=msgspec.json.encode(result.params, order="sorted"),
        hardware=environment.device_name or environment.cpu,
        conditions=Conditions(environment.threads, cache, flush[1] if flush else ""),
    )


def case_keys(results: Sequence[Result]) -> list[CaseKey]:
    """A key for each result. Namesakes get a suffix.

    One process may measure several functions called <lambda>, and two points of a sweep may differ only in a folder.
    """
    keys = _with_known_conditions([plain_key(result) for result in results])
    sweep_points = defaultdict(set)
    for key, result in zip(keys, results, strict=True):
        if point := result.method.sweep_point:
            sweep_points[key].add(point)
    seen: Counter[tuple[CaseKey, str]] = Counter()
    distinct = []
    for key, result in zip(keys, results, strict=True):
        suffix = ""
        if len(sweep_points[key]) > 1 and result.method.sweep_point:
            suffix = f" @{result.method.sweep_point}"
        if process := environment_of(result).process:
            seen[key, process] += 1
            if seen[key, process] > 1:
                suffix += f" #{seen[key, process]}"
        distinct.append(key._replace(name=key.name + suffix) if suffix else key)
    return distinct


def _with_known_conditions(keys: list[CaseKey]) -> list[CaseKey]:
    """A run from a file that names no conditions joins its case, if that was run under only one set of them."""
    known = defaultdict(set)
    for key in set(keys):
        if key.conditions.threads:
            known[key._replace(conditions=Conditions())].add(key)
    only = {bare: options.pop() for bare, options in known.items() if len(options) == 1}
    return [only.get(key, key) for key in keys]


def by_case(results: Iterable[Result]) -> Cases:
    listed = list(results)
    cases: Cases = {}
    for key, result in zip(case_keys(listed), listed, strict=True):
        cases.setdefault(key, []).append(result)
    return cases


def named_apart(results: Sequence[Result]) -> list[Result]:
    """Copies with their suffixes in their names, for formats that have no other way to tell namesakes apart."""
    keys = case_keys(results)
    return [msgspec.structs.replace(result, name=key.name) for key, result in zip(keys, results, strict=True)]


def conditions_fields(result: Result) -> dict[str, str]:
    """What an export must carry for `restore_conditions`."""
    fields = {
        "kbench_threads": environment_of(result).threads,
        "kbench_cache": result.method.cache,
        "kbench_cache_state": result.method.cache_state,
    }
    return {name: str(value) for name, value in fields.items() if value}


def restore_conditions(result: Result, fields: Mapping[str, object]) -> None:
    if result.environment:
        result.environment.threads = int(str(fields.get("kbench_threads", 0)))
    for name in ("cache", "cache_state"):
        if f"kbench_{name}" in fields:
            setattr(result.method, name, str(fields[f"kbench_{name}"]))


def full_label(result: Result) -> str:
    return _bracketed(result.name, result.params)


def full_labels(results: Sequence[Result]) -> list[str]:
    """Each result's `full_label`, with the conditions that tell it from others with that label."""
    keys = [plain_key(result) for result in results]
    variants = defaultdict(set)
    for key in keys:
        variants[key.name, key.params].add(key.conditions)
    return [
        _bracketed(key.name, result.params | _telling_conditions(key.conditions, variants[key.name, key.params]))
        for key, result in zip(keys, results, strict=True)
    ]


def short_labels(keys: Sequence[CaseKey]) -> list[str]:
    """For each case, its name and only what tells it from the others of that name. Labels are for people."""
    by_name = defaultdict(list)
    for key in dict.fromkeys(keys):
        by_name[key.name].append(key)
    labels: dict[CaseKey, str] = {}
    for group in by_name.values():
        labels |= zip(group, _labels_within_name(group), strict=True)
    labels = dict(zip(labels, numbered_apart(labels.values()), strict=True))
    return [labels[key] for key in keys]


def numbered_apart(labels: Iterable[str]) -> list[str]:
    """A label that has come before gets a number, as in "a #2", so that each row has its own."""
    seen: Counter[str] = Counter()
    distinct = []
    for label in labels:
        seen[label] += 1
        distinct.append(f"{label} #{seen[label]}" if seen[label] > 1 else label)
    return distinct


def _labels_within_name(keys: Sequence[CaseKey]) -> list[str]:
    all_params = [msgspec.json.decode(key.params) for key in keys]
    telling = {
        name
        for name in {name for params in all_params for name in params}
        if name == "model" or any(params.get(name) != all_params[0].get(name) for params in all_params)
    }
    variants = defaultdict(set)
    for key in keys:
        variants[key.params, key.hardware].add(key.conditions)
    names_hardware = len({key.hardware for key in keys} - {""}) > 1
    labels = []
    for key, params in zip(keys, all_params, strict=True):
        shown = {name: params[name] for name in sorted(params, key=lambda name: name != "model") if name in telling}
        shown |= _telling_conditions(key.conditions, variants[key.params, key.hardware])
        label = f"{key.name} {params_text(shown).removeprefix('model=')}".strip()
        labels.append(f"{label} on {key.hardware}" if names_hardware and key.hardware else label)
    return labels


def _telling_conditions(own: Conditions, variants: set[Conditions]) -> Params:
    return {
        name: value
        for name, value in own._asdict().items()
        if value and any(getattr(other, name) != value for other in variants)
    }


def _bracketed(name: str, params: Params) -> str:
    return f"{name} [{params_text(params)}]" if params else name
