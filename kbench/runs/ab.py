"""Compares two commands in shuffled pairs of fresh processes: a screen, then fresh pairs for the suspects."""

import math
import random
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import msgspec
from tqdm import tqdm

from kbench.compare.comparison import Comparison, Match, Row, match_cases
from kbench.compare.verdict import FALSE_ALARM_RATE, paired, pairs_needed
from kbench.results.cases import by_case, environment_of, tell_namesakes_apart
from kbench.results.result import Result
from kbench.results.statistics import median
from kbench.runs.process import Command, CommandFailedError

SCREEN_PAIRS = 10
LEAST_PAIRS = 6


@dataclass(frozen=True)
class Plan:
    metrics: Collection[str] = ()
    detect: float = 0.05  # the smallest change that the pairs should suffice for
    max_pairs: int = 60
    budget_s: float = 900


@dataclass
class Pairs:
    """Runs two commands in turn. Each result notes the number of its pair."""

    commands: tuple[Command, Command]
    count: int = 0
    sides: tuple[list[Result], list[Result]] = field(default_factory=lambda: ([], []))

    def warm_up(self) -> None:
        """A first run fills the disk and compile caches, and shows that each command works."""
        for side in range(2):
            self._run(side)

    def add(self, count: int, stage: str) -> None:
        first_sides = [number % 2 for number in range(count)]
        random.shuffle(first_sides)
        for first in tqdm(first_sides, desc=stage, unit="pair", leave=False, disable=None):
            for side in (first, 1 - first):
                self.sides[side].extend(self._run(side))
            self.count += 1

    def matches(self) -> tuple[Comparison, list[Match]]:
        # Two different lines may differ in a parameter. Under one line, a case with a new name is another case.
        lines_differ = self.commands[0].line != self.commands[1].line
        return match_cases(by_case(self.sides[0]), by_case(self.sides[1]), in_order=lines_differ)

    def _run(self, side: int) -> list[Result]:
        try:
            results = self.commands[side].run()
        except CommandFailedError as error:
            raise CommandFailedError(f"command {'AB'[side]} failed: {error}") from error
        for result in results:
            result.method.pair, result.samples = self.count, {}
            # All that one run of a command measured counts as one process.
            result.environment = msgspec.structs.replace(environment_of(result), process="command")
        tell_namesakes_apart(results)
        return results


def run_ab(pairs: Pairs, plan: Plan) -> Comparison:
    start_s = time.monotonic()
    pairs.add(screened := min(SCREEN_PAIRS, plan.max_pairs // 2), "screening")
    pair_s = (time.monotonic() - start_s) / screened
    comparison, matches = pairs.matches()
    tests = [(number, metric) for number, match in enumerate(matches) for metric in match.metrics(plan.metrics)]
    rows = {test: row for test in tests if (row := paired_row(matches[test[0]], test[1], FALSE_ALARM_RATE))}
    suspects = [test for test, row in rows.items() if row.verdict != "same"]
    if suspects:
        # The screen's pairs chose the suspects, so they cannot also convict them.
        rate, fresh_from = FALSE_ALARM_RATE / len(suspects), pairs.count
        affordable = int((plan.budget_s - (time.monotonic() - start_s)) / pair_s)
        most = max(LEAST_PAIRS, min(plan.max_pairs - pairs.count, affordable))
        pairs.add(max(LEAST_PAIRS, *(_pairs_for(rows[test], plan, rate, most) for test in suspects)), "confirming")
        fresh = {match.label: match for match in pairs.matches()[1]}
        for test in suspects:
            old = rows.pop(test)
            if row := paired_row(fresh.get(old.match.label, old.match), old.metric, rate, fresh_from):
                rows[test] = row
    comparison.rows = [rows[test] for test in tests if test in rows]
    comparison.warnings += [
        f"{matches[number].label} has {metric} in too few pairs to judge"
        for number, metric in tests
        if (number, metric) not in rows
    ]
    return comparison


def paired_values(match: Match, metric: str, first_pair: int = 0) -> list[tuple[float, float]]:
    base, new = ({r.method["pair"]: r.metrics.get(metric, 0) for r in side} for side in (match.base, match.new))
    numbers = [n for n in base if isinstance(n, int) and n >= first_pair and base[n] > 0 and new.get(n, 0) > 0]
    return [(base[number], new[number]) for number in numbers]


def paired_row(match: Match, metric: str, false_alarm_rate: float, first_pair: int = 0) -> Row | None:
    values = paired_values(match, metric, first_pair)
    if len(values) < 2:
        return None
    estimate = paired(_log_ratios(values), false_alarm_rate)
    base_value = median([base for base, _ in values])
    # The new value follows from the pairs' ratio, since separate medians would bring the drift back in.
    return Row(match, metric, base_value, base_value * estimate.ratio, estimate, (len(values), len(values)))


def _pairs_for(row: Row, plan: Plan, false_alarm_rate: float, most: int) -> int:
    # A change that the screen shows to be large needs fewer pairs.
    at_least = abs(row.estimate.change) - row.estimate.half_width if row.estimate else 0
    differences = _log_ratios(paired_values(row.match, row.metric))
    return pairs_needed(differences, max(math.log1p(plan.detect), at_least), false_alarm_rate, most)


def _log_ratios(values: Sequence[tuple[float, float]]) -> list[float]:
    return [math.log(new / base) for base, new in values]
