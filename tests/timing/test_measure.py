import gc
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kbench
from kbench.timing import notices, sampling
from kbench.timing.devices.cpu import Cpu
from kbench.timing.selftest import TimerCheck
from kbench.timing.settings import Settings
from kbench.timing.spins import operator_spin, spin_in_python
from kbench.timing.tally import Tally

QUICK = {"warmup_ms": 1, "iters": 12, "device": "cpu"}
MATRIX = torch.ones(64, 64)


def multiply():
    return MATRIX @ MATRIX


def codes(result):
    return {notice.code for notice in result.warnings}


def test_kernel_time_leaves_out_python_and_setup():
    spin = operator_spin()

    def call():
        spin_in_python(3000)
        spin(500)

    result = kbench.measure(call, setup=lambda: spin(4000), bytes=10**6, flops=10**9, **QUICK)
    # Lower bounds are certain; the upper ones only rule out the parts that must not count.
    assert 475 <= result.kernel_time_us < 3000
    assert 3500 <= result.wall_time_us < 7500
    assert result.bandwidth_gb_s == pytest.approx(1e3 / result.kernel_time_us)
    assert result.metrics["gflop_s"] == pytest.approx(1e6 / result.kernel_time_us)
    assert [(kernel.name.partition("::")[2], kernel.count) for kernel in result.kernels] == [("spin", 12)]
    assert result.kernel_time_us == pytest.approx(np.median(result.samples["kernel_time_us"]))
    assert "kernel time" in repr(result)


def test_inputs_rotate_in_order():
    seen = []
    kbench.measure(lambda number: seen.append(number), inputs=[(0,), (1,), (2,)], **QUICK)
    assert seen[-12:] == [0, 1, 2] * 4


def test_setup_runs_before_every_call_even_in_the_warmup():
    order = []
    kbench.measure(lambda: order.append("call"), setup=lambda: order.append("setup"), **QUICK)
    assert "call call" not in " ".join(["call", *order])


def test_warmup_time_is_spent_after_a_slow_first_call():
    delays_s = iter([0.2])
    result = kbench.measure(lambda: time.sleep(next(delays_s, 0.001)), warmup_ms=30, iters=2)
    assert result.metrics["first_call_ms"] >= 200
    assert result.metrics["warmup_ms"] >= 30
    assert 2 <= result.metrics["warmup_calls"] <= 31


def test_warmup_by_default_and_by_count():
    assert kbench.measure(multiply, iters=2).metrics["warmup_ms"] >= 100
    assert kbench.measure(multiply, warmup_runs=3, iters=2).metrics["warmup_calls"] == 3
    assert kbench.measure(multiply, warmup_runs=0, iters=2).metrics["warmup_calls"] == 0


def test_stopping_rule_says_why_it_stopped():
    durations_us = iter(random.Random(0).choices(range(100, 2000), k=10_000))
    spin = operator_spin()
    noisy = kbench.measure(lambda: spin(next(durations_us)), warmup_ms=1, budget_ms=20)
    assert (noisy.method["stopped_by"], "noise" in codes(noisy)) == ("time budget", True)
    steady = kbench.measure(lambda: spin(1000), warmup_ms=1, budget_ms=60_000)
    assert steady.method["stopped_by"] == "within 1%"
    assert steady.metrics["kernel_time_interval_pct"] <= 1


def test_python_inside_an_autograd_function_is_overhead():
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            spin_in_python(2000)
            return tensor + 1

    result = kbench.measure(lambda: Slow.apply(MATRIX), **QUICK)
    assert [kernel.name for kernel in result.kernels] == ["aten::add"]


def test_cost_of_recording_nested_operators_is_taken_off():
    gru, steps = torch.nn.GRU(8, 8), torch.ones(20, 1, 8)
    result = kbench.measure(lambda: gru(steps), **{**QUICK, "iters": 60})
    assert result.kernel_time_us < result.metrics["kernel_time_raw_us"]


def test_cold_cache_flush_is_sized_from_the_device_and_not_counted():
    result = kbench.measure(multiply, cache="cold", **{**QUICK, "iters": 3})
    assert [(kernel.name, kernel.count) for kernel in result.kernels] == [("aten::matmul", 3)]
    assert Cpu().flush_bytes >= 2 * (Cpu().cache_bytes or 256 << 20)
    assert result.method["cache_state"].startswith("cold cache")


