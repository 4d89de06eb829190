"""The CUDA branch of measure(), over recorded events and without a GPU.

The host's ranges come from a real capture. Into each, a recorded launch and its kernels are put.
"""

import contextlib
import itertools
import json
import types

import pytest
import torch

import kbench
from kbench.timing import cross_check, first_call, profiler, session, throttle
from kbench.timing.devices import cuda, nvml
from kbench.timing.devices.choose import open_device
from kbench.timing.devices.cpu import Cpu
from kbench.timing.devices.device import OtherClock
from kbench.timing.recording import ATTEMPTS
from kbench.timing.spins import spin_in_python
from kbench.trace.attribute import union_ns
from kbench.trace.read import read_trace
from kbench.trace.survey import survey
from tests.trace.build import kernel, launch

QUICK = {"warmup_ms": 1, "iters": 8, "device": "cuda"}


class RecordedGpu(cuda.Cuda):
    def __init__(self):
        self.torch_device = torch.device("cpu")
        self._properties = types.SimpleNamespace(name="Recorded GPU", L2_cache_size=1 << 20)
        self._pad_operand = torch.zeros(1)
        self.nvml = nvml.Nvml("none")
        self.api_name, self.work = "cudaLaunchKernel", [(2, 3.0), (4, 3.0)]  # starts and durations, in us
        self.damage = []  # a function of the events for each capture, until there are none left
        self.log = []

    def synchronize(self):
        with torch.autograd.profiler.record_function("sync"):
            pass

    def as_current(self):
        return contextlib.nullcontext()

    def free_memory_bytes(self):
        return 1 << 30

    def add_device_events(self, content):
        document = json.loads(content)
        ids, added = itertools.count(1), []
        for host in sorted((e for e in document["traceEvents"] if e["ph"] == "X"), key=lambda e: e["ts"]):
            ts, number = host["ts"], next(ids)
            if host["name"] == "launch":
                added += [
                    launch(number, ts, self.api_name, dur=0.1),
                    *(kernel(number, ts + at, dur) for at, dur in self.work),
                ]
            elif host["name"] == "sync":
                added.append(launch(number, ts, "cudaDeviceSynchronize", dur=0.1))
            elif host["name"] in ("aten::add_", "aten::sum"):  # padding, and the flush
                added += [launch(number, ts, dur=0.1), kernel(number, ts + 1, 1, host["name"])]
        document["traceEvents"] += self.damage.pop(0)(added) if self.damage else added
        return json.dumps(document).encode()

    def call(self):
        self.log.append("profiled" if torch.autograd._profiler_enabled() else "plain")
        with torch.autograd.profiler.record_function("launch"):
            spin_in_python(20 + max(at + dur for at, dur in self.work))


@pytest.fixture
def gpu(monkeypatch):
    device, capture = RecordedGpu(), profiler.capture

    def recorded_capture(on, work, *options):
        content = capture(Cpu(), work, *options)
        return device.add_device_events(content) if on is device else content

    monkeypatch.setattr(profiler, "capture", recorded_capture)
    monkeypatch.setattr(session, "open_device", lambda name: device if name == "cuda" else open_device(name))
    monkeypatch.setattr(cuda, "_PAD_S", 0)
    monkeypatch.setattr(cuda, "_PAD_GROWTH", 2)
    monkeypatch.setattr(throttle, "_PAUSES_S", (0, 0))
    return device


def test_kernel_time_is_the_union_and_wall_time_comes_before_the_profiler(gpu):
    result = kbench.measure(gpu.call, cache="cold", bytes=5000, **QUICK)
    assert result.samples["kernel_time_us"] == [5.0] * 8
    assert (result.metrics["kernel_sum_us"], result.bandwidth_gb_s) == (6.0, 1.0)
    assert [(k.name, k.count) for k in result.kernels] == [("k", 16)]
    assert [phase for phase, _ in itertools.groupby(gpu.log)] == ["plain", "profiled"]
    assert (result.method["captures"], result.method["cache_state"]) == (1, "cold cache (2.10 MB flush)")
    assert result.environment.device_name == "Recorded GPU"


