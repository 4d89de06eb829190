"""Compares two commands in pairs of fresh processes, and stops as soon as the evidence allows."""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tqdm import tqdm

from kbench.compare.change import MetricChange
from kbench.compare.comparison import Comparison, compare_matches
from kbench.compare.gate import DEFAULT_DETECT, Gate, Outcome
from kbench.results.metrics import better_sign
from kbench.runs.pairs import Pairs

LEAST_PAIRS = 6


@dataclass(frozen=True)
class Effort:
    """What to look for, and when to give up."""

    metrics: Collection[str] = ()
    detect: float = DEFAULT_DETECT  # the smallest change that must not be missed
    max_pairs: int = 60
    budget_s: float = 900


def run_ab(pairs: Pairs, effort: Effort, gate: Gate | None = None) -> Comparison:
    for _ in growing(pairs, effort):
        comparison = compare_matches(pairs.matching(), effort.metrics, pairs.change)
        comparison.gaps += [
            f"{match.label} was measured in only {len(match.new)} of {pairs.count} runs of command B; run it each time"
            for match in pairs.unevenly_measured()
        ]
        if _is_settled(comparison, effort.detect, gate):
            break
    return comparison


def growing(pairs: Pairs, effort: Effort) -> Iterator[None]:
    """Adds pairs, and yields each time that they are to be judged: at least once."""
    start_s = time.monotonic()
    with tqdm(unit=" pairs", leave=False, disable=None) as progress:
        while True:
            pairs.add_two()
            progress.update(2)
            if pairs.count < LEAST_PAIRS:
                continue
            yield
            next_end_s = (time.monotonic() - start_s) * (pairs.count + 2) / pairs.count
            if pairs.count + 2 > effort.max_pairs or next_end_s > effort.budget_s:
                return


def _is_settled(comparison: Comparison, detect: float, gate: Gate | None) -> bool:
    judged = [change for change in comparison.changes if change.is_judged]
    if gate is None:
        return all(_is_known(change, detect, both_ways=True) for change in judged)
    # What is allowed to stay undecided is still worth the pairs that would decide it.
    decision = Gate(gate.limit, gate.detect, gate.allows_missing).decide(comparison)
    if decision.outcome is Outcome.FAILED:
        return True
    could_be_settled = [change for change in decision.uncertain if change.estimate]
    return not could_be_settled and all(_is_known(change, max(detect, gate.limit)) for change in judged)


def _is_known(change: MetricChange, size: float, both_ways: bool = False) -> bool:
    """Whether it has a verdict, or a worsening of `size` is ruled out; with `both_ways`, an improvement too."""
    if change.estimate is None or change.verdict != "unclear":
        return True
    if both_ways:
        return abs(change.estimate.change) + change.estimate.margin < math.log1p(size)
    return not better_sign(change.metric) or change.log_worsening + change.estimate.margin < math.log1p(size)
