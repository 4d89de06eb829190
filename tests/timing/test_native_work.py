"""Work that is no torch operator on the calling thread: what counts as a kernel, and under which name."""

import ctypes
import functools
import hashlib
import itertools
import json
import math
import operator
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import scipy.linalg
import torch

import kbench
from kbench.timing.native.survey import _Spans
from kbench.timing.spins import custom_operator_spin, numba_spin, operator_spin, spin_in_python
from kbench.torch_private import light_range

QUICK = {"warmup_ms": 1, "iters": 12, "device": "cpu"}
ARRAY, TENSOR = np.ones((200, 200)), torch.ones(200, 200)
HOLDER = types.SimpleNamespace(arrays=[ARRAY, ARRAY], numbers=list(range(20_000)), text="x" * 500_000)
LIBC = ctypes.CDLL(None)


def rows(fn, **options):
    """Each kernel's launches per call."""
    result = kbench.measure(fn, **{**QUICK, **options})
    return {kernel.name: kernel.count / result.metrics["calls"] for kernel in result.kernels}


class Registry:
    def __contains__(self, key):
        return spin_in_python(50)


REGISTRY = Registry()


def assign(array):
    array[:] = 2


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda: ARRAY @ ARRAY, {"numpy: a @ b": 1}),
        (lambda: ARRAY + 2 * ARRAY, {"numpy: a + b": 1, "numpy: a * b": 1}),
        (lambda: -HOLDER.arrays[0] < ARRAY.T, {"numpy: -a": 1, "numpy: a < b": 1}),
        (lambda: ARRAY * 2 if HOLDER else ARRAY * 3, {"numpy: a * b": 1}),
        (lambda: TENSOR.numpy() @ TENSOR.numpy(), {"native: a @ b": 1}),
        (functools.partial(assign, ARRAY.copy()), {"numpy: a[i] = b": 1}),
        (lambda: np.exp(ARRAY), {"numpy::exp": 1}),
        (functools.partial(np.dot, ARRAY, ARRAY), {"numpy::dot": 1}),
        (ARRAY.cumsum, {"numpy::ndarray.cumsum": 1}),
        (lambda: np.add.reduce(ARRAY), {"numpy::add.reduce": 1}),
        (lambda: operator.matmul(ARRAY, ARRAY), {"numpy::matmul": 1}),
        (lambda: list(map(np.sin, HOLDER.arrays)), {"numpy::sin": 1}),
        (lambda: sum(HOLDER.arrays), {"numpy::sum": 1}),
        (lambda: functools.reduce(np.add, HOLDER.arrays), {"numpy::add": 1}),
        (lambda: functools.reduce(operator.add, HOLDER.arrays), {"native: reduce()": 1}),
        (lambda: math.prod(HOLDER.arrays), {"numpy::prod": 1}),
        (lambda: list(itertools.accumulate(HOLDER.arrays)), {"native: accumulate()": 1}),
        (lambda: list(itertools.starmap(np.add, [HOLDER.arrays])), {"numpy::add": 1}),
        (lambda: scipy.linalg.blas.dgemm(1.0, ARRAY, ARRAY), {"f2py::dgemm": 1}),
        (lambda: LIBC.strlen(b"x" * 100_000), {"ctypes::strlen": 1}),
        (lambda: hashlib.sha256(ARRAY), {"hashlib::openssl_sha256": 1}),
        (lambda: TENSOR.sin() @ TENSOR.cos(), {"aten::sin": 1, "aten::cos": 1, "aten::matmul": 1}),
    ],
)
def test_native_work_has_a_row(fn, expected):
    found = rows(fn)
    assert {name: found.get(name) for name in expected} == expected
    assert not [name for name in found.keys() - expected.keys() if not name.startswith("aten::")]


@pytest.mark.parametrize(
    "fn",
    [
        lambda: spin_in_python(200),
        lambda: time.sleep(0.0005),
        lambda: LIBC.usleep(2000),
        lambda: sorted(HOLDER.numbers),
        lambda: -1 in HOLDER.numbers,
        lambda: HOLDER.text + HOLDER.text,
        lambda: [0] * len(HOLDER.text),
        lambda: sum(number for number in HOLDER.numbers),
        lambda: [number for number in map(abs, HOLDER.numbers)],  # noqa: C416
        lambda: [spin_in_python(50) in REGISTRY for _ in range(3)],
        lambda: json.dumps(HOLDER.numbers),
    ],
)
def test_python_sleeping_and_waiting_are_overhead(fn):
    result = kbench.measure(fn, bytes=8000, **QUICK)
    assert (result.kernel_time_us, result.bandwidth_gb_s, result.kernels) == (None, None, [])
    assert result.wall_time_us > 0 and result.warnings[0].code == "no_kernels"


