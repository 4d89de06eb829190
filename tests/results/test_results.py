import codecs
import json
import os
import random
import re
import socket

import numpy as np
import pytest

import kbench
from kbench import Result, units
from kbench.files import check_writable, write_whole
from kbench.report.kernels import kernel_table
from kbench.report.results import conditions_line, render, row_labels
from kbench.results import statistics
from kbench.results.environment import Environment, current_environment
from kbench.results.kernel_names import short_kernel_name, short_kernel_names
from kbench.results.method import Method
from kbench.results.metrics import METRICS, Unit
from kbench.results.result import Kernel, Notice


def timed(name="case", kernel_us=25.0, **fields):
    metrics = {"kernel_time_us": kernel_us, "kernel_time_interval_pct": 0.4, "wall_time_us": 60.0, "calls": 2}
    return Result(name=name, metrics=metrics, **fields)


def test_file_keeps_each_result_whole_with_its_own_environment(tmp_path):
    results = [
        timed(
            params={"dims": [4, 8], "weighted": True},
            samples={"kernel_time_us": [24.5, 25.5]},
            kernels=[Kernel("k", 2, 50.0)],
            warnings=[Notice("drift", "é")],
            environment=Environment(device_name=device),
        )
        for device in ("A", "B", "A")
    ]
    kbench.write_results(tmp_path / "r.json", results)
    assert kbench.read_results(tmp_path / "r.json") == results
    stored = json.loads((tmp_path / "r.json").read_bytes())
    assert (stored["schema_version"], stored["environment"]) == (1, {"device_name": "A"})


def test_file_saved_with_bom_and_crlf_reads_the_same(tmp_path):
    path = tmp_path / "r.json"
    timed().save(path)
    clean = kbench.read_results(path)
    path.write_bytes(
        codecs.BOM_UTF8 + json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode()
    )
    assert kbench.read_results(path) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"schema_version": 2, "new": 1}', "schema version 2"), ('{"schema_version": 1, "res', "truncated")],
)
def test_unreadable_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(kbench.BadInputError, match=rf"r\.json.*{cause}"):
        kbench.read_results(tmp_path / "r.json")


def test_nan_is_never_stored(tmp_path):
    with pytest.raises(kbench.KbenchError, match="kernel_time_us is not a finite"):
        timed(kernel_us=float("nan")).save(tmp_path / "r.json")


def test_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    write_whole(tmp_path / "r.json", b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(kbench.KbenchError, match="No space left"):
        write_whole(tmp_path / "r.json", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("r.json", b"old")]


def test_writability_is_checked_without_leaving_a_trace(tmp_path):
    check_writable(tmp_path / "new/deep/r.json", "--json")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file/r.json"):
        with pytest.raises(kbench.BadInputError, match="--json"):
            check_writable(path, "--json")


def test_environment_names_no_host():
    text = " ".join(str(getattr(current_environment(), name)) for name in Environment.__struct_fields__)
    assert not re.search(rf"(?<![^\W_]){re.escape(socket.gethostname())}(?![^\W_])", text)


@pytest.mark.parametrize("size", [6, 10, 31, 200])
def test_median_interval_holds_the_true_median_95_times_in_100(size):
    draw = random.Random(size)
    intervals = [statistics.median_interval([draw.lognormvariate(0, 1) for _ in range(size)]) for _ in range(1000)]
    assert 940 <= sum(low <= 1 <= high for low, high in intervals) <= 997


def test_quantiles_agree_with_numpy():
    values = np.random.default_rng(0).random(37)
    for share in (0, 0.25, 0.5, 0.99, 1):
        assert statistics.quantile(values.tolist(), share) == pytest.approx(np.quantile(values, share))


def test_few_samples_give_no_interval_and_no_p99():
    assert statistics.time_metrics("t", [1.0, 2.0, 3.0]) == {"t_us": 2.0}


@pytest.mark.parametrize(
    ("time_us", "text"),
    [(0.4812, "0.481 us"), (25, "25.0 us"), (999.7, "1.00 ms"), (99.96, "100 us"), (2.5e6, "2.50 s")],
)
def test_times_have_three_digits(time_us, text):
    assert units.time_text(time_us) == text


def test_table_sets_results_side_by_side():
    rows = [line.split() for line in render([timed("old", 50.0), timed("new", 25.0)]).splitlines()]
    assert ["new", "25.0", "us", "±", "0.4%", "60.0", "us", "2.00x"] in rows


def test_names_stay_text_in_a_terminal_and_in_markdown():
    results = [timed("a|b <img src=x> *c*\n\x1b[2J"), timed("snake_case")]
    assert "\x1b" not in render(results)
    assert r"a\|b \<img src=x\> \*c\*" in render(results, markdown=True)
    assert "snake_case" in render(results, markdown=True)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("aten::mm", "aten::mm"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
        ("void (anonymous namespace)::softmax<float, (int)3>(float*, int)", "softmax"),
        (
            "void at::native::elementwise_kernel<4, at::native::FillFunctor<int> >(int)",
            "elementwise_kernel<FillFunctor>",
        ),
    ],
)
def test_kernel_names_are_shortened(name, short):
    assert short_kernel_name(name) == short


