"""Takes samples in interleaved rounds until they are precise enough."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from kbench.results.statistics import MIN_SAMPLES_FOR_INTERVAL
from kbench.timing import calibration, inductor
from kbench.timing import turns as ab_turns
from kbench.timing.device import Device
from kbench.timing.recording import Block, Recording, record
from kbench.timing.runner import Runner
from kbench.timing.settings import Settings
from kbench.timing.tally import PRECISION_PCT, Tally

# A block is the calls that one case makes in its turn.
_BLOCK_US = 8_000
_ROTATING_BLOCK_US = 50_000  # rotating inputs need a long lead-in, which a longer turn repays
_ROTATING_BLOCK_CALLS = 34
_MOST_BLOCK_CALLS = 200
_LEAST_TURNS = 3
_GPU_TURNS_A_CAPTURE = 10
_NEGLIGIBLE_RECORDING_SHARE = 0.01
_TYPICAL_EVENT_COST_NS = 200


class Sampler:
    def __init__(self, runners: Sequence[Runner], device: Device, settings: Settings) -> None:
        self.tallies = {runner: Tally() for runner in runners}
        self.recordings: list[Recording] = []  # kept only for a trace
        self.captures = 0
        self.retries = 0
        self.throttling: str | None = None
        self.clocks_mhz: list[int] = []
        self.stopped_by = ""
        self._device = device
        self._settings = settings
        self._block_size = {runner: _block_size(runner) for runner in runners}
        self._has_fixed_turns = ab_turns.fixes_turns(max(runner.call_us for runner in runners), settings.iters)
        if self._has_fixed_turns:
            self._settings = replace(settings, iters=None)
            for runner in runners:
                runner.warm(0, self._block_size[runner])  # both sides need a sound time per call, for like blocks
                self._block_size[runner] = ab_turns.block_size(_block_size(runner))
        self._calibrator = Runner(calibration.calibration_case(), device)
        self._budget_s = settings.budget_ms / 1e3 * len(runners)

    @ab_turns.sampling_in_turns()
    def run(self) -> None:
        self._device.throttling()  # forgets what came before
        if not self._settings.profile:
            self._repeat(self._wall_turn, self._budget_s)
        elif self._device.is_asynchronous:
            # All wall times come first, because launches stay slower once the profiler has attached.
            self._repeat(self._wall_turn, self._budget_s / 2)
            self._repeat(self._gpu_capture, self._budget_s / 2)
        else:
            # Wall and kernel times alternate, so that a noisy neighbour slows both alike.
            self._repeat(self._cpu_turn, self._budget_s)

    def _repeat(self, step: Callable[[], None], budget_s: float) -> None:
        deadline_s = time.monotonic() + budget_s
        while True:
            start_s = time.monotonic()
            step()
            next_end_s = 2 * time.monotonic() - start_s
            if reason := self._reason_to_stop(out_of_time=next_end_s > deadline_s):
                self.stopped_by = reason
                return

    def _reason_to_stop(self, out_of_time: bool) -> str | None:
        counts = {runner: len(t.kernel_us if self.captures else t.wall_us) for runner, t in self.tallies.items()}
        if self._has_fixed_turns:
            is_done = all(count >= ab_turns.TURNS * self._block_size[runner] for runner, count in counts.items())
            return "fixed turns" if is_done else None
        if self._settings.iters:
            return "fixed count" if min(counts.values()) >= self._settings.iters else None
        if all(
            count >= max(_LEAST_TURNS * self._block_size[runner], len(runner.case.inputs))
            for runner, count in counts.items()
        ) and all(tally.is_precise() for tally in self.tallies.values()):
            return f"within {PRECISION_PCT:g}%"
        return "time budget" if out_of_time and min(counts.values()) >= MIN_SAMPLES_FOR_INTERVAL else None

    def _blocks(self, done: Callable[[Tally], list[float]], turns: int = 1) -> list[Block]:
        """The next blocks of each case in turn, after the samples that are `done`."""
        blocks = []
        for turn in range(turns):
            for runner, tally in self.tallies.items():
                size = self._block_size[runner]
                first = len(done(tally)) + turn * size
                if self._settings.iters:
                    size = min(size, self._settings.iters - first)
                if size > 0:
                    blocks.append(Block(runner, first, size))
        return blocks

    def _wall_turn(self) -> None:
        for runner, first, size, _ in self._blocks(lambda tally: tally.wall_us):
            runner.lead_in(first)
            self.tallies[runner].wall_us += runner.wall_times_us(first, size)
        # Asked straight after work: an idle GPU shows no limit and a low clock.
        self.throttling = self._device.throttling() or self.throttling
        if clock_mhz := self._device.clock_mhz():
            self.clocks_mhz.append(clock_mhz)

    def _gpu_capture(self) -> None:
        longest_turn_us = max(runner.call_us * size for runner, size in self._block_size.items())
        turns = max(_LEAST_TURNS, min(_GPU_TURNS_A_CAPTURE, round(self._budget_s * 1e6 / longest_turn_us)))
        self._keep(self._record(self._blocks(lambda tally: tally.kernel_us, turns)), event_cost_ns=None)

    def _cpu_turn(self) -> None:
        self._wall_turn()
        blocks = [
            *self._blocks(lambda tally: tally.kernel_us),
            Block(self._calibrator, 0, calibration.CALLS, calibration.RANGE_NAME),
        ]
        self._calibrator.warm(0, 2)
        self._calibrator.lead_in(0)
        calibration_wall_us = self._calibrator.wall_times_us(0, calibration.CALLS)
        recording = self._record(blocks)
        if self.captures == 1 and self._recording_cost_matters(recording):
            # The first capture takes fresh memory for its events, and the page faults can triple their cost.
            recording = self._record(blocks)
        calibration_calls = recording.calls.pop(self._calibrator)
        self._keep(recording, calibration.event_cost_ns(calibration_wall_us, calibration_calls))

    def _recording_cost_matters(self, recording: Recording) -> bool:
        return any(
            sum(calls[0].nested_counts) * _TYPICAL_EVENT_COST_NS > _NEGLIGIBLE_RECORDING_SHARE * calls[0].busy_ns
            for runner, calls in recording.calls.items()
            if runner is not self._calibrator
        )

    def _record(self, blocks: Sequence[Block]) -> Recording:
        recording = record(self._device, blocks)
        self.captures += 1 + recording.retries
        self.retries += recording.retries
        return recording

    def _keep(self, recording: Recording, event_cost_ns: float | None) -> None:
        for runner, calls in recording.calls.items():
            tally = self.tallies[runner]
            if not tally.kernel_us and not self._device.is_asynchronous:
                tally.has_hidden_kernels = inductor.may_hide_kernels(recording.trace, calls)
            tally.add_calls(calls, event_cost_ns)
        if self._settings.trace is not None:
            self.recordings.append(recording)


def _block_size(runner: Runner) -> int:
    start_s = time.perf_counter()
    runner.prepare()
    cost_us = runner.call_us + (time.perf_counter() - start_s) * 1e6
    rotation = min(len(runner.case.inputs), _ROTATING_BLOCK_CALLS, _ROTATING_BLOCK_US / cost_us)
    calls = max(_BLOCK_US / cost_us, rotation, 2)
    return min(math.ceil(calls), _MOST_BLOCK_CALLS)
