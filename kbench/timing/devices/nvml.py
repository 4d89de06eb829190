"""Clocks, limits and load of an NVIDIA GPU. Each is None where the driver does not give it. It only reads."""

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

# Idling also lowers the clock, but is not a limit, and is left out.
_LIMITS = {
    pynvml.nvmlClocksThrottleReasonSwPowerCap: "its power cap",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "the power supply's brake",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "a hardware slowdown",
}


class Nvml:
    def __init__(self, uuid: str) -> None:
        """By UUID, since CUDA_VISIBLE_DEVICES renumbers devices for CUDA but not for NVML."""
        self._handle = _handle_of(uuid)

    def driver(self) -> str | None:
        return self._ask(lambda _: pynvml.nvmlSystemGetDriverVersion())

    def clock_mhz(self) -> int | None:
        return self._ask(lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM))

    def highest_clock_mhz(self) -> int | None:
        return self._ask(lambda handle: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM))

    def reports_limits(self) -> bool:
        return self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) is not None

    def utilisation_pct(self) -> int | None:
        return self._ask(lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)

    def active_limit(self) -> str | None:
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        return next((limit for flag, limit in _LIMITS.items() if reasons & flag), None)

    def _ask(self, query: Callable[[Any], Any]) -> Any:
        with contextlib.suppress(pynvml.NVMLError):
            return None if self._handle is None else query(self._handle)
        return None


def _handle_of(uuid: str) -> Any:
    """torch gives the UUID without its prefix. A MIG slice has no clocks or limits but those of its whole GPU."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        with contextlib.suppress(pynvml.NVMLError):
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}"))
    return None
