"""`kbench doctor`."""

import contextlib
import importlib.metadata
from collections.abc import Sequence
from typing import Any

import click

from kbench.cli.output import Output, output_options
from kbench.cli.timing_options import device_option
from kbench.errors import KbenchError
from kbench.results.result import Result
from kbench.tables import table
from kbench.units import bytes_text, time_text

_PACKAGES = ("numba", "llvmlite", "triton", "fbgemm-gpu", "fbgemm-gpu-cpu")


@click.command()
@device_option
@output_options
def command(**given: Any) -> None:
    """Show the device and versions, then time kernels of known duration. Exits with 1 if they read wrongly."""
    output = Output.take_from(given)
    from kbench.timing.devices.choose import open_device
    from kbench.timing.selftest import TimerCheck, check_timer

    device = open_device(given["device"])
    environment = device.environment()
    versions = dict(environment.versions)
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cache = bytes_text(device.cache_bytes) if device.cache_bytes else "unknown"
    driver = f", driver {environment.driver}" if environment.driver else ""
    output.say(f"device    {device.name} ({environment.device_type}), cache {cache}{driver}")
    output.say(f"versions  {', '.join(f'{name} {version}' for name, version in versions.items())}\n")
    checks: list[TimerCheck] = []

    def measure() -> list[Result]:
        checks[:], results = check_timer(device)
        for result in results:
            result.warnings = [notice for notice in result.warnings if notice.code != "outside_kernels"]
        return results

    def details(_: Sequence[Result]) -> list[str]:
        rows = [
            {
                "check": check.name,
                "expected": f"{time_text(check.expected_us, 4)} ± {time_text(check.tolerance_us, 2)}",
                "read": "nothing" if check.read_us is None else time_text(check.read_us, 4),
                "verdict": "ok" if check.passed else "WRONG",
            }
            for check in checks
        ]
        return [table(rows, output.markdown)]

    output.deliver(measure, details)
    if not all(check.passed for check in checks):
        raise KbenchError("the timer cannot be trusted on this machine now; stop other work on the device, and retry")
    output.say("\nThe timer can be trusted on this machine.")