def test_all_wall_times_precede_every_capture(gpu):
    kbench.measure_all({"a": gpu.call, "b": gpu.call}, warmup_ms=1, budget_ms=30, device="cuda")
    del gpu.log[-2:]  # one untimed call of each, to compare their outputs
    assert [phase for phase, _ in itertools.groupby(gpu.log)] == ["plain", "profiled"]


def without(select):
    def damage(events):
        lost = select(events)
        return [event for event in events if not any(event is other for other in lost)]

    return damage


def named(name, events):
    return [event for event in events if event["name"] == name]


LOSSES = {
    "no GPU kernel": without(lambda events: [e for e in events if e["cat"] == "kernel"]),
    "start or the end": lambda events: events[: len(events) // 2],
    "without their kernels": without(lambda events: named("k", events)[-2:]),
    "without their launches": without(lambda events: [events[events.index(named("k", events)[-2]) - 1]]),
    "7 of 8 calls": without(lambda events: events[events.index(named("k", events)[-2]) - 1 :][:3]),
}


@pytest.mark.parametrize("sign", LOSSES)
def test_lost_records_are_retried_and_then_reported(gpu, sign):
    gpu.damage = [LOSSES[sign]] * 2
    result = kbench.measure(gpu.call, **QUICK)
    assert (result.samples["kernel_time_us"], result.method["retries"]) == ([5.0] * 8, 2)
    gpu.damage = [LOSSES[sign]] * ATTEMPTS
    with pytest.raises(kbench.KbenchError, match=f"{sign}.*pass profile=False"):
        kbench.measure(gpu.call, **QUICK)


def test_an_outer_profiler_is_named_as_the_cause(gpu, monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    gpu.damage = [lambda events: []] * ATTEMPTS
    with pytest.raises(kbench.KbenchError, match="runs under nsys"):
        kbench.measure(gpu.call, **QUICK)


def test_recorded_rocm_graph_replays_and_a_short_replay_is_retried(gpu, public_data):
    trace = read_trace(public_data / "traces/mi300x-sglang-graph.json.gz")
    [graph_launch] = [api_call for api_call in trace.api_calls if api_call.name == "hipGraphLaunch"]
    nodes = [event for event in trace.device_work if event.correlation == graph_launch.correlation]
    first_ns = min(node.start_ns for node in nodes)
    gpu.api_name, gpu.work = ("hipGraphLaunch", [((n.start_ns - first_ns) / 1e3, n.duration_ns / 1e3) for n in nodes])
    gpu.damage = [without(lambda events: named("k", events)[-1:])]
    result = kbench.measure(gpu.call, **{**QUICK, "iters": 3})
    assert result.kernel_time_us == pytest.approx(union_ns(nodes) / 1e3, abs=0.05)
    assert (result.kernels[0].count, result.method["retries"]) == (3 * 544, 1)


def test_work_on_another_gpu_is_refused(gpu):
    gpu.damage = [lambda events: [{**e, "pid": 1} if e["name"] == "k" else e for e in events]]
    with pytest.raises(kbench.KbenchError, match="another GPU"):
        kbench.measure(gpu.call, **QUICK)


def test_cpu_code_in_a_process_that_uses_cuda_is_measured_on_the_cpu(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "_device_in_use", lambda cases: gpu)
    matrix = torch.ones(128, 128)
    functions = {"gpu": gpu.call, "cpu": lambda: matrix @ matrix}
    results = kbench.measure_all(functions, warmup_ms=1, iters=8, trace=tmp_path / "t.json")
    assert results["gpu"].kernel_time_us == 5.0
    assert results["cpu"].environment.device_name == Cpu().name
    names = [event["name"] for event in json.loads((tmp_path / "t.json").read_bytes())["traceEvents"]]
    assert (names.count("call: gpu"), names.count("call: cpu")) == (8, 8)
    assert kbench.measure(functions["cpu"], **QUICK).kernel_time_us is None


def through_the_driver(events):
    """As cuGraphLaunch leaves them: the kernels, and no launch."""
    return [event for event in events if event["name"] != "cudaGraphLaunch"]


def test_work_with_no_launch_record_is_timed_alike_live_and_from_the_trace(gpu, tmp_path):
    gpu.api_name, gpu.damage = "cudaGraphLaunch", [through_the_driver]
    result = kbench.measure(gpu.call, setup=gpu.call, cache="cold", trace=tmp_path / "t.json", **QUICK)
    assert (result.samples["kernel_time_us"], result.method["retries"]) == ([5.0] * 8, 0)
    [read_back] = survey(tmp_path / "t.json")
    assert (read_back.result.samples["kernel_time_us"], read_back.result.warnings) == ([5.0] * 8, [])


@pytest.mark.parametrize("lost_count", [1, 2])
def test_lost_kernels_are_caught_even_where_no_launch_is_recorded(gpu, lost_count):
    lose = without(lambda events: named("k", events)[-lost_count:])
    gpu.api_name, gpu.damage = "cudaGraphLaunch", [lambda events: lose(through_the_driver(events)), through_the_driver]
    result = kbench.measure(gpu.call, **QUICK)
    assert (result.samples["kernel_time_us"], result.method["retries"]) == ([5.0] * 8, 1)


@pytest.mark.parametrize("runtime", ["hip", "cuda"])
def test_only_on_rocm_is_a_copy_to_the_host_filed_under_the_hosts_index(gpu, runtime):
    def as_copies(events):
        copy = {"name": "Memcpy DtoH (Device -> Host)", "cat": "gpu_memcpy", "pid": 1}
        return [e | (copy if e["name"] == "k" else {"name": e["name"].replace("cuda", runtime)}) for e in events]

    gpu.api_name, gpu.damage = "cudaMemcpyAsync", [as_copies]
    with pytest.raises(kbench.KbenchError, match="another GPU") if runtime == "cuda" else contextlib.nullcontext():
        assert kbench.measure(gpu.call, **QUICK).kernel_time_us == 5.0


def report(gpu, monkeypatch, state):
    """Has NVML give the reason and the clock that `state` returns."""
    gpu.nvml._handle = "handle"
    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetMaxClockInfo", lambda *_: 2000)
    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetClockInfo", lambda *_: state()[1])
    monkeypatch.setattr(
        nvml.pynvml,
        "nvmlDeviceGetCurrentClocksThrottleReasons",
        lambda _: getattr(nvml.pynvml, f"nvmlClocksThrottleReason{state()[0]}"),
    )


def codes(result):
    return {notice.code for notice in result.warnings}


@pytest.mark.parametrize(
    ("reason", "clock_mhz", "warns", "retakes"),
    [("GpuIdle", 1410, False, None), ("SwPowerCap", 1980, True, None), ("SwPowerCap", 1410, True, 2)],
)
def test_a_lasting_limit_still_gives_a_time_and_idling_is_no_limit(gpu, monkeypatch, reason, clock_mhz, warns, retakes):
    report(gpu, monkeypatch, lambda: (reason, clock_mhz))
    result = kbench.measure(gpu.call, **QUICK)
    assert (result.kernel_time_us, "throttling" in codes(result)) == (5.0, warns)
    assert (result.method.clock_mhz, result.method.throttled_retakes) == (clock_mhz, retakes)


def test_kernel_times_taken_while_throttled_are_taken_again(gpu, monkeypatch):
    def state():
        if not torch.autograd._profiler_enabled():
            return "None", 2000
        return ("SwThermalSlowdown", 1000) if gpu.damage else ("None", 1900)

    report(gpu, monkeypatch, state)
    gpu.damage = [lambda events: [e | {"dur": 2 * e["dur"]} if e["name"] == "k" else e for e in events]]
    result = kbench.measure(gpu.call, **QUICK)
    assert (result.samples["kernel_time_us"], result.method.throttled_retakes) == ([5.0] * 8, 1)
    assert (result.method.clock_mhz, result.method.lowest_clock_mhz, result.method.wall_clock_mhz) == (1900, 1900, 2000)
    assert not codes(result) & {"throttling", "no_clocks"}


def test_wall_times_taken_while_throttled_are_taken_again(gpu, monkeypatch):
    blocks = iter([[70.0] * 8, [50.0] * 8])
    taken = []
    monkeypatch.setattr(session.Runner, "wall_times_us", lambda *_: taken.append(1) or next(blocks))
    report(gpu, monkeypatch, lambda: ("HwSlowdown", 500) if len(taken) == 1 else ("None", 2000))
    assert kbench.measure(gpu.call, **QUICK).samples["wall_time_us"] == [50.0] * 8


def test_a_mig_slice_reads_its_whole_gpu_and_a_silent_driver_is_reported(gpu, monkeypatch):
    def handle_by_uuid(uuid):
        if uuid != "MIG-1234":
            raise nvml.pynvml.NVMLError(nvml.pynvml.NVML_ERROR_NOT_FOUND)
        return "slice"

    assert "no_clocks" in codes(kbench.measure(gpu.call, **QUICK))
    monkeypatch.setattr(nvml.pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetHandleByUUID", handle_by_uuid)
    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", {"slice": "whole"}.get)
    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetClockInfo", lambda handle, _: {"whole": 1410}[handle])
    assert (nvml.Nvml("1234").clock_mhz(), nvml.Nvml("5678").clock_mhz()) == (1410, None)


def test_the_first_call_waits_for_every_gpu_in_use_and_wakes_no_other(monkeypatch):
    waited_for = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: index != 1, raising=False)
    monkeypatch.setattr(torch.cuda, "synchronize", waited_for.append)
    first_call.first_call(session.Case(name="case", fn=lambda: waited_for.append("call")))
    assert waited_for == [0, 2, "call", 0, 2]


def test_kineto_is_held_against_each_other_clock(gpu, monkeypatch):
    readings = {"same": 5.0, "with its overhead": 7.9, "too long": 8.5, "too short": 4.7}
    clocks = [OtherClock(name, lambda _, time_us=time_us: time_us, 3) for name, time_us in readings.items()]
    monkeypatch.setattr(gpu, "other_clocks", lambda: [*clocks, OtherClock("broken", lambda _: 1 / 0, 3)])
    monkeypatch.setattr(gpu, "spin_kernel", lambda: lambda _: gpu.call())
    monkeypatch.setattr(cross_check, "_SPINS_US", (5,))
    monkeypatch.setattr(cross_check, "Settings", lambda **_: session.Settings(**QUICK))
    checks, _ = cross_check.cross_check(gpu)
    spin_checks = [check for check in checks if check.kernel.startswith("spin")]
    assert [check.clock for check in spin_checks if check.agrees] == ["same", "with its overhead"]
    assert "ZeroDivisionError" in spin_checks[-1].error
    assert not any(check.agrees for check in checks if check.kineto_us is None)


def test_each_input_gets_a_graph_and_only_replays_are_timed(gpu, monkeypatch):
    eager, replayed = [], []

    class Graph:
        def replay(self):
            replayed.append(self.argument)
            gpu.call()

    @contextlib.contextmanager
    def capturing(graph, **options):
        yield
        graph.argument = eager[-1]

    for name in ("Stream", "stream", "device", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    result = kbench.measure(eager.append, inputs=[("a",), ("b",)], cuda_graph=True, **QUICK)
    assert (result.kernel_time_us, result.method["cuda_graph"], replayed[-8:]) == (5.0, True, ["a", "b"] * 4)
    assert eager == ["a", *"abaaa", *"ab"]  # the first call, those that set libraries up, and the captures