def unpacked(spin):
    first, second = map(spin, (1000, 1000))
    return first, second


@pytest.mark.parametrize(
    "run_twice",
    [unpacked, lambda spin: [*map(spin, (1000, 1000))], lambda spin: [[done] for done in map(spin, (1000, 1000))]],
)
def test_native_steps_of_a_lazy_iterator_count(run_twice):
    spin = numba_spin()
    assert 1800 < kbench.measure(lambda: (run_twice(spin), spin_in_python(5000)), **QUICK).kernel_time_us < 5000


def test_a_sum_over_a_generator_counts_its_additions():
    assert set(rows(lambda: sum(2 * array for array in HOLDER.arrays * 2))) == {"native: sum()", "numpy: a * b"}
    assert set(rows(lambda: sum(2 * tensor for tensor in [TENSOR] * 4))) >= {"aten::add", "aten::mul"}


def test_an_autograd_function_that_only_runs_python_is_overhead():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            return tensor.sign()

        @staticmethod
        def backward(context, gradient):
            spin_in_python(5000)
            return gradient

    leaf = torch.ones(8, requires_grad=True)
    assert kbench.measure(lambda: StraightThrough.apply(leaf).sum().backward(), **QUICK).kernel_time_us < 2500


def leaf_event(duration_us):
    with light_range("any name at all"):
        spin_in_python(duration_us)


@pytest.mark.parametrize(
    ("make_spin", "name"),
    [
        (numba_spin, "numba::spin"),
        (lambda: functools.partial(custom_operator_spin(), TENSOR), "kbench::custom_spin"),
        (lambda: functools.partial(custom_operator_spin(), TENSOR.clone().requires_grad_()), "kbench::custom_spin"),
        (lambda: leaf_event, "any name at all"),
    ],
)
def test_a_kernel_behind_python_counts_whole_and_alone(make_spin, name, tmp_path, cli):
    spin = make_spin()
    result = kbench.measure(lambda: (spin_in_python(3000), spin(500)), trace="t.json", **QUICK)
    assert 475 <= result.kernel_time_us < 3000
    assert [(kernel.name, kernel.count) for kernel in result.kernels] == [(name, 12)]
    events = json.loads((tmp_path / "t.json").read_bytes())["traceEvents"]
    assert sum(event["name"] == name and "kbench_call" in event["args"] for event in events) == 12
    [surveyed] = json.loads(cli("trace t.json --json -").out)["results"]
    assert surveyed["metrics"]["kernel_time_us"] == pytest.approx(result.metrics["kernel_time_raw_us"])


def test_python_that_native_code_calls_back_is_overhead():
    spin = numba_spin()

    @numba.njit
    def with_callback():
        spin(500)
        with numba.objmode():
            spin_in_python(3000)
        spin(500)

    assert 950 <= kbench.measure(with_callback, **QUICK).kernel_time_us < 3000


def test_an_exception_ends_its_kernel():
    def call():
        for step in (lambda: (ARRAY + 1)[np.full(5000, 999)], lambda: np.dot(ARRAY, ARRAY[:3])):
            try:
                step()
            except (IndexError, ValueError):
                spin_in_python(3000)

    result = kbench.measure(call, **QUICK)
    assert result.kernel_time_us < 3000 and "numpy::dot" in [kernel.name for kernel in result.kernels]


def test_one_line_that_calls_python_and_native_code_in_turn():
    steps = [functools.partial(spin_in_python, 3000), functools.partial(numba_spin(), 500), dict]
    assert 475 <= kbench.measure(lambda: [step() for step in steps], **QUICK).kernel_time_us < 3000


def test_work_that_only_a_later_input_does_is_found():
    spin = numba_spin()
    found = rows(lambda is_last: spin(20) if is_last else TENSOR.sum(), inputs=[(False,)] * 11 + [(True,)])
    assert found["numba::spin"] == 1 / 12


def test_code_that_was_compiled_earlier_counts():
    compiled = torch.compile(lambda x: x.sin().cos())
    compiled(TENSOR)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert rows(compiled, inputs=[(TENSOR,)]) == {"inductor::cpp_fused_cos_sin_0": 1}


@pytest.mark.parametrize("make_spin", [operator_spin, numba_spin])
def test_a_worker_thread_counts(make_spin):
    spin = make_spin()
    with ThreadPoolExecutor(1) as pool:
        result = kbench.measure(lambda: (pool.submit(spin, 3000).result(), spin(3000)), **QUICK)
    assert result.kernel_time_us > 4000 and [kernel.count for kernel in result.kernels] == [24]


