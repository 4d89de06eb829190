import gc
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kbench
from kbench.timing import notices, selftest
from kbench.timing.cpu import Cpu
from kbench.timing.selftest import spin_kernel, spin_on_host
from kbench.timing.tally import Tally

QUICK = {"warmup_ms": 1, "iters": 12, "device": "cpu"}
MATRIX = torch.ones(64, 64)


def multiply():
    return MATRIX @ MATRIX


def codes(result):
    return {notice.code for notice in result.warnings}


def test_kernel_time_leaves_out_python_and_setup():
    spin = spin_kernel(Cpu())

    def call():
        spin_on_host(3000)
        spin(500)

    result = kbench.measure(call, setup=lambda: spin(4000), bytes=10**6, flops=10**9, **QUICK)
    # Lower bounds are certain; the upper ones only rule out the parts that must not count.
    assert 500 <= result.kernel_time_us < 3000
    assert 3500 <= result.wall_time_us < 7500
    assert result.bandwidth_gb_s == pytest.approx(1e3 / result.kernel_time_us)
    assert result.metrics["gflop_s"] == pytest.approx(1e6 / result.kernel_time_us)
    assert [(kernel.name.partition("::")[2], kernel.count) for kernel in result.kernels] == [("spin", 12)]
    assert result.kernel_time_us == pytest.approx(np.median(result.samples["kernel_time_us"]))
    assert "outside_kernels" in codes(result)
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
    spin = spin_kernel(Cpu())
    noisy = kbench.measure(lambda: spin(next(durations_us)), warmup_ms=1, budget_ms=20)
    assert (noisy.method["stopped_by"], "noise" in codes(noisy)) == ("time budget", True)
    steady = kbench.measure(lambda: spin(1000), warmup_ms=1, budget_ms=60_000)
    assert steady.method["stopped_by"] == "within 1%"
    assert steady.metrics["kernel_time_interval_pct"] <= 1


def test_call_without_an_operator_has_wall_time_only():
    result = kbench.measure(np.ones(1000).sum, bytes=8000, **QUICK)
    assert (result.kernel_time_us, result.bandwidth_gb_s, result.kernels) == (None, None, [])
    assert result.wall_time_us > 0
    assert "no_kernels" in codes(result)


def test_python_inside_an_autograd_function_is_overhead():
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            spin_on_host(2000)
            return tensor + 1

    result = kbench.measure(lambda: Slow.apply(MATRIX), **QUICK)
    assert [kernel.name for kernel in result.kernels] == ["aten::add"]


def test_cost_of_recording_nested_operators_is_taken_off():
    gru, steps = torch.nn.GRU(8, 8), torch.ones(20, 1, 8)
    result = kbench.measure(lambda: gru(steps), **{**QUICK, "iters": 60})
    assert result.kernel_time_us < result.metrics["kernel_time_raw_us"]


@pytest.mark.withholding
def test_kernel_time_above_wall_time_is_withheld():
    spin = spin_kernel(Cpu())
    result = kbench.measure(lambda: spin(3000 if torch.autograd._profiler_enabled() else 100), **QUICK)
    assert result.kernel_time_us is None
    assert "profiler_distortion" in codes(result)


def test_cold_cache_flush_is_sized_from_the_device_and_not_counted():
    result = kbench.measure(multiply, cache="cold", **{**QUICK, "iters": 3})
    assert {kernel.name for kernel in result.kernels} <= {"aten::matmul"}
    assert Cpu().flush_bytes >= 2 * (Cpu().cache_bytes or 0)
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
    spin = spin_kernel(Cpu())
    with mode():
        assert kbench.measure(lambda: spin(500), **QUICK).kernel_time_us >= 500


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
    assert notices.drift([draw.gauss(100, 10) for _ in range(300)]) is None
    assert notices.drift([draw.gauss(100 - step / 20, 1) for step in range(300)]).code == "drift"


def test_throttling_is_reported(monkeypatch):
    monkeypatch.setattr(Cpu, "throttling", lambda self: "heat")
    assert "throttling" in codes(kbench.measure(multiply, **QUICK))


def test_doctor_fails_a_timer_that_counts_the_host(cli, monkeypatch):
    add_calls = Tally.add_calls

    def count_whole_range(tally, calls, event_cost_ns):
        for call in calls:
            call.work[0].start_ns = call.range.start_ns
        add_calls(tally, calls, event_cost_ns)

    monkeypatch.setattr(Tally, "add_calls", count_whole_range)
    output = cli("doctor --device cpu", status=1)
    assert "WRONG" in next(line for line in output.out.splitlines() if "of Python" in line)
    assert "cannot be trusted" in output.err


def test_doctor_shows_versions_and_passes_a_right_timer(cli, monkeypatch):
    monkeypatch.setattr(selftest, "_SPINS_US", {False: (2000, 6000)})  # long enough for a busy machine
    output = cli("doctor --device cpu").out
    assert f"torch {torch.__version__}" in output
    assert "can be trusted" in output


def test_a_profiler_on_another_thread_or_in_its_warmup_is_reported():
    with torch.autograd.profiler.profile(), ThreadPoolExecutor() as pool:
        assert "another torch profiler" in str(pool.submit(kbench.measure, multiply).exception())
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule), pytest.raises(kbench.KbenchError, match="another torch"):
        kbench.measure(multiply)
    assert kbench.measure(multiply, **QUICK).kernel_time_us


def test_unseen_work_beside_a_tiny_operator_gets_no_rate_and_no_speedup():
    def unseen():
        spin_on_host(5000)
        return MATRIX.t()

    spin = spin_kernel(Cpu())
    results = kbench.measure_all({"unseen": unseen, "seen": lambda: spin(500)}, flops=10**9, **QUICK)
    assert ["gflop_s" in result.metrics for result in results.values()] == [False, True]
    assert "speedup" not in repr(results).partition("warning")[0]


def test_no_warmup_brings_no_hidden_calls():
    calls = []
    kbench.measure(lambda: calls.append(time.sleep(0.005)), warmup_ms=0, iters=3)
    assert len(calls) < 20


def test_a_small_flush_is_not_called_cold():
    result = kbench.measure(multiply, cache="cold", flush_bytes=1000, **QUICK)
    assert result.method["cache_state"].startswith("partly flushed" if Cpu().cache_bytes else "cold")
