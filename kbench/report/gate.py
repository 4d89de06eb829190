"""A gate's decision in words."""

import math

from kbench.compare.change import KERNEL_TIME, WALL_TIME, MetricChange
from kbench.compare.gate import Gate, GateDecision, Outcome
from kbench.results.metrics import better_sign
from kbench.units import percent_text

_MOST_REASONS = 10
_HEADINGS = {Outcome.FAILED: "the gate failed", Outcome.UNDECIDED: "the gate cannot decide"}
_LARGEST_LOG = 10  # keeps an unbounded interval printable


def gate_reasons(decision: GateDecision, remedy: str, option_prefix: str = "--") -> list[str]:
    """What fails the gate, or else what leaves it undecided. `remedy` says how to get more runs."""
    if decision.outcome is Outcome.FAILED:
        gone = [f"{label} is gone; if that is meant, pass {option_prefix}allow-missing" for label in decision.gone]
        return [*map(_slower, decision.slower), *decision.failures, *gone]
    named = {change.match.key for change in decision.uncertain if change.metric == KERNEL_TIME}
    uncertain = [change for change in decision.uncertain if change.metric != WALL_TIME or change.match.key not in named]
    return [*decision.gaps, *(_uncertain(change, remedy) for change in uncertain)]


def gate_lines(gate: Gate, decision: GateDecision, remedy: str, option_prefix: str = "--") -> list[str]:
    """One line, or a heading and a line for each reason."""
    if decision.outcome is Outcome.PASSED:
        if not decision.has_compared:
            return ["the gate passed with nothing to compare"]
        if gate.allows_undecided:
            return [f"the gate passed: no case was shown to be over {100 * gate.limit:g}% slower"]
        return [f"the gate passed: a slowdown of {100 * (gate.limit + gate.detect):g}% is ruled out in every case"]
    heading = _HEADINGS[decision.outcome]
    reasons = list(dict.fromkeys(gate_reasons(decision, remedy, option_prefix)))
    if len(reasons) == 1:
        return [f"{heading}: {reasons[0]}"]
    more = [f"and {len(reasons) - _MOST_REASONS:,} more"] if len(reasons) > _MOST_REASONS else []
    return [f"{heading}:", *(f"- {reason}" for reason in reasons[:_MOST_REASONS] + more)]


def _slower(change: MetricChange) -> str:
    reason = f"{change.match.label} is {100 * change.worsening:.1f}% slower in {change.metric}"
    if better_sign(change.metric) > 0:  # half the rate is twice the time
        reason += f", which fell to {1 / (1 + change.worsening):.3f} of the base's"
    return reason


def _uncertain(change: MetricChange, remedy: str) -> str:
    if change.estimate is None:
        return f"{change.match.label} has a {change.metric} of zero or less, which gives no ratio; try another --metric"
    worst_pct = 100 * math.expm1(min(change.log_worsening + change.estimate.margin, _LARGEST_LOG))
    cause = ", and the machine's speed changed" if change.estimate.is_widened_by_machine else ""
    return f"{change.match.label} could be up to {percent_text(worst_pct)} slower in {change.metric}{cause}; {remedy}"
