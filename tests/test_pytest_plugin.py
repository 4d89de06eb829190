"""Through real pytest runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kbench
from kbench.export.pytest_benchmark import decode

pytest.importorskip("pytest_benchmark")

SUITE = """
import os
from kbench.timing.spins import operator_spin, spin_in_python

spin = operator_spin()

def work(kernel_us):
    spin_in_python(4000)
    spin(kernel_us)
    return "done"

def test_spin(kernel_benchmark):
    kernel_us = int(os.environ["KERNEL_US"])
    assert kernel_benchmark(work, kernel_us, bytes=10**6, warmup_ms=1, iters=9, device="cpu") == "done"
"""


@pytest.fixture
def run_pytest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("test_it.py").write_text(SUITE)

    def run(*arguments, kernel_us=500, status=0):
        environment = {**os.environ, "KERNEL_US": str(kernel_us)}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *arguments], env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_a_measurement_that_failed_gives_its_cause(run_pytest):
    Path("test_it.py").write_text(
        "import torch\n"
        "def test_grows(kernel_benchmark):\n"
        "    x = torch.ones(8)\n"
        "    kernel_benchmark(lambda: x.mul_(1e10), profile=False, warmup_runs=1, iters=9)\n"
    )
    output = run_pytest("--benchmark-min-rounds=7", status=1)
    assert "setup" in output and "KeyError" not in output


def test_save_compare_gate_histogram_and_trace_work_on_kernel_time(run_pytest, cli):
    run_pytest(
        "--benchmark-save=base",
        "--benchmark-json=base.json",
        "--benchmark-histogram=plot",
        "--kbench-trace=t",
        "--kbench-save",
    )
    saved = json.loads(Path("base.json").read_text())
    [row] = saved["benchmarks"]
    [ours] = kbench.read_results(next(Path(".kbench").iterdir()))
    assert row["stats"]["data"] == [time_us / 1e6 for time_us in ours.samples["kernel_time_us"]]
    assert decode(Path("base.json").read_bytes(), "base.json")[0].method.yardsticks == ours.method.yardsticks != {}
    assert 500e-6 <= row["stats"]["median"] < 4000e-6 < row["extra_info"]["wall_time_us"] / 1e6
    assert (row["extra_info"]["bandwidth_gb_s"], bool(saved["machine_info"]["device"])) == (ours.bandwidth_gb_s, True)
    assert (Path("plot.svg").exists(), len(list(Path("t").glob("*test_spin*.json")))) == (True, 1)

    # Wall time grows by a third, so only a gate on kernel time trips.
    gate = "--benchmark-compare", "--benchmark-compare-fail=median:90%"
    assert "has regressed" in run_pytest(*gate, "--benchmark-save=new", kernel_us=2000, status=1)
    table = subprocess.check_output([sys.executable, "-m", "pytest_benchmark", "compare"], text=True)
    assert ("0001_base" in table, "0002_new" in table) == (True, True)
    [compared] = json.loads(cli("compare --json - .kbench", next(Path(".benchmarks").rglob("0002*"))).out)["rows"]
    assert (compared["metric"], compared["ratio"] > 2) == ("kernel_time_us", True)


# Stands in for the timer, so that the gate sees exactly these times.
SCRIPTED = """
import json, os, pytest
from kbench.results.environment import current_environment
from kbench.results.result import Result

@pytest.fixture(autouse=True)
def scripted(monkeypatch):
    def measure(fn, name, **options):
        kernel_us, wall_us = json.loads(os.environ["KERNEL_US"])
        metrics = {"kernel_time_us": kernel_us, "wall_time_us": wall_us, "calls": 9, "warmup_calls": 1}
        samples = {"kernel_time_us": [kernel_us] * 9}
        return Result(name=name, metrics=metrics, samples=samples, environment=current_environment())
    monkeypatch.setattr("kbench.pytest_plugin.fixture.measure", measure)

def test_first(kernel_benchmark):
    kernel_benchmark(int)

