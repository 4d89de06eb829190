"""GPU utilisation over a stretch of time."""

import contextlib
import threading
from collections.abc import Iterator
from statistics import fmean

from kbench.results.result import Notice, Result
from kbench.timing.devices.device import Device

_PERIOD_S = 0.1
_TRUSTED_READINGS = 10  # a reading looks back by up to a second


@contextlib.contextmanager
def sampling_utilisation(device: Device) -> Iterator[list[float | None]]:
    """Collects NVML's readings during the block. A reading describes the past, so the first waits one period."""
    readings: list[float | None] = []
    stop = threading.Event()
    if device.runs_kernels_on_host:
        yield readings
        return

    def poll() -> None:
        while not stop.wait(_PERIOD_S):
            readings.append(device.utilisation_pct())

    thread = threading.Thread(target=poll, name="utilisation", daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()


def add_utilisation(result: Result, device: Device, readings: list[float | None]) -> None:
    known = [reading for reading in readings if reading is not None]
    if known:
        result.metrics["gpu_utilisation_pct"] = fmean(known)
        result.samples["gpu_utilisation_pct"] = known
    if readings and not known:
        result.warnings.append(Notice("no_utilisation", "NVML gives no utilisation for this GPU"))
    elif device.has_streams and len(known) < _TRUSTED_READINGS:
        effect = "partly describes the warmup" if known else "is left out"
        message = f"the run was shorter than NVML's window of up to 1 s, so GPU utilisation {effect}; run for longer"
        result.warnings.append(Notice("short_run", message))
