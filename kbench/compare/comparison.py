"""Compares two sets of results, case by case."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from kbench.compare.verdict import FALSE_ALARM_RATE, Estimate, unpaired
from kbench.results.cases import CaseKey, by_case, comparable_in, environment_of, short_labels
from kbench.results.metrics import better_sign, headline_metrics, interval_name
from kbench.results.result import Result

_METHOD_KEYS = ("cache", "timer", "cuda_graph")


@dataclass
class Match:
    """The runs of one case on the two sides."""

    label: str
    base: list[Result]
    new: list[Result]

    def metrics(self, wanted: Collection[str]) -> list[str]:
        """Those of `wanted`, or else the case's headline ones, that both sides have."""
        in_new = {name for result in self.new for name in result.metrics}
        shared = dict.fromkeys(name for result in self.base for name in result.metrics if name in in_new)
        if wanted:
            return [name for name in wanted if name in shared]
        return headline_metrics(comparable_in((*self.base, *self.new), shared))


@dataclass
class Row:
    match: Match
    metric: str
    base_value: float
    new_value: float
    estimate: Estimate | None  # None where a value is zero or less
    runs: tuple[int, int]
    is_confirmed: bool = True

    @property
    def verdict(self) -> str:
        if self.estimate is None:
            return "same" if self.base_value == self.new_value else "unclear"
        return self.estimate.verdict(better_sign(self.metric))

    @property
    def worsening(self) -> float:
        """By what share the metric got worse: time over the base's, or the base's rate over the rate."""
        return math.expm1(-better_sign(self.metric) * self.estimate.change) if self.estimate else 0.0


@dataclass
class Comparison:
    rows: list[Row] = field(default_factory=list)
    only_in_base: list[str] = field(default_factory=list)
    only_in_new: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # on the new side
    warnings: list[str] = field(default_factory=list)

    def gate_failure(self, limit: float) -> str | None:
        """Why a gate at that share fails, if it does. It cannot pass on what it did not judge."""
        if self.failed:
            return f"{self.failed[0]} failed to run"
        if not any(row.estimate and better_sign(row.metric) for row in self.rows):
            return "the gate matched no case that it can judge"
        slower = [row for row in self.rows if row.verdict == "slower" and row.worsening > limit]
        if not slower:
            return None
        worst = max(slower, key=lambda row: row.worsening)
        more = f", and {len(slower) - 1:,} more past {100 * limit:g}%" if len(slower) > 1 else ""
        return f"{worst.match.label} is {100 * worst.worsening:.1f}% slower in {worst.metric}{more}"


def compare(base: Sequence[Result], new: Sequence[Result], metrics: Collection[str] = ()) -> Comparison:
    comparison, matches = match_cases(by_case(base), by_case(new))
    pairs = [(match, metric) for match in matches for metric in match.metrics(metrics)]
    # Shared out, so that a large suite raises no more false alarms than one case.
    comparison.rows = [_row(match, metric, FALSE_ALARM_RATE / len(pairs)) for match, metric in pairs]
    return comparison


def match_cases(
    base: dict[CaseKey, list[Result]], new: dict[CaseKey, list[Result]], in_order: bool = False
) -> tuple[Comparison, list[Match]]:
    """Cases pair up on the same hardware, or else on the only hardware that each has.

    With `in_order`, cases that are left on both sides in equal numbers pair up as they come.
    """
    partner = {key: key for key in base if key in new}
    left: dict[tuple[str, bytes], tuple[list[CaseKey], list[CaseKey]]] = {}
    for side, keys in enumerate((base, new)):
        for key in keys:
            if key not in partner:
                left.setdefault((key.name, key.params), ([], []))[side].append(key)
    partner |= {olds[0]: news[0] for olds, news in left.values() if len(olds) == len(news) == 1}
    taken = set(partner.values())
    lone_base, lone_new = [key for key in base if key not in partner], [key for key in new if key not in taken]
    unlike = dict(zip(lone_base, lone_new, strict=True)) if in_order and len(lone_base) == len(lone_new) else {}

    cases = [*base, *lone_new]
    label = dict(zip(cases, short_labels([(base.get(key) or new[key])[0] for key in cases]), strict=True))
    matches = [Match(label[old], base[old], new[key]) for old, key in partner.items()]
    matches += [Match(f"{label[old]} -> {label[key]}", base[old], new[key]) for old, key in unlike.items()]
    original = {key: old for old, key in partner.items()}
    comparison = Comparison(
        only_in_base=[] if unlike else [label[key] for key in lone_base],
        only_in_new=[] if unlike else [label[key] for key in lone_new],
        failed=[label[original.get(key, key)] for key, runs in new.items() if any(run.error for run in runs)],
        warnings=list(dict.fromkeys(warning for match in matches for warning in _differences(match))),
    )
    return comparison, matches


def _row(match: Match, metric: str, false_alarm_rate: float) -> Row:
    sides = [[result for result in side if metric in result.metrics] for side in (match.base, match.new)]
    values = [[result.metrics[metric] for result in side] for side in sides]
    runs = len(values[0]), len(values[1])
    if min(min(values[0]), min(values[1])) <= 0:
        return Row(match, metric, fmean(values[0]), fmean(values[1]), None, runs)
    base_logs, new_logs = ([math.log(value) for value in side] for side in values)
    is_confirmed = runs != (1, 1)
    if not is_confirmed:  # nothing shows the noise between runs, so only that within each can be given
        spreads = [side[0].metrics.get(interval_name(metric), 0) / 100 for side in sides]
        estimate = Estimate(new_logs[0] - base_logs[0], math.hypot(*spreads))
    else:
        estimate = unpaired(base_logs, new_logs, false_alarm_rate)
        # Two or three runs give a very wide interval, and must not hide what one run a side would show.
        by_range = Estimate(estimate.change, max(base_logs) - min(base_logs) + max(new_logs) - min(new_logs))
        if estimate.verdict(0) == "unclear" and by_range.verdict(0) == "changed":
            estimate, is_confirmed = by_range, False
    return Row(match, metric, math.exp(fmean(base_logs)), math.exp(fmean(new_logs)), estimate, runs, is_confirmed)


def _differences(match: Match) -> Iterator[str]:
    old, new = match.base[-1], match.new[-1]
    before, after = environment_of(old), environment_of(new)
    aspects = {
        "hardware": (before.device_name, after.device_name),
        "driver": (before.driver, after.driver),
        "threads": (before.threads, after.threads),
        **{
            name: (before.versions[name], version)
            for name, version in after.versions.items()
            if name in before.versions
        },
        **{name: (old.method.get(name), new.method.get(name)) for name in _METHOD_KEYS},
    }
    for aspect, (first, second) in aspects.items():
        if first != second and not {first, second} & {None, ""} and (aspect != "threads" or (first and second)):
            yield f"{aspect} differs between the sides: {first} against {second}"
    if (old.kernel_time_us is None) != (new.kernel_time_us is None) and not (old.error or new.error):
        yield f"{match.label} has kernel time on one side only"
