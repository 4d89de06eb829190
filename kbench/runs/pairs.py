"""Pairs of fresh processes, one for each of two commands, and the change that they show."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec

from kbench.compare.change import MetricChange, unpaired_change
from kbench.compare.matching import Match, Matching, StandIns, match_cases
from kbench.compare.verdict import paired
from kbench.results.cases import by_case, environment_of
from kbench.results.result import Result
from kbench.results.statistics import median
from kbench.runs.pair_ratio import log_ratio_by_turns, log_ratio_of_medians
from kbench.runs.process import Command, CommandFailedError
from kbench.runs.turns import naming_command, run_in_turns


@dataclass(frozen=True)
class Pairing:
    """How the two commands are run and matched."""

    takes_turns: bool | None = None  # None: if each command is a single program that measures in its own process
    pairs_in_order: bool = False


@dataclass
class Pairs:
    commands: tuple[Command, Command]
    pairing: Pairing = field(default_factory=Pairing)
    note: Callable[[str], None] = lambda message: None
    count: int = 0
    took_turns: bool | None = None  # None until the first pair has shown whether they can
    _sides: tuple[list[Result], list[Result]] = field(default_factory=lambda: ([], []))

    def add_two(self) -> None:
        """One pair in each order, so that drift favours neither command."""
        for order in random.sample(["AB", "BA"], 2):
            results = self._run_pair(order)
            for side, name in zip(self._sides, "AB", strict=True):
                side.extend(_of_pair(result, self.count) for result in results[name])
            self.count += 1

    def matching(self) -> Matching:
        base, new = (by_case(side) for side in self._sides)
        return match_cases(base, new, self._stand_ins())

    def unevenly_measured(self) -> list[Match]:
        """Cases that command B measured in fewer pairs than command A did."""
        return [match for match in self.matching().matches if len(match.new) < len(match.base)]

    def change(self, match: Match, metric: str, false_alarm_rate: float) -> MetricChange:
        """The estimator for these pairs."""
        new_runs = {_pair_of(run): run for run in match.new}
        runs = [
            (run, new_runs[_pair_of(run)])
            for run in match.base
            if _pair_of(run) in new_runs and metric in run.comparable_metrics
        ]
        if not runs or any(run.metrics[metric] <= 0 for pair in runs for run in pair):
            return replace(unpaired_change(match, metric, false_alarm_rate), estimate=None)
        log_ratio = log_ratio_by_turns if self.took_turns else log_ratio_of_medians
        estimate = paired([log_ratio(base, new, metric) for base, new in runs], false_alarm_rate)
        base_value = median([base.metrics[metric] for base, _ in runs])
        # The new value follows from the pairs' ratio, since separate medians would bring the drift back in.
        return MetricChange(match, metric, base_value, base_value * estimate.ratio, estimate, (len(runs), len(runs)))

    def _run_pair(self, order: str) -> dict[str, list[Result]]:
        commands = {name: self.commands["AB".index(name)] for name in order}
        if self.took_turns is None:
            return self._run_first_pair(commands)
        if self.took_turns:
            return run_in_turns(commands, any_process=bool(self.pairing.takes_turns))[0]
        return _one_at_a_time(commands)

    def _run_first_pair(self, commands: dict[str, Command]) -> dict[str, list[Result]]:
        self.took_turns = False
        if self.pairing.takes_turns is False:
            _one_at_a_time(commands)
        else:
            try:
                results, self.took_turns = run_in_turns(commands, any_process=bool(self.pairing.takes_turns))
            except CommandFailedError as error:
                if self.pairing.takes_turns or not error.was_beside_another:
                    raise
                _one_at_a_time(commands)
                self.note(f"beside the other, {error}; the commands now run one at a time")
            else:
                if self.took_turns:
                    return results
        # That was a warm-up: what does not take turns, such as a server's first request, may include filling caches.
        return _one_at_a_time(commands)

    def _stand_ins(self) -> StandIns:
        """Two lines that run one program may differ in a flag, and so in a parameter of their cases."""
        if self.pairing.pairs_in_order:
            return "any name"
        lines = [str(command.line) for command in self.commands]
        scripts = [re.findall(r"\S+\.(?:py|sh)\b", line) for line in lines]
        return "same name" if lines[0] != lines[1] and scripts[0] == scripts[1] else "none"


def _one_at_a_time(commands: dict[str, Command]) -> dict[str, list[Result]]:
    results = {}
    for name, command in commands.items():
        with naming_command(name):
            results[name] = command.run()
    return results


def _of_pair(result: Result, number: int) -> Result:
    """All that one run of a command measured counts as one process, which is named after its pair."""
    environment = msgspec.structs.replace(environment_of(result), process=f"pair {number}")
    return msgspec.structs.replace(result, environment=environment)


def _pair_of(run: Result) -> str:
    return environment_of(run).process