def test_an_unrelated_thread_does_not_count():
    stop = threading.Event()

    def load():
        while not stop.is_set():
            TENSOR.cos()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(load)
        try:
            found = rows(lambda: (TENSOR.sin(), time.sleep(0.001)))
        finally:
            stop.set()
    assert found == {"aten::sin": 1}


def test_other_monitoring_tools_keep_their_events():
    tool, lines = sys.monitoring.COVERAGE_ID, []
    if sys.monitoring.get_tool(tool):
        pytest.skip("a coverage tool is running")

    def call():
        return ARRAY @ ARRAY

    sys.monitoring.use_tool_id(tool, "coverage")
    sys.monitoring.register_callback(tool, sys.monitoring.events.LINE, lambda *place: lines.append(place))
    sys.monitoring.set_local_events(tool, call.__code__, sys.monitoring.events.LINE)
    try:
        assert rows(call) == {"numpy: a @ b": 1}
        lines.clear()
        call()
    finally:
        sys.monitoring.set_local_events(tool, call.__code__, 0)
        sys.monitoring.free_tool_id(tool)
    assert len(lines) == 1 and "kbench" not in map(sys.monitoring.get_tool, range(6))


def test_at_a_debuggers_prompt():
    program = "import kbench, numpy\na = numpy.ones((99, 99))\nbreakpoint()\nprint('went', 'on')"
    typed = "p kbench.measure(lambda: a @ a, warmup_ms=1, iters=6).kernels[0].name\ncontinue\n"
    output = subprocess.run([sys.executable, "-c", program], input=typed, capture_output=True, text=True, check=True)
    assert "'numpy: a @ b'" in output.stdout and "went on" in output.stdout


def test_an_update_in_place_is_named_by_what_it_updates(monkeypatch):
    monkeypatch.setattr("kbench.timing.native.survey._SLOW_NS", 0)
    monkeypatch.setattr("kbench.timing.native.survey._SURELY_SLOW_NS", 0)
    holder, counts = types.SimpleNamespace(count=0, array=np.ones(9)), {"calls": 0}

    def fn():
        holder.count -= 1
        counts["calls"] += 1
        holder.array *= 1

    names = {kernel.name for kernel in kbench.measure(fn, **QUICK).kernels}
    assert {name for name in names if name.endswith("= b") and "a[i]" not in name} == {"numpy: a *= b"}


def test_no_bytecode_in_torchs_own_code_is_a_kernel_however_slow(monkeypatch):
    monkeypatch.setattr("kbench.timing.native.survey._SLOW_NS", 0)
    monkeypatch.setattr("kbench.timing.native.survey._SURELY_SLOW_NS", 0)
    source = "def fn(): return str(1) == str(2)"
    for module, is_kernel in (("torch.somewhere", False), ("mine", True)):
        exec(source, namespace := {"__name__": module})
        assert (
            "native: a == b" in {kernel.name for kernel in kbench.measure(namespace["fn"], **QUICK).kernels}
        ) == is_kernel


def test_a_wait_that_another_program_hides_once_is_still_a_wait():
    spans = _Spans()
    for was_only_evicted in (False, True, False, False):
        spans.add(2_000_000, 10_000, was_only_evicted)
    assert spans.is_waiting


def test_sums_of_plain_numbers_are_no_kernels_however_slow(monkeypatch):
    """On a busy machine a cold bytecode can take as long as a small kernel."""
    monkeypatch.setattr("kbench.timing.native.survey._SLOW_NS", 0)
    monkeypatch.setattr("kbench.timing.native.survey._SURELY_SLOW_NS", 0)

    def array():
        return ARRAY

    def number():
        return 3

    def fn():
        TENSOR.size()[:-1], TENSOR.numel() - 1
        return time.perf_counter() + len(ARRAY) - math.sqrt(float(2)) - number(), len(ARRAY) * array()

    names = {kernel.name for kernel in kbench.measure(fn, **QUICK).kernels}
    assert names & {"native: a + b", "native: a - b", "native: a * b", "native: a[i]"} == {"native: a * b"}


def test_a_kernel_that_other_programs_push_aside_is_not_taken_for_a_wait(monkeypatch):
    evictions = itertools.count()
    monkeypatch.setattr("kbench.timing.native.survey.process_time_ns", lambda: 0)
    monkeypatch.setattr("kbench.timing.native.survey._context_switches", lambda: (0, next(evictions)))
    assert kbench.measure(functools.partial(numba_spin(), 500), **QUICK).kernel_time_us > 450
