import json
import sys
from pathlib import Path

import click
import pytest

from kbench.cli import command_trials, doctor
from kbench.cli.root import COMMANDS, root
from kbench.cli.tiny_cases import TINY_CASES, TinyCase
from kbench.errors import KbenchError
from kbench.results.files import read_results
from kbench.results.result import Result
from kbench.timing import cross_check, selftest


def takes_a_device(command):
    if isinstance(command, click.Group):
        return any(takes_a_device(command.get_command(None, name)) for name in command.list_commands(None))
    return any("--device" in parameter.opts for parameter in command.params)


def test_every_command_that_takes_a_device_has_a_tiny_case():
    on_a_device = {name for name in COMMANDS if takes_a_device(root.get_command(None, name))}
    assert on_a_device - {case.command for case in TINY_CASES} == {"doctor"}


@pytest.fixture
def right_timer(monkeypatch):
    check = selftest.TimerCheck("a kernel", 25, 25.1, 1)
    monkeypatch.setattr(
        selftest, "check_timer", lambda _: ([check], [Result(name="spin", metrics={"wall_time_us": 1})])
    )


def test_a_failing_command_fails_the_doctor_and_the_others_still_run(cli, right_timer, monkeypatch):
    cases = [
        TinyCase(f"trace {Path.cwd()}/absent.json"),
        TinyCase("bisect --help"),
        TinyCase("serve", needs=("absent",)),
    ]
    monkeypatch.setattr(doctor, "tiny_cases", lambda: cases)
    assert "these commands failed: trace" in cli("doctor --device cpu --commands --json report.json", status=1).err
    trials = json.loads(Path("report.json").read_text())["doctor"]["commands"]
    assert [trial["verdict"] for trial in trials] == ["FAILED", "loads", "skipped"]
    assert ".../absent.json" in trials[0]["detail"]
    assert [result.name for result in read_results("report.json")] == ["spin"]


@pytest.mark.parametrize(("fields", "status"), [({"agrees": True}, 0), ({"error": "no compiler"}, 0), ({}, 1)])
def test_only_a_clock_that_differs_discredits_the_timer(cli, right_timer, monkeypatch, fields, status):
    check = cross_check.CrossCheck(kernel="spin", clock="do_bench", kineto_us=25, clock_us=50, **fields)
    monkeypatch.setattr(cross_check, "cross_check", lambda _: ([check], []))
    output = cli("doctor --device cpu --json -", status=status)
    assert json.loads(output.out)["doctor"]["cross_checks"] == [vars(check)]
    assert ("DIFFERS" in output.err) == bool(status)


def test_a_timer_that_breaks_still_leaves_a_report(cli, monkeypatch):
    def broken(_):
        raise KbenchError(f"Kineto lost records in {sys.prefix}/capture")

    monkeypatch.setattr(selftest, "check_timer", broken)
    report = json.loads(cli("doctor --device cpu --json -", status=1).out)["doctor"]
    assert report["errors"] == ["Kineto lost records in .../capture"]
    assert "torch" in report["versions"]


def test_a_command_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(command_trials, "_TIMEOUT_S", 0)
    [trial] = command_trials.try_commands([TinyCase("model mlp --device {device}")], "cpu")
    assert (trial.verdict, trial.detail) == ("FAILED", "exit status -9")
