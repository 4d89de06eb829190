"""Watches a candidate's timed calls.

They come in rounds. Before a round, each of its argument tuples gets new values. The calls then run back to back, as
in a plain measurement, and afterwards one of them, picked at random, is checked against the reference.
"""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from kbench.families.check.rehearsal import Rehearsal
from kbench.families.check.steps import Step
from kbench.families.check.trials import Trials, blaming_candidate
from kbench.families.check.values import Named, private_random, reseed
from kbench.families.family import CandidateError, Declined
from kbench.timing.case import Arguments

_LEAST_ROUNDS = 3


class DisqualifiedError(Exception):
    """Ends a measurement, which then starts again without this candidate."""

    def __init__(self, audit: "Audit", cause: Exception) -> None:
        super().__init__(f"while it was timed, {'it declined: ' if isinstance(cause, Declined) else ''}{cause}")
        self.audit = audit


class Audit:
    """The timer's Referee. The reference has one too, so that all rows are timed alike."""

    def __init__(self, step: Step, trials: Trials, rehearsal: Rehearsal, cost_us: float, is_reference: bool) -> None:
        self.cost_us, self.is_reference = cost_us, is_reference
        self.checked_count = 0
        self._rehearsal = rehearsal
        self._first_calls_left = self._start_cpu_ns = 0
        self._step, self._judge, self._rotation, self._seal = step, trials.judge, trials.rotation, trials.seal
        self._round_size = self._position = self._picked_position = self._picked_slot = 0
        self._original: Arguments = ()
        self._actual: Named = {}
        self._wall_us_by_position: defaultdict[int, list[float]] = defaultdict(list)
        self._forward_us: list[float] = []
        self._profiled_forward_us: list[float] = []

    def guarded(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, whose failure is this row's alone."""

        def call(*arguments: Any) -> Any:
            try:
                output = fn(*arguments)
            except (Exception, SystemExit):
                with self._disqualifying(), blaming_candidate():
                    raise
            if self._first_calls_left:  # the timer makes one on each input, and tells no referee
                self._first_calls_left -= 1
                self._verify_seal()
            return output

        return call

    def renew_inputs(self) -> None:
        reseed()
        for slot, draw in enumerate(self._rotation.draws):
            self._rotation.fill(slot, draw())

    def before_call(self, number: int, calls_left: int) -> bool:
        self._first_calls_left = 0
        if self._position == self._round_size:
            self._begin_round(number, min(calls_left, len(self._rotation.slots)))
        self._rotation.next_slot = number % len(self._rotation.slots)
        self._start_cpu_ns = time.process_time_ns()
        return self._position == self._picked_position

    def after_call(self, output: Any, wall_us: float | None) -> None:
        if wall_us is not None:
            cpu_us = (time.process_time_ns() - self._start_cpu_ns) / 1e3  # leaves out other programs' time slices
            self._wall_us_by_position[self._position].append(min(wall_us, cpu_us))
        if self._step.forward_us is not None:
            (self._profiled_forward_us if wall_us is None else self._forward_us).append(self._step.forward_us)
        if self._position == self._picked_position:
            with self._disqualifying(), blaming_candidate():
                self._actual = self._judge.observe(self._step, output, self._rotation.slots[self._picked_slot])
        self._position += 1
        if self._position == self._round_size:
            self._end_round()

    def after_untimed_calls(self) -> None:
        self._first_calls_left = 0
        self._verify_seal()

    def restart(self) -> None:
        self._round_size = self._position = self.checked_count = 0
        self._first_calls_left = len(self._rotation.slots)
        self._wall_us_by_position.clear()
        self._forward_us, self._profiled_forward_us = [], []

    def forward_us(self) -> float | None:
        """The wall time of the forward pass before a backward one. Long calls are made only under the profiler."""
        times_us = self._forward_us or self._profiled_forward_us
        return statistics.median(times_us) if times_us else None

    def mean_and_median_us(self) -> tuple[float, float] | None:
        """Over the places in a round. Outside load only lengthens calls, so each place's quickest one stands for it."""
        by_place = self._wall_us_by_position.values()
        usual_us = [min(times_us) for times_us in by_place if len(times_us) >= _LEAST_ROUNDS]
        return (statistics.fmean(usual_us), statistics.median_low(usual_us)) if usual_us else None

    def _verify_seal(self) -> None:
        with self._disqualifying():
            self._seal.verify()

    def _begin_round(self, first: int, size: int) -> None:
        self._round_size, self._position, self._picked_position = size, 0, private_random.randrange(size)
        reseed()
        unpicked = []
        for position in range(size):
            slot = (first + position) % len(self._rotation.slots)
            arguments = self._rotation.draws[slot]()
            self._rotation.fill(slot, arguments)
            if position == self._picked_position:
                self._picked_slot, self._original = slot, arguments
            else:
                unpicked.append(self._rotation.slots[slot])
        self._rehearsal.run(unpicked)

    def _end_round(self) -> None:
        actual, original = self._actual, self._original
        self._actual, self._original = {}, ()
        with self._disqualifying():
            self._seal.verify()
            if not self.is_reference:
                self._judge.check_inputs_kept(self._rotation.slots[self._picked_slot], original)
                self._judge.error_of(actual, self._judge.oracle.outputs(original), original)
                self.checked_count += 1

    @contextlib.contextmanager
    def _disqualifying(self) -> Iterator[None]:
        try:
            yield
        except (CandidateError, Declined) as error:
            raise DisqualifiedError(self, error) from error