def test_measure_all_takes_turns():
    order = []
    functions = {name: lambda name=name: order.append(name) for name in "ab"}
    results = kbench.measure_all(functions, warmup_runs=0, iters=500)
    assert list(results) == ["a", "b"]
    assert "".join(order).count("ab") >= 6


def test_without_profile_the_profiler_never_starts():
    seen = set()
    result = kbench.measure(lambda: seen.add(torch.autograd._profiler_enabled()), profile=False, **QUICK)
    assert (seen, result.kernel_time_us, result.method["timer"]) == ({False}, None, "wall")


def snapshot():
    randoms = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    return torch.get_num_threads(), torch.is_grad_enabled(), gc.isenabled(), dict(os.environ), randoms


@pytest.mark.parametrize("fails", [False, True])
def test_callers_state_is_left_as_it_was(fails, capfd):
    threads_seen = set()

    def disturb():
        threads_seen.add(torch.get_num_threads())
        torch.rand(4), random.random(), np.random.rand()
        torch.set_grad_enabled(False)
        if fails and torch.autograd._profiler_enabled():
            raise KeyError("mine")

    before = snapshot()
    if fails:
        with pytest.raises(KeyError, match="mine"):
            kbench.measure(disturb, threads=2, **QUICK)
    else:
        kbench.measure(disturb, threads=2, **QUICK)
    assert (snapshot(), threads_seen, torch.autograd._profiler_enabled()) == (before, {2}, False)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_works_under_the_callers_modes(mode):
    spin = operator_spin()
    with mode():
        assert kbench.measure(lambda: spin(500), **QUICK).kernel_time_us >= 450


def test_another_running_profiler_is_reported():
    with torch.autograd.profiler.profile(), pytest.raises(kbench.KbenchError, match="another torch profiler"):
        kbench.measure(multiply)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"warmup_ms": float("nan")}, "warmup_ms"),
        ({"iters": 0}, "iters"),
        ({"iters": 2.5}, "iters"),
        ({"cache": "hot"}, "cache"),
        ({"bytes": -1}, "bytes"),
        ({"inputs": [MATRIX]}, "argument tuples"),
        ({"inputs": []}, "argument tuples"),
        ({"device": "tpu"}, "device"),
        ({"device": "cuda:99"}, "device"),
        ({"warmup": 5}, "no option 'warmup'"),
        ({"trace": "/proc/none/t.json"}, "trace"),
        ({"cuda_graph": True, "device": "cpu"}, "needs a GPU"),
    ],
)
def test_bad_option_is_named(options, named):
    with pytest.raises(kbench.BadInputError, match=named):
        kbench.measure(multiply, **options)


def test_params_are_stored_as_plain_values(tmp_path):
    result = kbench.measure(multiply, params={"shape": MATRIX.shape, "dtype": MATRIX.dtype, "n": np.int64(3)}, **QUICK)
    result.save(tmp_path / "r.json")
    assert kbench.read_results(tmp_path / "r.json") == [result]
    assert result.params == {"shape": [64, 64], "dtype": "torch.float32", "n": 3}


def test_drift_is_told_from_noise():
    draw = random.Random(0)
    assert notices.drift([draw.gauss(100, 10) for _ in range(300)], Settings()) is None
    assert notices.drift([draw.gauss(100 - step / 20, 1) for step in range(300)], Settings()).code == "drift"


def test_throttling_is_reported(monkeypatch):
    monkeypatch.setattr(Cpu, "throttling", lambda self: "heat")
    assert "throttling" in codes(kbench.measure(multiply, **QUICK))


def test_doctor_fails_a_timer_that_counts_the_host(cli, monkeypatch):
    add_calls = Tally.add_calls

    def count_whole_range(tally, calls, costs):
        for call in calls:
            call.work[0].start_ns = call.range.start_ns
        add_calls(tally, calls, costs)

    monkeypatch.setattr(Tally, "add_calls", count_whole_range)
    output = cli("doctor --device cpu", status=1)
    assert "WRONG" in next(line for line in output.out.splitlines() if "us of Python" in line)
    assert "cannot be trusted" in output.err


