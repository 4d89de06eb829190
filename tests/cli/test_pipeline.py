import contextlib
import csv
import dataclasses
import itertools
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kbench.errors import KbenchError
from kbench.results.environment import Environment
from kbench.results.result import Result
from kbench.serving import profiling
from kbench.serving.csv_log import append_row
from kbench.timing.tuning import is_tuning_held_off
from kbench.trace.survey import survey
from tests.conftest import ROOT

MODELS = ROOT / "tests/serving/models.py"
QUICK = "--device cpu --warmup_ms 1"


@pytest.fixture
def result(results):
    return lambda line, *more: results(f"pipeline {QUICK} {line}", *more)[0]


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_default_model_with_the_flags_of_pytorchs_benchmark(cli):
    text = cli(f"pipeline {QUICK} --num_iters 2 --batch_size 2 --no-compile --no-profile --num_workers 1").out
    assert "resnet18, batch 2, fp32, 1 worker, closed loop, concurrency 1" in text
    assert [line.split()[0] for line in text.splitlines()[-4:]] == ["stage", "latency", "queue", "compute"]


def test_metrics_of_a_model_of_known_duration(result):
    measured = result("--batch-size 8 --num-workers 2 --concurrency 4 --num-iters 20", f"{MODELS}:slow")
    metrics = measured["metrics"]
    assert measured["params"] == {
        **{"model": "models.py:slow", "batch_size": 8, "compile": False},
        **{"num_workers": 2, "load": "closed loop", "concurrency": 4},
    }
    assert min(metrics["compute_min_ms"], metrics["warmup_latency_ms"]) >= 20
    assert metrics["samples_per_s"] == pytest.approx(160e3 / metrics["duration_ms"])
    assert metrics["samples_per_s"] <= 800
    assert metrics["latency_mean_ms"] == pytest.approx(metrics["queue_mean_ms"] + metrics["compute_mean_ms"])
    assert metrics["queue_max_ms"] >= 19
    assert not {"gpu_utilisation_pct", "compile_ms", "host_to_device_ms"} & metrics.keys()


@pytest.mark.parametrize(
    "model", ["mlp --all-at-once", "dlrm --rate 500 --arrivals poisson", "transformer --seq-len 8"]
)
def test_other_models_and_loads(result, model):
    measured = result(f"{model} --num-iters 10")
    assert (len(measured["samples"]["latency_ms"]), measured["method"]["outputs_checked"]) == (10, True)


def test_the_default_number_of_requests_fills_the_concurrency(result):
    measured = result("--concurrency 150", f"{MODELS}:doubler")
    assert (measured["params"]["concurrency"], measured["metrics"]["requests"]) == (150, 150)


def test_compile_with_several_workers(result):
    measured = result("mlp --compile --num-workers 4 --num-iters 40")
    assert measured["method"]["outputs_checked"]
    metrics = measured["metrics"]
    assert metrics["start_up_ms"] == pytest.approx(
        sum(metrics[f"{s}_ms"] for s in ("load", "compile", "warmup_latency"))
    )


def test_the_profile_sees_every_worker(result):
    measured = result("mlp --num-workers 2 --num-iters 60 --trace-url trace.json")
    per_call = {k["name"]: k["count"] / measured["metrics"]["calls"] for k in measured["kernels"]}
    assert per_call == {"aten::linear": 4, "aten::relu": 3}
    [traced] = survey("trace.json")
    assert len(traced.calls) == 50
    assert len({call.thread for call in traced.calls}) == 2


def test_kernels_on_the_cpu_are_those_that_the_timer_corrected(result, monkeypatch):
    timed = []

    def keeping(cases, settings, run_cases=profiling.run_cases):
        timed.extend(run_cases(cases, dataclasses.replace(settings, iters=20)))
        return timed

    monkeypatch.setattr(profiling, "run_cases", keeping)
    measured = result(f"{MODELS}:recurrent --num-iters 5 --trace-url trace.json")
    [alone] = [entry.result for entry in timed]
    assert [(k["name"], k["total_us"]) for k in measured["kernels"]] == [(k.name, k.total_us) for k in alone.kernels]
    assert (measured["metrics"]["calls"], measured["method"]["event_cost_ns"]) == (20, alone.method.event_cost_ns)


