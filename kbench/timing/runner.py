"""Calls a case: to warm it, to time it by the host's clock, or inside named ranges."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from kbench.errors import BadInputError
from kbench.timing.case import Case
from kbench.timing.devices.device import Device
from kbench.timing.first_call import finite_outputs
from kbench.timing.inputs import InputBackups, are_alike
from kbench.timing.native.survey import survey
from kbench.timing.native.watch import NativeWork
from kbench.timing.state import paused_gc
from kbench.timing.turns import give_way
from kbench.units import bytes_text

LONG_CALL_US = 500_000  # such a call is made as few times as can be

_REFILL_CACHE_US = 10_000  # at memory speed, time to replace any cache's content several times over
_NO_LEAD_IN_FROM_US = 200_000
_MOST_WAKE_UP_CALLS = 200
_SETTLING_PATIENCE = 3  # a call that sleeps uses next to none of its thread's time
_SURVEY_S = 0.03
_SURVEY_CALLS = 4
_SURVEY_RANGE = "kbench survey"


def cache_flusher(device: Device, flush_bytes: int) -> Callable[[], object]:
    """It reads, since written lines would be written back at the timed kernel's cost."""
    if flush_bytes > device.free_memory_bytes():
        raise BadInputError(f"a cache flush of {bytes_text(flush_bytes)} does not fit in free memory")
    return torch.ones(math.ceil(flush_bytes / 4), dtype=torch.float32, device=device.torch_device).sum