def test_kernel_table_sums_what_it_does_not_list():
    result = timed(kernels=[Kernel(name, 2, total_us) for name, total_us in zip("abcd", (60, 20, 12, 8), strict=True)])
    assert kernel_table(result, top=2).splitlines()[-1].split() == ["2", "others", "2", "10.0", "us", "20%"]


def test_results_that_differ_in_a_parameter_that_one_lacks_get_their_own_rows():
    results = [
        Result(name="a", params={"n": 1, **more}, metrics={"score": score})
        for score, more in ((1, {}), (2, {"weighted": True}), (3, {"weighted": True}))
    ]
    assert row_labels(results) == ("weighted", ["-", "True", "True #2"])
    assert render(results).splitlines()[-1].split() == ["score", "1", "2", "3"]


FITS, OUT = "working set fits in cache", "working set out of cache"


@pytest.mark.parametrize(
    ("states", "text"),
    [
        ([f"{FITS} (1 MB)"] * 4, f"{FITS} (1 MB)"),
        ([f"{FITS} (1 MB)", f"{FITS} (2 MB)"] * 2, FITS),
        ([f"{FITS} (1 MB)", f"{OUT} (1 GB)"] * 2, f"{FITS} for type=int4 | {OUT} for type=fp32"),
        ([FITS, OUT, FITS, FITS], f"{FITS} for a, int4; b, int4; b, fp32 | {OUT} for a, fp32"),
        (["cold (1 MB)"] * 2 + ["cold (2 MB)"] * 2, "cold (1 MB) for backend=a | cold (2 MB) for backend=b"),
    ],
)
def test_each_cache_state_names_its_rows(states, text):
    params = [{"backend": backend, "type": kind} for backend in "ab" for kind in ("int4", "fp32")]
    methods = [Method(cache="cold" if "cold" in state else "warm", cache_state=state) for state in states]
    results = [timed(params=own, method=method) for own, method in zip(params, methods, strict=True)]
    assert conditions_line(results) == f"2 calls | {text}"


def test_method_reads_like_its_object_in_the_file():
    method = Method(timer="wall", cuda_graph=False)
    assert (dict(method), method["timer"], method.get("cache"), "cache" in method) == (
        {"timer": "wall", "cuda_graph": False},
        "wall",
        None,
        False,
    )


def test_each_metric_is_named_after_its_unit():
    for name, metric in METRICS.items():
        assert metric.unit == next(unit for unit in Unit if name.endswith(unit.value)), name


@pytest.mark.parametrize(("wall_time_us", "shown"), [(1077.9, "1.06 ms ± 20%"), (1200, "1.1 ms ± 20%")])
def test_rounding_never_shows_kernel_time_above_wall_time(wall_time_us, shown):
    metrics = {"kernel_time_us": 1055.5, "kernel_time_interval_pct": 20, "wall_time_us": wall_time_us}
    assert shown in str(Result(name="noisy", metrics=metrics))


def test_names_that_would_read_alike_keep_where_they_differ():
    stem = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize"
    names = [f"{stem}{groups}_{mode}_kernel" for groups in ("1x1", "2x1") for mode in ("on", "off")]
    names += ["void k<float, 4>(int)", "void k<float, 8>(int)", "void k<float, 8>(int,)", "_ZN2ns4gemmIfEEvv"]
    shorts = list(short_kernel_names(names).values())
    assert shorts[1] == "sm90_xmma_gemm_bf16bf16_bf16f3... [warpgroupsize1x1 off]"
    assert shorts[4:] == ["k [4]", "k [8]", "k [8] #2", "gemm"]
    assert len(set(shorts)) == len(names)


def test_a_speedup_over_an_uncertain_baseline_shows_its_interval():
    def row(name, time_us, interval_pct):
        metrics = {"kernel_time_us": time_us, "wall_time_us": 2 * time_us, "kernel_time_interval_pct": interval_pct}
        return Result(name=name, metrics=metrics)

    rough, steady = (render([row("new", 10, 3), row("old", 30, interval_pct)]).splitlines() for interval_pct in (40, 1))
    assert rough[-2].endswith("3.00x ± 40%") and rough[-1].endswith("1.00x")
    assert steady[-2].endswith("3.00x")


def test_a_rate_is_as_uncertain_as_its_time():
    intervals = {"kernel_time_interval_pct": 20, "wall_time_interval_pct": 7}
    result = Result(name="a", metrics={"kernel_time_us": 1, **intervals})
    assert [result.interval_pct(name) for name in ("bandwidth_gb_s", "samples_per_s", "bytes")] == [20, 7, None]