def test_a_workers_exception_is_the_error(cli):
    error = cli(f"pipeline {QUICK} --num-workers 4 --output-file out.csv", f"{MODELS}:failing", status=1).err
    assert error.endswith("failed: ValueError: the 31st call\n")
    assert not Path("out.csv").exists()


def test_csv_rows_line_up_whatever_the_options(cli, result):
    Path("=mine.py").write_text(MODELS.read_text())
    first = result("mlp --num-iters 3 --output_file results/out.csv")
    result("=mine.py:doubler --num-iters 3 --rate 1000 --output_file results/out.csv")
    rows = rows_of("results/out.csv")
    assert [(row["model"], row["rate_per_s"]) for row in rows] == [("mlp", ""), ("'=mine.py:doubler", "1000.0")]
    assert float(rows[0]["samples_per_s"]) == first["metrics"]["samples_per_s"]


def test_a_csv_file_saved_by_a_spreadsheet_keeps_its_layout(result):
    result("mlp --num-iters 3 --output-file out.csv")
    header, row = (",".join(reversed(line.split(","))) for line in Path("out.csv").read_text().splitlines())
    Path("out.csv").write_bytes(f"\ufeff{header},notes\r\n{row},mine".encode())
    result("mlp --num-iters 4 --output-file out.csv")
    assert [(row["requests"], row["notes"]) for row in rows_of("out.csv")] == [("3", "mine"), ("4", "")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--rate 5 --concurrency 2", "--concurrency and --rate are different"),
        ("--arrivals poisson", "--arrivals"),
        ("--rate nan", "--rate"),
        ("--num-iters 0", "--num-iters"),
        ("--no-profile --trace-url t.json", "--trace-url needs"),
        ("--output-file other.csv", "has no column 'model'"),
        ("--output-file .", "is a folder"),
        ("--output-file out.csv --json out.csv", "--json out.csv would overwrite"),
        ("--output-file out.csv --trace-url out.csv", "--trace-url out.csv would overwrite"),
        ("--trace-url t.json --json t.json", "--json t.json would overwrite"),
        ("resnet19", "is none of"),
    ],
)
def test_bad_usage(cli, line, message):
    Path("other.csv").write_text("a,b\n1,2\n")
    assert message in cli(f"pipeline {line}", status=2).err
    assert Path("other.csv").read_text() == "a,b\n1,2\n"


@pytest.mark.parametrize("command", ["pipeline", "serve"])
def test_the_bench_script_gives_help_without_torch(command):
    line = [sys.executable, "-X", "importtime", ROOT / "bench/serving.py", command, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert f"kbench {command}" in done.stdout
    assert "torch" not in done.stderr.split()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full device")
def test_a_full_disk_does_not_cost_the_figures(cli):
    output = cli("pipeline mlp --num-iters 3 --warmup-ms 0 --trace-url /dev/full --output-file log.csv", status=1)
    assert ("latency" in output.out, "perfetto" in output.out, "No space" in output.err) == (True, False, True)
    assert len(Path("log.csv").read_text().splitlines()) == 2


def test_a_kernel_may_tune_itself_in_the_warmup_and_in_no_timed_request(cli, monkeypatch):
    held_off, relu = [], torch.nn.ReLU.forward
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda *given: held_off.append(is_tuning_held_off()) or relu(*given))
    cli("pipeline mlp --device cpu --num-iters 2 --batch-size 1")
    assert [state for state, _ in itertools.groupby(held_off)] == [False, True]


@pytest.mark.parametrize("rows_before", [0, 1])
def test_a_full_disk_leaves_no_part_of_a_row(tmp_path, rows_before):
    path, run = tmp_path / "log.csv", Result(name="pipeline", metrics={"latency_ms": 12.5}, environment=Environment())
    path.touch()
    for _ in range(rows_before):
        append_row(path, run)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(KbenchError, match="cannot write"), contextlib.ExitStack() as restoring:
        restoring.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))  # writes stop short, as on a full disk
        append_row(path, run)
    assert path.read_bytes() == before
