"""A processor that has run other code gets time to reach its full speed before wall times are taken."""

import time

import torch

import kbench
from kbench.timing.case import Case
from kbench.timing.devices.cpu import Cpu
from kbench.timing.runner import Runner
from kbench.timing.sampling import Sampler


def test_every_capture_is_followed_by_that_much_work_before_the_next_wall_times(monkeypatch):
    captured_at_ns, worked_us = [], []
    record, wall_times_us = Sampler._record, Runner.wall_times_us

    def noting_record(*arguments):
        recording = record(*arguments)
        captured_at_ns.append(time.thread_time_ns())
        return recording

    def noting_wall_times(runner, *arguments):
        if captured_at_ns and runner.case.name == "neg":
            worked_us.append((time.thread_time_ns() - captured_at_ns[-1]) / 1e3)
        return wall_times_us(runner, *arguments)

    monkeypatch.setattr(Sampler, "_record", noting_record)
    monkeypatch.setattr(Runner, "wall_times_us", noting_wall_times)
    monkeypatch.setattr(Cpu, "settling_us", 60_000)  # well above all else that happens there
    monkeypatch.setattr("kbench.timing.runner._SETTLING_PATIENCE", 100)
    kbench.measure(torch.ones(9).neg, name="neg", warmup_ms=1, iters=450, device="cpu")
    assert len(worked_us) >= 2 and min(worked_us) >= 60_000


def test_a_call_that_sleeps_does_not_settle_for_ever():
    calls = []
    runner = Runner(Case(name="sleep", fn=lambda: (calls.append(1), time.sleep(0.001))), Cpu())
    runner.warm(0, 1)
    runner.settle()
    assert len(calls) < 20