def test_doctor_shows_versions_and_passes_a_right_timer(cli, monkeypatch):
    # Its own tolerances are for a quiet machine. These still tell a kernel from one that is missed or counted twice.
    monkeypatch.setattr(Cpu, "test_spins_us", (1000, 3000))
    monkeypatch.setattr(TimerCheck, "passed", property(lambda check: 0.6 < check.read_us / check.expected_us < 1.5))
    output = cli("doctor --device cpu").out
    assert f"torch {torch.__version__}" in output
    assert "can be trusted" in output
    assert all(kind in output for kind in ("numba kernel", "custom operator", "worker thread", "NumPy", "exp_"))


def test_a_profiler_on_another_thread_or_in_its_warmup_is_reported():
    with torch.autograd.profiler.profile(), ThreadPoolExecutor() as pool:
        assert "another torch profiler" in str(pool.submit(kbench.measure, multiply).exception())
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule), pytest.raises(kbench.KbenchError, match="another torch"):
        kbench.measure(multiply)
    assert kbench.measure(multiply, **QUICK).kernel_time_us


def test_a_small_flush_is_not_called_cold():
    result = kbench.measure(multiply, cache="cold", flush_bytes=1000, **QUICK)
    assert result.method["cache_state"].startswith("partly flushed" if Cpu().cache_bytes else "cold")


def test_no_warmup_brings_no_hidden_calls(monkeypatch):
    monkeypatch.setattr("kbench.timing.runner._NO_LEAD_IN_FROM_US", 0)
    calls = []
    kbench.measure(lambda: calls.append(torch.autograd._profiler_enabled()), warmup_ms=0, iters=3)
    first_call, sizing_call, survey, wall, profiled = [False], [False], [False] * 4, [False] * 3, [True] * 3
    assert calls == first_call + sizing_call + survey + wall + profiled


@pytest.mark.parametrize("operators", [1, 300])
def test_a_long_call_is_made_eight_times(monkeypatch, operators):
    for module in ("runner", "warmup"):
        monkeypatch.setattr(f"kbench.timing.{module}.LONG_CALL_US", 10_000)
    monkeypatch.setattr("kbench.timing.runner._NO_LEAD_IN_FROM_US", 10_000)
    monkeypatch.setattr(sampling, "_HEAVY_CALL_EVENTS", 100)
    monkeypatch.setattr(sampling, "_HEAVY_CASE_EVENTS", 100)
    calls, spin = [], operator_spin()

    def call():
        calls.append(spin(20_000))
        return [MATRIX.sin() for _ in range(operators)]

    result = kbench.measure(call, warmup_ms=10, budget_ms=1)
    assert (len(calls), result.metrics["calls"], len(result.samples["wall_time_us"])) == (8, 6, 6)
    assert 0.8 * result.wall_time_us < result.kernel_time_us <= result.wall_time_us


def test_a_call_of_many_operators_is_profiled_only_a_few_times(monkeypatch):
    monkeypatch.setattr(sampling, "_HEAVY_CALL_EVENTS", 100)
    monkeypatch.setattr(sampling, "_HEAVY_CASE_EVENTS", 500)
    profiled, spin = [], operator_spin()

    def call():
        profiled.append(torch.autograd._profiler_enabled())
        for _ in range(200):
            spin(50)

    result = kbench.measure(call, warmup_ms=1, iters=8)
    assert (sum(profiled), result.metrics["calls"], [kernel.count for kernel in result.kernels]) == (2, 8, [1600])
    assert 0.7 * result.wall_time_us < result.kernel_time_us <= result.wall_time_us


def test_sampling_goes_on_past_the_budget_while_the_median_is_unusable(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    durations_us = iter(random.Random(0).choices(range(10, 3000), k=10_000))
    start_s = time.monotonic()
    kbench.measure(lambda: spin_in_python(next(durations_us)), warmup_ms=1, budget_ms=100, profile=False)
    assert time.monotonic() - start_s > 0.2
    assert "still sampling: the median is known only to" in capsys.readouterr().err


def test_warnings_name_options_in_python_and_flags_in_commands(cli):
    [notice] = kbench.measure(multiply, warmup_ms=1, iters=2).warnings
    assert notice.message.endswith("raise iters")
    assert "raise --iters" in cli("model mlp --warmup-ms 1 --iters 2").err
