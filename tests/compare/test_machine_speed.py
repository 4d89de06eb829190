"""A change in the machine's own speed neither fails a gate nor lets a slowdown through."""

import json
import random

import pytest
import torch

import kbench
from kbench.results.method import Method
from kbench.timing import yardsticks
from tests.compare.test_gate import GATE, sides, timed, write_run


def run(code=1.0, machine=1.0, waiting=1.0, sensitivity=1.0):
    time_us = 100 * code * machine**sensitivity * waiting
    method = Method(yardsticks={"scalar": 10 * machine, "vector": 6, "scheduler": waiting})
    return timed((time_us, time_us), method=method)


@pytest.mark.parametrize("runs", [1, 4])
@pytest.mark.parametrize(
    ("base", "new", "status"),
    [
        (run(), run(), 0),
        (run(), run(machine=1.02), 0),
        (run(), run(machine=1.5, sensitivity=0), 0),
        (run(), run(code=1.3), 1),
        (run(), run(code=2, machine=1.5), 1),
        (run(), run(machine=1.5), 3),
        (run(), run(machine=1.5, waiting=2), 3),
        (run(machine=1.3), run(code=1.3), 3),
        (timed((100, 100)), run(code=1.3), 1),
    ],
)
def test_the_gate(cli, base, new, status, runs):
    sides([base], [new], runs)
    shown = cli(GATE, status=status)
    assert ("the machine's speed changed" in shown.err) == (status == 3)


def test_no_verdict_is_the_machines(cli):
    chance = random.Random(0)
    for _ in range(40):
        code, sensitivity = chance.choice([1, 1.2]), chance.uniform(0, 1.2)
        base, new = (run(factor, chance.uniform(1, 2), sensitivity=sensitivity) for factor in (1, code))
        sides([base], [new], runs=1)
        table = cli("compare base new").out
        assert "faster" not in table and (code > 1 or "slower" not in table)


def test_a_slow_spell_of_the_machine_does_not_fail_a_history(cli):
    for number in range(10):
        write_run(".kbench", number, [run(machine=1.4 if number > 6 else 1)], commit=f"c{number}")
    shown = cli("history --check", status=3)
    assert "machine's speed changed" in shown.err and "in c6..c7, and the machine's own speed" in shown.out
    for number in range(7, 10):
        write_run(".kbench", number, [run(code=1.4)], commit=f"c{number}")
    assert "machine" not in cli("history --check", status=1).out


@pytest.mark.parametrize("profile", [True, False])
def test_a_measurement_on_the_cpu_has_its_yardsticks(profile):
    result = kbench.measure(torch.ones(9).neg, warmup_ms=1, iters=6, profile=profile, device="cpu")
    assert result.method.yardsticks.keys() == {"scalar", "vector", "matrix", "scheduler"}
    assert min(result.method.yardsticks.values()) > 0


def test_the_interval_reaches_only_the_way_that_the_machine_moved(cli):
    sides([run()], [run(machine=1.5, sensitivity=0)], runs=1)
    [row] = json.loads(cli("compare base new --json -").out)["rows"]
    assert row["interval"] == pytest.approx([1.5**-1.25, 1.05])


def test_threads_that_hold_each_other_up_decide_no_gate(cli):
    stalled = timed((3000, 3000), method=Method(yardsticks={"scheduler": 1000}))
    for base, new in ((run(), stalled), (stalled, run())):
        sides([base], [new], runs=1)
        cli(GATE, status=3)


def test_a_change_of_threads_is_named(cli):
    sides([timed((100, 100))], [timed((100, 100), threads=2)], runs=1)
    assert "other threads" in cli(GATE, status=1).err


def test_calls_that_waited_for_a_core_say_so(monkeypatch):
    monkeypatch.setattr(yardsticks, "_waited_ns", lambda: yardsticks.time.perf_counter_ns() // 2)
    result = kbench.measure(lambda: yardsticks.time.sleep(0.002), warmup_ms=1, iters=6, device="cpu")
    assert "shared_core" in {notice.code for notice in result.warnings}


@pytest.mark.parametrize(("call_us", "factor"), [(5000, 2), (5, 1)])
def test_waiting_for_a_core_stretches_long_calls(monkeypatch, call_us, factor):
    monkeypatch.setattr(yardsticks, "_waited_ns", lambda: yardsticks.time.perf_counter_ns() // 2)
    sticks = yardsticks.Yardsticks()
    for _ in range(5):
        with sticks.beside_calls(call_us):
            yardsticks.time.sleep(0.005)
    assert sticks.medians()["scheduler"] == pytest.approx(factor, rel=0.1)
