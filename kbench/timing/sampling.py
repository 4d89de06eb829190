"""Takes samples in interleaved turns until they are precise enough."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from kbench.results.statistics import MIN_SAMPLES_FOR_INTERVAL
from kbench.timing import turns as ab_turns
from kbench.timing.calibration import Calibration
from kbench.timing.devices.device import Device
from kbench.timing.native.watch import NativeWork
from kbench.timing.reading import Reading, read
from kbench.timing.recording import Block, Recording, record
from kbench.timing.runner import Runner
from kbench.timing.settings import Settings
from kbench.timing.tally import Tally
from kbench.timing.threads import unrelated_threads
from kbench.timing.throttle import ThrottleWatch
from kbench.trace.attribute import Call
from kbench.units import percent_text

PRECISE_PCT = 1.0
USABLE_PCT = 5.0  # while an interval is wider, sampling goes on past the budget
_MOST_BUDGETS = 4

# A block is the calls that one case makes in its turn.
_BLOCK_US = 8_000
_ROTATING_BLOCK_US = 50_000  # rotating inputs need a long lead-in, which a longer turn repays
_ROTATING_BLOCK_CALLS = 34
_MOST_BLOCK_CALLS = 200
_LEAST_TURNS = 3
_MOST_TURNS_PER_CAPTURE = 10

# Reading an event takes many times as long as running a small operator. A call with more events than this is
# profiled only until it has given the second number of events, and after that is timed by the clock alone.
_HEAVY_CALL_EVENTS = 10_000
_HEAVY_CASE_EVENTS = 60_000


class Sampler:
    def __init__(self, runners: Sequence[Runner], device: Device, settings: Settings) -> None:
        self.tallies = {runner: Tally() for runner in runners}
        self.recordings: list[Recording[dict[Runner, list[Call]]]] = []  # kept only for a trace
        self.captures = 0
        self.retries = 0
        self.stopped_by = ""
        self.ignored_threads: set[int | str] = set()
        self._device = device
        self._settings = settings
        self._block_size = {runner: _block_size(runner) for runner in runners}
        self._has_fixed_turns = ab_turns.fixes_turns(max(runner.call_us for runner in runners), settings.iters)
        if self._has_fixed_turns:
            self._settings = replace(settings, iters=None)
            for runner in runners:
                runner.warm(0, self._block_size[runner])  # both sides need a sound time per call, for like blocks
                self._block_size[runner] = ab_turns.block_size(_block_size(runner))
                self.tallies[runner].short_blocks = ab_turns.PROFILED_BLOCKS
        self.throttle = ThrottleWatch(device, may_retake=not self._has_fixed_turns)  # both sides need equal turns
        self._budget_s = settings.budget_ms / 1e3 * len(runners)
        self._native_names = NativeWork.joined(runner.native_work for runner in runners).event_names
        self._calibration: Calibration | None = None
        self._captures_at_last_wall_turn = -1
        self._final_counts: dict[Runner, int] = {}  # once it is known how many samples each case is to have

    @ab_turns.sampling_in_turns()
    def run(self) -> None:
        if self._settings.profile and self._device.runs_kernels_on_host:
            self._calibration = Calibration(self._device, with_native_calls=bool(self._native_names))
            self.ignored_threads = unrelated_threads(self._device, list(self.tallies))
        self._device.throttling()  # forgets what came before
        if not self._settings.profile:
            self._repeat(self._wall_turn, self._budget_s)
        elif self._device.profiler_slows_later_calls:
            self._repeat(self._wall_turn, self._budget_s / 2)
            self._repeat(self._profiled_turns, self._budget_s / 2)
        else:
            self._repeat(self._alternating_turn, self._budget_s)

    def reading(self, runner: Runner) -> Reading:
        return read(self.tallies[runner], self._device.runs_kernels_on_host)

    def _repeat(self, step: Callable[[], None], budget_s: float) -> None:
        start_s = time.monotonic()
        self.stopped_by = ""
        self._final_counts = dict.fromkeys(self.tallies, self._settings.iters) if self._settings.iters else {}
        try:
            while not self.stopped_by:
                step_start_s = time.monotonic()
                step()
                next_end_s = 2 * time.monotonic() - step_start_s - start_s
                self.stopped_by = self._reason_to_stop(next_end_s, budget_s)
            if not self._settings.iters:
                self._finish_rotations(step)
        finally:
            if time.monotonic() - start_s > budget_s / 2 or any(runner.period > 1 for runner in self.tallies):
                _show_progress("")

    def _finish_rotations(self, step: Callable[[], None]) -> None:
        for runner in self.tallies:
            self._final_counts[runner] = math.ceil(self._sample_count(runner) / runner.period) * runner.period
        while left := sum(count - self._sample_count(runner) for runner, count in self._final_counts.items()):
            _show_progress(f"{left:,} calls to go until every input has been timed equally often")
            step()
        for runner, tally in self.tallies.items():
            if runner.period > 1 and len(tally.wall_us) >= runner.period:
                del tally.wall_us[len(tally.wall_us) // runner.period * runner.period :]

    def _reason_to_stop(self, next_end_s: float, budget_s: float) -> str:
        """Empty if there is none. `next_end_s` is the time that will have gone after one more step."""
        counts = {runner: self._sample_count(runner) for runner in self.tallies}
        if self._has_fixed_turns:
            blocks = ab_turns.PROFILED_BLOCKS if self.captures else ab_turns.WALL_BLOCKS
            is_done = all(count >= blocks * self._block_size[runner] for runner, count in counts.items())
            return "fixed turns" if is_done else ""
        if self._settings.iters:
            return "fixed count" if min(counts.values()) >= self._settings.iters else ""
        if min(counts.values()) < MIN_SAMPLES_FOR_INTERVAL:
            return ""
        widest_pct = max(self.reading(runner).interval_pct or 0.0 for runner in self.tallies)
        has_turns_enough = all(
            count >= max(_LEAST_TURNS * self._block_size[runner], len(runner.case.inputs))
            for runner, count in counts.items()
        )
        if has_turns_enough and widest_pct <= PRECISE_PCT:
            return f"within {PRECISE_PCT:g}%"
        if next_end_s <= budget_s:
            return ""
        if widest_pct <= USABLE_PCT or next_end_s > _MOST_BUDGETS * budget_s:
            return "time budget"
        _show_progress(f"the median is known only to {percent_text(widest_pct)} after {min(counts.values()):,} calls")
        return ""

    def _sample_count(self, runner: Runner) -> int:
        tally = self.tallies[runner]
        if self.captures and self._is_still_profiled(runner):
            return len(tally.profiled)
        return len(tally.wall_us)

    def _is_still_profiled(self, runner: Runner) -> bool:
        tally = self.tallies[runner]
        is_heavy = tally.events_per_call > _HEAVY_CALL_EVENTS
        return not is_heavy or tally.events_per_call * (len(tally.profiled) + 1) <= _HEAVY_CASE_EVENTS

    def _is_timed_under_the_profiler(self, runner: Runner) -> bool:
        """Recording adds next to nothing to a long call, so one call can give both of its times."""
        is_profiled = self._calibration is not None and self._is_still_profiled(runner)
        return is_profiled and runner.is_long and not self._settings.iters

    def _block(self, runner: Runner, first: int, size: int) -> list[Block]:
        if runner in self._final_counts:
            size = min(size, self._final_counts[runner] - first)
        return [Block(runner, first, size)] if size > 0 else []

    def _wall_turn(self) -> None:
        # With no capture and no other case between them, one block leads straight into the next.
        is_alone = len(self.tallies) == 1 and not self._has_fixed_turns
        is_unbroken = is_alone and self.captures == self._captures_at_last_wall_turn
        follows_other_code = not (is_unbroken or self._has_fixed_turns or (is_alone and not self.captures))
        self._captures_at_last_wall_turn = self.captures
        for runner, tally in self.tallies.items():
            if not self._is_timed_under_the_profiler(runner):
                for block in self._block(runner, len(tally.wall_us), self._block_size[runner]):
                    if follows_other_code:
                        runner.settle()
                    if not is_unbroken or runner.call_us < _BLOCK_US:
                        runner.lead_in(block.first)
                    take = functools.partial(runner.wall_times_us, block.first, block.size)
                    lead_in = functools.partial(runner.lead_in, block.first)
                    with self._beside_yardsticks([runner]):
                        tally.wall_us += self.throttle.wall_samples(take, lead_in)

    @contextlib.contextmanager
    def _beside_yardsticks(self, runners: Iterable[Runner]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for runner in runners if self._device.runs_kernels_on_host else ():
                stack.enter_context(self.tallies[runner].yardsticks.beside_calls(runner.call_us))
            yield

    def _profiled_turns(self) -> None:
        """Several turns share a capture, since a GPU's profiler loses more records with each one."""
        longest_turn_us = max(runner.call_us * size for runner, size in self._block_size.items())
        turns = max(_LEAST_TURNS, min(_MOST_TURNS_PER_CAPTURE, round(self._budget_s * 1e6 / longest_turn_us)))
        blocks = [
            block
            for turn in range(turns)
            for runner, size in self._block_size.items()
            for block in self._block(runner, len(self.tallies[runner].profiled) + turn * size, size)
        ]
        for runner, calls in self._record(blocks).calls.items():
            self.tallies[runner].add_calls(calls)

    def _alternating_turn(self) -> None:
        """Wall and kernel times alternate, so that a noisy neighbour slows both alike."""
        assert self._calibration
        for _ in range(ab_turns.WALL_BLOCKS // ab_turns.PROFILED_BLOCKS if self._has_fixed_turns else 1):
            self._wall_turn()
        blocks = []
        for runner in filter(self._is_still_profiled, self.tallies):
            tally = self.tallies[runner]
            may_be_heavy = runner.call_us > _BLOCK_US and not 0 < tally.events_per_call <= _HEAVY_CALL_EVENTS
            blocks += self._block(runner, len(tally.profiled), 1 if may_be_heavy else self._block_size[runner])
        if not blocks:
            return
        with self._beside_yardsticks(filter(self._is_timed_under_the_profiler, self.tallies)):
            recording = self._record(blocks + self._calibration.blocks())
        costs = self._calibration.take_costs(recording.calls, recording.trace)
        cost_of = costs.in_trace(recording.trace, self._native_names)
        for runner, calls in recording.calls.items():
            tally, call_costs = self.tallies[runner], [cost_of(call) for call in calls]
            gives_wall_time = self._is_timed_under_the_profiler(runner)
            tally.add_calls(calls, call_costs)
            tally.event_cost_ns, tally.events_per_call = costs.event_ns, max(cost.events for cost in call_costs)
            if gives_wall_time:
                tally.wall_us += [(call.duration_ns - call.cost_ns) / 1e3 for call in tally.profiled[-len(calls) :]]

    def _record(self, blocks: Sequence[Block]) -> Recording[dict[Runner, list[Call]]]:
        way_out, after_block = f"pass {self._settings.option('profile')}", self.throttle.after_profiled_block
        recording = self.throttle.kernel_samples(
            lambda: record(self._device, blocks, way_out, self.ignored_threads, after_block=after_block)
        )
        self.captures += 1 + recording.retries
        self.retries += recording.retries
        if self._settings.trace is not None:
            self.recordings.append(recording)
        return recording


def _block_size(runner: Runner) -> int:
    if runner.is_long:
        return 1
    start_s = time.perf_counter()
    runner.prepare()
    cost_us = runner.call_us + (time.perf_counter() - start_s) * 1e6
    cost_us += runner.case.referee.cost_us if runner.case.referee else 0
    rotation = min(len(runner.case.inputs), _ROTATING_BLOCK_CALLS, _ROTATING_BLOCK_US / cost_us)
    calls = max(_BLOCK_US / cost_us, rotation, 2)
    return min(math.ceil(calls), _MOST_BLOCK_CALLS)


def _show_progress(text: str) -> None:
    """One line that rewrites itself, on a terminal only."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{text and 'still sampling: '}{text}", end="", file=sys.stderr, flush=True)
