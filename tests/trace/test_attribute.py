import random

import pytest

from kbench.trace.attribute import cpu_calls, device_calls, union_ns
from kbench.trace.completeness import lost_records
from tests.trace.build import annotation, event, kernel, launch, operator, trace_of


def calls_of(trace, attribute=device_calls):
    return attribute(trace, [event for event in trace.host_ranges if event.name == "call"])


def test_work_belongs_to_the_call_that_launched_it_whenever_and_on_whichever_thread():
    trace = trace_of(
        annotation("call", 100, 10),
        annotation("call", 200, 10),
        launch(1, 90),  # a flush, which runs during the first call
        kernel(1, 101, 50),
        launch(2, 105),
        kernel(2, 201, 3),
        launch(3, 205, tid=2),
        kernel(3, 150, 4, cat="gpu_memset"),
        event("gpu_user_annotation", "call", 100, 500, 7, 0, correlation=2),
    )
    assert [call.busy_ns for call in calls_of(trace)] == [3000, 4000]


def test_overlapping_kernels_give_union_sum_and_span():
    work = [kernel(1, 20, 10), kernel(1, 25, 10), kernel(1, 50, 5)]
    [call] = calls_of(trace_of(annotation("call", 0, 10), launch(1, 1, "cudaGraphLaunch"), *work))
    assert (call.busy_ns, call.sum_ns, call.span_ns) == (20_000, 25_000, 35_000)


@pytest.mark.parametrize("seed", range(20))
def test_union_counts_each_covered_microsecond_once(seed):
    draw = random.Random(seed)
    spans = [(draw.randrange(100), draw.randrange(15)) for _ in range(draw.randrange(20))]
    covered = {tick for start, length in spans for tick in range(start, start + length)}
    assert union_ns(trace_of(*(kernel(1, *span) for span in spans)).device_work) == 1000 * len(covered)


def test_cpu_work_is_the_outermost_operators_inside_any_wrappers():
    trace = trace_of(
        annotation("call", 0, 100),
        operator("Torch-Compiled Region: 0/0", 1, 90),
        operator("MyFunction", 2, 50),
        annotation("my::label", 3, 45),
        operator("aten::linear", 10, 20),
        operator("aten::t", 10, 2),
        operator("aten::addmm", 15, 10),
        operator("graph_0_cpp_fused_relu_0", 60, 5),
    )
    [call] = calls_of(trace, cpu_calls)
    assert [work.name for work in call.work] == ["aten::linear", "graph_0_cpp_fused_relu_0"]
    assert call.busy_ns == 25_000


def two_calls():
    events = {
        "sync before": launch(1, 5, "cudaDeviceSynchronize"),
        "sync after": launch(99, 300, "cudaDeviceSynchronize"),
    }
    for n in (1, 2):
        ts, base = 100 * n, 10 * n
        events |= {
            f"call {n}": annotation("call", ts, 20),
            f"launch {n}": launch(base, ts + 1, "hipExtModuleLaunchKernel"),
            f"kernel {n}": kernel(base, ts + 5, 2),
            f"graph launch {n}": launch(base + 1, ts + 3, "cudaGraphLaunch"),
            f"node a {n}": kernel(base + 1, ts + 8, 2),
            f"node b {n}": kernel(base + 1, ts + 11, 2),
            f"copy call {n}": launch(base + 2, ts + 5, "cudaMemcpyAsync"),
            f"copy {n}": kernel(base + 2, ts + 14, 1, cat="gpu_memcpy"),
            f"empty copy {n}": launch(base + 3, ts + 7, "cudaMemcpyAsync"),
            f"host callback {n}": launch(base + 4, ts + 9, "cudaLaunchHostFunc"),
            f"outer launch {n}": launch(base + 5, ts + 11, dur=4),
            f"driver launch {n}": launch(base + 6, ts + 12, "cuLaunchKernelEx"),
            f"driver kernel {n}": kernel(base + 6, ts + 16, 1),
        }
    return events


def problem_in(events):
    trace = trace_of(*events.values())
    return lost_records(trace, calls_of(trace), [0, 0])


def test_whole_capture_passes_even_with_a_stray_kernel_before_it():
    assert problem_in(two_calls() | {"stray": kernel(0, 101, 1)}) is None


@pytest.mark.parametrize("call", [1, 2])
@pytest.mark.parametrize(
    ("lost", "sign"),
    [
        ("kernel", "without their kernels"),
        ("driver kernel", "without their kernels"),
        ("launch", "without their launches"),
        ("node b", "replays of one graph"),
        ("copy", "a copy was recorded"),
    ],
)
def test_each_lost_record_is_noticed(lost, sign, call):
    events = two_calls()
    del events[f"{lost} {call}"]
    assert sign in problem_in(events)


@pytest.mark.parametrize(
    ("field", "value", "sign"), [("ts", 0, "no start"), ("dur", 0, "no duration"), ("dur", 1e6, "longer than")]
)
def test_impossible_times_are_noticed(field, value, sign):
    events = two_calls()
    events["kernel 2"][field] = value
    assert sign in problem_in(events)