class Runner:
    """Calls are numbered, and call n gets input n of the rotation."""

    def __init__(
        self, case: Case, device: Device, flush: Callable[[], object] | None = None, backups: InputBackups | None = None
    ) -> None:
        self.case = case
        self.device = device
        self.native_work = NativeWork()
        self.call_us = 1.0  # elapsed for one call and its setup, as of the last warm()
        self.quickest_call_us = math.inf  # the least that it has been, which outside load does not raise
        self.last_finite_outputs: set[int] | None = None  # of a long call on the first input
        # Inputs that differ in size are timed in whole rotations, or the median would be that of the first few.
        self.period = 1 if are_alike(case.inputs) else len(case.inputs)
        self._flush = flush
        self._backups = backups

    def calling(self, case: Case) -> "Runner":
        """A runner of the same function in another form, such as eager calls where this one replays graphs."""
        runner = Runner(case, self.device, backups=self._backups)
        runner.native_work = self.native_work
        return runner

    @property
    def is_long(self) -> bool:
        return self.call_us >= LONG_CALL_US

    @property
    def has_untimed_steps(self) -> bool:
        return bool(self.case.setup or self._backups or self.case.referee)

    def warm(self, first: int, count: int) -> float:
        """Make calls `first` onwards, back to back. Returns the microseconds spent in the calls themselves."""
        fn, inputs, setup = self.case.fn, self.case.inputs, self.case.setup
        aside_ns = 0
        start_ns = time.perf_counter_ns()
        for number in range(first, first + count):
            if setup:
                aside_ns += self._time_aside_ns(setup)
            fn(*inputs[number % len(inputs)])
            if self._backups:
                aside_ns += self._time_aside_ns(self._backups.restore, number % len(inputs))
        self.device.synchronize()
        elapsed_ns = time.perf_counter_ns() - start_ns
        if self.case.referee:
            self.case.referee.after_untimed_calls()
        self.call_us = max(elapsed_ns / count / 1e3, 0.1)
        self.quickest_call_us = min(self.quickest_call_us, self.call_us)
        return (elapsed_ns - aside_ns) / 1e3

    def lead_in(self, first: int) -> None:
        """Make the calls that precede call `first`, so that it finds the caches as steady rotation leaves them."""
        wake_up_us = self.device.wake_up_us + give_way()
        if self.call_us < _NO_LEAD_IN_FROM_US:
            refill_calls = min(len(self.case.inputs), _REFILL_CACHE_US / self.call_us)
            wake_up_calls = min(wake_up_us / self.call_us, _MOST_WAKE_UP_CALLS)
            count = math.ceil(max(refill_calls, wake_up_calls))
            self.warm(first - count, count)

    def settle(self) -> None:
        """Make calls until a processor that has been running other code is back at its full speed for this one.

        It counts this thread's own time, since the processor makes no progress while another program has the core.
        """
        settling_us = self.device.settling_us
        if self.is_long or self.quickest_call_us >= settling_us:  # the lead-in is long enough
            return
        start_ns, give_up_ns = time.thread_time_ns(), time.perf_counter_ns() + _SETTLING_PATIENCE * 1e3 * settling_us
        while time.perf_counter_ns() < give_up_ns:
            left_us = settling_us - (time.thread_time_ns() - start_ns) / 1e3
            if left_us <= 0:
                break
            self.warm(0, math.ceil(min(left_us / self.call_us, _MOST_WAKE_UP_CALLS)))

    def find_native_work(self) -> float:
        """Survey a few calls, on every input if there is time. Returns the microseconds per call."""
        wanted = max(_SURVEY_CALLS, len(self.case.inputs))
        times_s: list[float] = []

        def make_calls() -> int:
            # The first call pays for instrumenting the code, so it does not use up the time.
            while len(times_s) < wanted and sum(times_s[1:]) < _SURVEY_S and sum(times_s) < LONG_CALL_US / 1e6:
                start_s = time.perf_counter()
                self.call_in_ranges(len(times_s), 1, _SURVEY_RANGE, flushes=False)
                times_s.append(time.perf_counter() - start_s)
            return len(times_s)

        if self.case.referee:  # on values that it has seen, a function may skip the work that timed calls will do
            self.case.referee.renew_inputs()
        self.native_work = survey(make_calls)
        if self.case.referee:
            self.case.referee.after_untimed_calls()
        return min(times_s) * 1e6

    def wall_times_us(self, first: int, count: int) -> list[float]:
        fn, inputs, clock_ns = self.case.fn, self.case.inputs, time.perf_counter_ns
        synchronize = self.device.synchronize if self.device.has_streams else None
        referee = self.case.referee
        times_us = []
        with paused_gc():
            for number in range(first, first + count):
                keeps_output = (referee and referee.before_call(number, first + count - number)) or self.is_long
                arguments = inputs[number % len(inputs)]
                self.prepare()
                start_ns = clock_ns()
                output = fn(*arguments)
                if not keeps_output:
                    output = None
                if synchronize:
                    synchronize()
                times_us.append((clock_ns() - start_ns) / 1e3)
                if referee:
                    referee.after_call(output, times_us[-1])
                self._finish(number, output)
                output = None
        return times_us

    def call_in_ranges(self, first: int, count: int, range_name: str, flushes: bool = True) -> None:
        fn, inputs = self.case.fn, self.case.inputs
        referee = None if range_name == _SURVEY_RANGE else self.case.referee
        with paused_gc():
            for number in range(first, first + count):
                keeps_output = (referee and referee.before_call(number, first + count - number)) or self.is_long
                arguments = inputs[number % len(inputs)]
                self.prepare(flushes)
                with self.device.call_range(range_name):
                    output = fn(*arguments)
                    if not keeps_output:
                        output = None
                self.device.synchronize()
                if referee:
                    referee.after_call(output, None)
                self._finish(number, output)
                output = None

    def prepare(self, flushes: bool = True) -> None:
        """The flush comes last, or setup would bring its data back into the cache."""
        if self.case.setup:
            self.case.setup()
        if self._flush and flushes:
            self._flush()
        if self.has_untimed_steps or self._flush:
            self.device.synchronize()

    def _finish(self, number: int, output: Any) -> None:
        """Inputs are restored after their call, so that rotation has taken them out of the cache by their next."""
        input_number = number % len(self.case.inputs)
        if output is not None and input_number == 0 and self.is_long:
            self.last_finite_outputs = finite_outputs(output)
        if self._backups:
            self._backups.restore(input_number)

    def _time_aside_ns(self, step: Callable[..., object], *arguments: object) -> int:
        self.device.synchronize()
        start_ns = time.perf_counter_ns()
        step(*arguments)
        self.device.synchronize()
        return time.perf_counter_ns() - start_ns