def test_second(kernel_benchmark):
    kernel_benchmark(int)
"""


def test_the_gate(run_pytest):
    Path("test_it.py").write_text(SCRIPTED)
    gate = "--benchmark-compare", "--kbench-fail-above=2.5%"
    theirs = "--benchmark-compare", "--benchmark-compare-fail=median:5%"
    assert "no saved run" in run_pytest(*gate, kernel_us=[450, 460], status=3)
    run_pytest("--benchmark-save=base", kernel_us=[450, 460])
    assert "not judged" in run_pytest(*gate, kernel_us=[450, 890])
    assert "slower in wall_time_us" in run_pytest(*theirs, kernel_us=[110, 890], status=1)
    assert "cannot decide" in run_pytest(*gate, kernel_us=[480, 490], status=3)
    assert "--kbench-allow-missing" in run_pytest(*theirs, "-k", "first", kernel_us=[450, 460], status=1)


def test_a_crashed_test_is_stored_as_a_failure(run_pytest, cli):
    Path("test_it.py").write_text("def test_it(kernel_benchmark):\n    raise OSError('/home/me')\n")
    run_pytest("--kbench-save", status=1)
    assert cli("history --check", status=1).err.endswith("test_it failed to run: its test raised OSError\n")


def test_pytest_benchmarks_options_are_honoured_or_refused(run_pytest):
    Path("test_it.py").write_text(
        """
import pytest
calls = []

def counted_call():
    calls.append(1)

@pytest.mark.benchmark(min_rounds=40, cprofile=True)
def test_rounds(kernel_benchmark):
    kernel_benchmark(counted_call, iters=6, warmup_ms=0, profile=False)

@pytest.mark.benchmark(warmup=True, warmup_iterations=50_000, max_time=60)
def test_warmup(kernel_benchmark):
    calls.clear()
    kernel_benchmark(counted_call, iters=3, warmup_ms=0, profile=False)
    assert len(calls) > 50_000

@pytest.mark.benchmark(precision=0.01)
def test_refused(kernel_benchmark):
    kernel_benchmark(counted_call)
"""
    )
    output = run_pytest("--benchmark-json=r.json", status=1)
    assert ("cannot honour precision" in output, "1 failed, 2 passed" in output) == (True, True)
    rounds, warmup = json.loads(Path("r.json").read_text())["benchmarks"]
    assert (rounds["stats"]["rounds"], rounds["options"]["warmup"]) == (40, False)
    assert any("counted_call" in entry["function_name"] for entry in rounds["cprofile"])
    assert (warmup["options"]["min_rounds"], warmup["options"]["warmup"]) == (3, True)


def test_disabled_it_only_calls_and_loads_no_torch(run_pytest):
    Path("test_it.py").write_text(
        "import sys\ndef test_it(kernel_benchmark):\n    calls = []\n    kernel_benchmark(calls.append, 1, iters=5)\n"
        "    assert calls == [1] and not {'torch', 'numba'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest("--benchmark-disable")


def test_wall_time_is_never_passed_off_as_kernel_time(run_pytest):
    Path("test_it.py").write_text(
        "def test_kernel(kernel_benchmark):\n    kernel_benchmark(int, warmup_ms=1, iters=6)\n"
        "def test_wall(kernel_benchmark):\n    kernel_benchmark(int, warmup_ms=1, iters=6, profile=False)\n"
    )
    output = run_pytest("--benchmark-json=r.json", status=1)
    assert ("there is no kernel time" in output, "1 failed, 1 passed" in output) == (True, True)
    assert [row["options"]["timer"] for row in json.loads(Path("r.json").read_text())["benchmarks"]] == [
        "kbench wall time"
    ]


@pytest.mark.benchmark(warmup=True, warmup_iterations=20)
def test_arguments_are_restored_until_the_call_whose_result_is_returned(kernel_benchmark):
    assert kernel_benchmark(torch.Tensor.add_, torch.zeros(2), 1, warmup_ms=1, iters=6).tolist() == [1, 1]
