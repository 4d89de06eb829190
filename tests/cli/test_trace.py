import json
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch

import kbench
from kbench.trace.viewer import TraceServer
from tests.trace.build import annotation, kernel, launch, operator


def save(name, *events):
    Path(name).write_text(json.dumps({"traceEvents": events, "deviceProperties": [{"id": 0, "name": "Card"}]}))


def steps(*kernels, count=2):
    """Each step launches `kernels`, given as (name, duration, device), 100 us apart."""
    events = []
    for step in range(count):
        events += [annotation(f"ProfilerStep#{step}", 1000 * step, 900), annotation("first", 1000 * step, 50)]
        for number, (name, duration_us, device) in enumerate(kernels):
            ts, correlation = 1000 * step + 100 * number + 10, 100 * step + number + 1
            events += [
                operator(f"aten::{name}", ts, 5),
                operator("aten::inner", ts + 1, 3),
                launch(correlation, ts + 2),
            ]
            events.append(kernel(correlation, ts + 5, duration_us, name, device=device))
    return events


@pytest.fixture
def result(results):
    return lambda *line: results(*line)[0]


def test_public_traces(cli, result, public_data):
    for name, expected in json.loads((public_data / "traces/expected.json").read_text()).items():
        path = public_data / "traces" / name
        if not expected["metrics"]["kernel_count"]:
            assert "77 kernel launches and no kernels" in cli("trace", path, status=2).err
            continue
        found = result("trace", path)
        assert found["metrics"].items() >= expected["metrics"].items(), name
        assert found["samples"]["kernel_time_us"] == [us for us in expected["step_kernel_time_us"] if us], name


def test_devices_steps_communication_and_kernels_without_launch(cli):
    save("t.json", *steps(("mm", 30, 0), ("ncclDevKernel_AllReduce", 20, 1)), kernel(999, 500, 10, "stray"))
    rows = [" ".join(line.split()) for line in cli("trace t.json").out.splitlines()]
    assert "GPU 0 Card 70.0 us 960 us 93%" in rows
    assert "GPU 1 Card 40.0 us 980 us 96% 40.0 us 40.0 us" in rows
    assert "ProfilerStep#1 50.0 us 85.0 us 900 us 2" in rows
    assert "mm 1 30.0 us 60% aten::mm" in rows
    assert any("no launch" in row and row.endswith(" 1.") for row in rows)


def test_range_kernel_and_bytes(cli, result):
    save("t.json", *steps(("mm", 30, 0), ("add", 20, 0)))
    assert result("trace t.json --range first")["samples"]["kernel_time_us"] == [30, 30]
    assert result("trace t.json --range aten::add")["samples"]["kernel_time_us"] == [20, 20]
    assert result("trace t.json --kernel ^a --bytes 40000")["metrics"]["bandwidth_gb_s"] == 2
    assert "mm (2)\n  add (2)" in cli("trace t.json --kernel conv", status=2).err
    assert "first (2)" in cli("trace t.json --range last", status=2).err
    assert "--kernel" in cli("trace t.json --kernel (", status=2).err
    assert "overwrite" in cli("trace t.json --json t.json", status=2).err


def test_steps_that_lost_kernels_give_no_median(result):
    save("t.json", *steps(("mm", 30, 0), ("add", 20, 0), count=1)[:-1])
    found = result("trace t.json")
    assert ("kernel_time_us" in found["metrics"], found["warnings"][0]["code"]) == (False, "lost_records")


def test_a_step_that_lost_a_kernel_is_no_change(cli):
    events = steps(("mm", 30, 0), ("add", 20, 0), count=3)
    save("a.json", *events)
    save("b.json", *events[:-1])
    output = cli("trace --diff a.json b.json")
    assert ("No kernel" in output.out, "1 of 3 calls" in output.err) == (True, True)


def test_range_inside_a_cpu_operator(result):
    save("t.json", operator("aten::linear", 0, 50), operator("aten::t", 1, 2), operator("aten::addmm", 5, 40))
    found = result("trace t.json --range aten::addmm")
    assert (found["samples"]["kernel_time_us"], [row["name"] for row in found["kernels"]]) == ([40], ["aten::addmm"])


def test_diff_is_by_call_and_ordered_by_effect(cli):
    save("a.json", *steps(("same", 9, 0), ("mm", 30, 0), ("old", 5, 0)))
    save("b.json", *steps(("same", 9, 0), ("mm", 20, 0), ("new", 40, 0), count=3))
    lines = cli("trace --diff a.json b.json").out.splitlines()
    assert "per call: +25.0 us" in lines[0]
    assert [line.split()[:3] for line in lines[3:]] == [
        ["new", "appeared", "+40.0"],
        ["mm", "changed", "-10.0"],
        ["old", "went", "-5.00"],
    ]
    assert "No kernel" in cli("trace --diff a.json a.json").out


def test_cpu_trace_of_torchs_profiler_and_of_kbench(result):
    matrix = torch.ones(64, 64)
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)) as profiler:
        for _ in range(4):
            (matrix @ matrix).relu()
            profiler.step()
    profiler.export_chrome_trace("theirs.json")
    found = result("trace theirs.json")
    assert {(row["name"], row["count"]) for row in found["kernels"]} == {("aten::matmul", 3), ("aten::relu", 3)}
    assert len(found["samples"]["kernel_time_us"]) == 3

    measured = kbench.measure(lambda: matrix @ matrix, warmup_ms=1, iters=51, trace="ours.json")
    assert result("trace ours.json")["metrics"]["kernel_time_us"] == measured.metrics["kernel_time_raw_us"]


def test_json_that_holds_no_work_is_refused(cli):
    Path("t.json").write_text('[{"name": "x"}]')
    assert "not a Kineto trace" in cli("trace t.json", status=2).err


def test_torch_is_not_imported(cli):
    save("t.json", *steps(("mm", 30, 0)))
    command = [sys.executable, "-X", "importtime", "-m", "kbench", "trace", "t.json"]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert imported & {"msgspec", "torch", "numba"} == {"msgspec"}


def test_viewer_serves_that_one_file_on_loopback(tmp_path):
    trace = tmp_path / "<script>é.json"
    trace.write_bytes(b"[]")
    (tmp_path / "other").touch()
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with TraceServer(trace) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert server.server_address[0] == "127.0.0.1"
        assert get(server.url).read().count(b"<script>") == 1
        assert get(f"{server.url}trace").read() == b"[]"
        for url in (f"{server.url}other", f"{server.url}../other", f"http://127.0.0.1:{server.server_port}/trace"):
            with pytest.raises(urllib.error.HTTPError, match="404"):
                get(url)
        if sys.version_info >= (3, 14):  # the GPU machine's Python has no zstd
            from compression import zstd

            trace.write_bytes(zstd.compress(b"[1]"))
            assert get(f"{server.url}trace").read() == b"[1]"
        server.shutdown()
