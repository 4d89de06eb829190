"""Tells the threads that work for a call from those that only run beside it."""

import threading
import time
from collections.abc import Sequence

from kbench.timing import profiler
from kbench.timing.devices.device import Device
from kbench.timing.native.watch import NativeWork, watching
from kbench.timing.runner import Runner
from kbench.trace.read import parse_trace

_LEAST_IDLE_S, _MOST_IDLE_S = 0.02, 0.5


def unrelated_threads(device: Device, runners: Sequence[Runner]) -> set[int | str]:
    """Those that run kernels while no call is under way, such as a data loader's."""
    native_work = NativeWork.joined(runner.native_work for runner in runners)
    if not native_work.uses_other_threads:
        return set()
    # A thread that is busy during most calls is busy at some point in a few calls' time.
    idle_s = min(max(_LEAST_IDLE_S, 3 * max(runner.call_us for runner in runners) / 1e6), _MOST_IDLE_S)
    with watching(native_work):
        content = profiler.capture(device, lambda: time.sleep(idle_s), all_threads=True)
    return {event.tid for event in parse_trace(content, "Kineto's capture").host_ranges} - {threading.get_native_id()}
