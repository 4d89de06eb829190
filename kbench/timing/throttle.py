"""Takes samples again if the device throttled while they were taken, and keeps the clocks that the others met."""

import time
from collections.abc import Callable
from typing import Any

from kbench.results.statistics import median
from kbench.timing.devices.device import Device

# Each retake waits longer for the device to recover. After the last, throttling is this workload's normal state.
_PAUSES_S = (0.05, 0.1, 0.2, 0.4)
_FULL_SPEED_SHARE = 0.95  # of the highest clock. A limit that leaves more than this costs too little to wait for.


class ThrottleWatch:
    def __init__(self, device: Device, may_retake: bool) -> None:
        self.cause: str | None = None  # what held back samples that were kept
        self._device = device
        self._pauses_s: tuple[float, ...] = _PAUSES_S if may_retake and device.recovers_from_throttling else ()
        self._retakes = 0
        self._readings: list[tuple[str | None, int | None]] = []
        self._wall_clocks_mhz: list[int] = []
        self._kernel_clocks_mhz: list[int] = []

    def after_profiled_block(self) -> None:
        """A CPU counts its throttling, so there the next wall turn finds it, and captures stay undisturbed."""
        if self._device.recovers_from_throttling:
            self._read()

    def _read(self) -> None:
        """Call it straight after work: an idle GPU shows no limit and a low clock."""
        self._readings.append((self._device.throttling(), self._device.clock_mhz()))

    def wall_samples[Samples](self, take: Callable[[], Samples], lead_in: Callable[[], object]) -> Samples:
        """`lead_in` brings the device back to its working state after a pause."""

        def take_and_read() -> Samples:
            samples = take()
            self._read()
            return samples

        return self._unthrottled(take_and_read, lead_in, self._wall_clocks_mhz)

    def kernel_samples[Samples](self, capture: Callable[[], Samples]) -> Samples:
        """`capture` leads in by itself, and calls `after_profiled_block`, since the GPU idles while it ends."""
        return self._unthrottled(capture, lambda: None, self._kernel_clocks_mhz)

    def method_fields(self) -> dict[str, Any]:
        clocks_mhz = self._kernel_clocks_mhz or self._wall_clocks_mhz
        return {
            "clock_mhz": median(clocks_mhz) if clocks_mhz else None,
            "lowest_clock_mhz": min(clocks_mhz, default=None),
            "wall_clock_mhz": median(self._wall_clocks_mhz) if self._wall_clocks_mhz else None,
            "throttled_retakes": self._retakes or None,
        }

    def _unthrottled[Samples](
        self, take: Callable[[], Samples], lead_in: Callable[[], object], kept_clocks_mhz: list[int]
    ) -> Samples:
        for pause_s in (*self._pauses_s, None):
            self._readings = []
            samples = take()
            is_slowed = any(cause and self._is_slow(clock_mhz) for cause, clock_mhz in self._readings)
            if not is_slowed or pause_s is None:
                break
            time.sleep(pause_s)
            self._retakes += 1
            lead_in()
        if is_slowed:
            self._pauses_s = ()
        self.cause = next((cause for cause, _ in self._readings if cause), self.cause)
        kept_clocks_mhz += [clock_mhz for _, clock_mhz in self._readings if clock_mhz]
        return samples

    def _is_slow(self, clock_mhz: int | None) -> bool:
        highest_mhz = self._device.highest_clock_mhz()
        return not (clock_mhz and highest_mhz) or clock_mhz < _FULL_SPEED_SHARE * highest_mhz
