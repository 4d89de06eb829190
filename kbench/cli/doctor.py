"""`kbench doctor`."""

import contextlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click

from kbench.cli.command_trials import CommandTrial, try_commands, without_paths
from kbench.cli.output import Output, output_options, prints_to_stderr
from kbench.cli.timing_options import device_option
from kbench.cli.tiny_cases import tiny_cases
from kbench.errors import KbenchError, describe
from kbench.report.results import render
from kbench.results.result import Result
from kbench.tables import table
from kbench.units import bytes_text, time_text

if TYPE_CHECKING:
    from kbench.timing.cross_check import CrossCheck
    from kbench.timing.devices.device import Device
    from kbench.timing.selftest import TimerCheck

_PACKAGES = ("numba", "llvmlite", "triton", "fbgemm-gpu", "fbgemm-gpu-cpu")


@dataclass
class Examination:
    device: dict[str, Any]
    versions: dict[str, str]
    timer_checks: "list[TimerCheck]" = field(default_factory=list)
    cross_checks: "list[CrossCheck]" = field(default_factory=list)
    commands: list[CommandTrial] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # of checks that could not be made

    def problem(self) -> str | None:
        if self.errors:
            return f"the timer could not be tested: {self.errors[0]}"
        disagrees = any(not check.agrees and not check.error for check in self.cross_checks)
        if disagrees or not all(check.passed for check in self.timer_checks):
            return "the timer cannot be trusted on this machine now; stop other work on the device, and retry"
        if failed := [trial.line.split()[0] for trial in self.commands if trial.verdict == "FAILED"]:
            return f"the timer reads rightly, but these commands failed: {', '.join(failed)}"
        return None

    def as_json(self) -> dict[str, Any]:
        timer_checks = [{**vars(check), "passed": check.passed} for check in self.timer_checks]
        return {**vars(self), "timer_checks": timer_checks, "problem": self.problem()}


@click.command()
@device_option
@click.option("--commands/--no-commands", default=None, help="Run a tiny case of each command.  [default: on a GPU]")
@output_options
def command(**options: Any) -> None:
    """Show the device and versions, then time kernels of known duration. Exits with 1 if they read wrongly."""
    output = Output.parse(options)
    from kbench.timing.cross_check import cross_check
    from kbench.timing.devices.choose import open_device
    from kbench.timing.selftest import check_timer

    device = open_device(options["device"])
    found = Examination(_facts_of(device), _versions(device))
    output.say(_heading(found))
    results: list[Result] = []
    found.timer_checks = _checks_of(check_timer, device, results, found.errors)
    found.cross_checks = _checks_of(cross_check, device, results, found.errors)
    if options["commands"] or (options["commands"] is None and device.has_streams):
        found.commands = try_commands(tiny_cases(), str(device.torch_device))
    for result in results:  # a spin behind a delay is launch-bound on purpose
        result.warnings = [notice for notice in result.warnings if notice.code != "outside_kernels"]
    sections = [render(results, output.markdown)] if results else []
    output.publish(results, sections + _sections(found, output.markdown), more_json={"doctor": found.as_json()})
    if problem := found.problem():
        raise KbenchError(problem)
    output.say("\nThe timer can be trusted on this machine.")


def _checks_of[Check](
    run: "Callable[[Device], tuple[list[Check], list[Result]]]",
    device: "Device",
    results: list[Result],
    errors: list[str],
) -> list[Check]:
    """Adds to `results` or to `errors`: a broken machine is the one whose report is needed."""
    try:
        with prints_to_stderr():
            checks, own_results = run(device)
    except RuntimeError as error:
        errors.append(without_paths(describe(error)))
        return []
    results += own_results
    return checks


def _facts_of(device: "Device") -> dict[str, Any]:
    return {
        "name": device.name,
        "type": device.kind,
        "driver": device.driver(),
        "cache_bytes": device.cache_bytes,
        "highest_clock_mhz": device.highest_clock_mhz(),
    }


def _versions(device: "Device") -> dict[str, str]:
    versions = dict(device.environment().versions)
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _heading(found: Examination) -> str:
    device = found.device
    cache = bytes_text(device["cache_bytes"]) if device["cache_bytes"] else "unknown"
    driver = f", driver {device['driver']}" if device["driver"] else ""
    versions = ", ".join(f"{name} {version}" for name, version in found.versions.items())
    return f"device    {device['name']} ({device['type']}), cache {cache}{driver}\nversions  {versions}\n"


def _sections(found: Examination, markdown: bool) -> list[str]:
    timer_rows = [
        {
            "check": check.name,
            "expected": f"{time_text(check.expected_us, 4)} ± {time_text(check.tolerance_us, 2)}",
            "read": _reading_text(check.read_us),
            "verdict": "ok" if check.passed else "WRONG",
        }
        for check in found.timer_checks
    ]
    clock_rows = [
        {
            "kernel": check.kernel,
            "Kineto": _reading_text(check.kineto_us),
            "other clock": check.clock,
            "read": _reading_text(check.clock_us),
            "verdict": check.error or ("ok" if check.agrees else "DIFFERS"),
        }
        for check in found.cross_checks
    ]
    command_rows = [{"command": trial.line.split()[0], "verdict": trial.verdict} for trial in found.commands]
    details = [f"kbench {trial.line}: {trial.detail}" for trial in found.commands if trial.detail]
    return [table(rows, markdown) for rows in (timer_rows, clock_rows, command_rows) if rows] + details


def _reading_text(time_us: float | None) -> str:
    return "nothing" if time_us is None else time_text(time_us, 4)
