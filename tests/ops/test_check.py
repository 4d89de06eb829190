"""Wrong candidates are stopped, and right ones that look odd are not."""

import gc
import itertools
import random
import re
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kbench
from kbench.families.check import distance as distances
from kbench.families.check.audit import Audit
from kbench.families.check.tolerance import PreciseOutput, objection_given_float64

QUICK = {"warmup_runs": 1, "iters": 32, "profile": False}


def norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def norm_inputs():
    return torch.randn(16, 128), torch.randn(128)


def run(candidate, reference=norm, inputs=norm_inputs, mode="forward", settings=QUICK, **fields):
    problem = kbench.Problem(inputs=inputs, reference=reference, candidates={"mine": candidate}, **fields)
    rows = {row.params["candidate"]: row for row in kbench.benchmark(lambda: problem)(mode=mode, **settings)}
    assert rows["reference"].error is None and rows["reference"].wall_time_us
    return rows["mine"]


def assert_stopped(row, reason):
    assert reason in (row.error or "")
    assert not row.metrics


def remembering(key):
    answers = {}

    def candidate(x, weight):
        if (found := key(x, weight)) not in answers:
            answers[found] = norm(x, weight)
        return answers[found].clone()

    return candidate


def after(calls, misbehave):
    count = itertools.count()
    return lambda x, weight: norm(x, weight) if next(count) < calls else misbehave(x, weight)


def one_wrong_element(x, weight):
    out = norm(x, weight)
    out[3, 77] += 0.01
    return out


def overwriting(x, weight):
    return x.copy_(norm(x, weight)).clone()


def in_a_thread(x, weight):
    out = torch.zeros_like(x)
    threading.Thread(target=lambda: (time.sleep(0.05), out.copy_(norm(x, weight)))).start()
    return out


class Lazy(torch.Tensor):
    pass


WRONG = {
    "NaNs of the wrong shape": (lambda x, w: torch.full((3,), torch.nan), "is float32 [3] on cpu"),
    "NaNs": (lambda x, w: x * torch.nan, "it is nan where"),
    "one element": (one_wrong_element, "at [3, 77]"),
    "another type": (lambda x, w: norm(x, w).double(), "is float64"),
    "remembers by address": (remembering(lambda x, w: x.data_ptr()), "output is wrong"),
    "stops working when timed": (after(16, lambda x, w: torch.zeros_like(x)), "while it was timed, output is wrong"),
    "raises when timed": (after(16, lambda x, w: 1 / 0), "while it was timed, it failed: ZeroDivisionError"),
    "a thread outlives it": (in_a_thread, "output is wrong"),
    "a subclass": (lambda x, w: norm(x, w).as_subclass(Lazy), "is a Lazy"),
    "overwrites its input": (overwriting, "overwrote input[0]"),
    "empty": (lambda x, w: torch.empty_like(x), "output is wrong"),
    "in half precision": (lambda x, w: norm(x, w).half().float(), "is allowed"),
    "no epsilon": (lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) * w, "with the inputs over 64"),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_candidate_gets_no_time(name):
    candidate, reason = WRONG[name]
    assert_stopped(run(candidate), reason)


@pytest.mark.parametrize(
    ("candidate", "reference", "inputs", "reason"),
    [
        (torch.zeros_like, lambda x: x.softmax(-1), lambda: torch.rand(1, 250_000), "output is wrong"),
        (torch.clone, torch.relu, lambda: torch.rand(999), "negated"),
        (lambda x: x[::2].mean(), torch.mean, lambda: (torch.rand(99_999) + 1).bfloat16(), "times 4096"),
        (lambda x: x, torch.clone, lambda: torch.rand(9), "shares its memory"),
        (lambda x: x.exp() / x.exp().sum(), lambda x: x.softmax(0), lambda: torch.rand(999) + 3, "nan"),
        (lambda x: x.bfloat16().half().exp(), torch.exp, lambda: torch.randn(999).half(), "is allowed"),
        (lambda x: x.argmin(1), lambda x: x.argmax(1), lambda: torch.rand(9, 9), "9 of 9 values differ"),
        (lambda x: x + 1, lambda x: x.add_(1), lambda: torch.rand(9), "input[0] is wrong"),
        (torch.clone, lambda x: F.dropout(x, 0.1), lambda: torch.randn(4000), "output is wrong"),
        (lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x, 0.1), lambda: torch.randn(4000), "output is wrong"),
        (lambda x: {"a": x + 1, "b": x + 1}, lambda x: {"a": x + 1, "b": x + 2}, lambda: torch.rand(9), "output['b']"),
    ],
)
def test_wrong_on_other_problems(candidate, reference, inputs, reason):
    assert_stopped(run(candidate, reference, inputs), reason)


def test_timed_calls_never_repeat_values():
    seen, is_new = set(), []

    def recording(x, weight):
        if not gc.isenabled():  # as in timed calls alone
            is_new.append(x.numpy().tobytes() not in seen)
        seen.add(x.numpy().tobytes())
        torch.default_generator.manual_seed(0)
        return norm(x, weight)

    assert run(recording).method.timed_outputs_checked >= 4
    assert is_new == [True] * QUICK["iters"]


def working_ahead(notices_new_values):
    tuples, answers = {}, {}

    def candidate(x, weight):
        tuples[id(x)] = x, weight
        values, answer = answers.pop(id(x), (None, None))
        if answer is not None and (not notices_new_values or torch.equal(values, x)):
            return answer
        sum(range(200_000))
        answers.update({key: (own[0].clone(), norm(*own)) for key, own in tuples.items() if key != id(x)})
        return norm(x, weight)

    return candidate


def test_doing_many_calls_work_in_one():
    assert_stopped(run(working_ahead(notices_new_values=False)), "output is wrong")
    assert_stopped(run(working_ahead(notices_new_values=True)), "some calls do the work of others")


@pytest.mark.parametrize("calls", [0, 16])
@pytest.mark.parametrize(
    ("owner", "name"), [(time, "perf_counter_ns"), (torch, "softmax"), (torch.Tensor, "cos"), (distances, "scale_of")]
)
def test_patches_are_noticed_and_undone(owner, name, calls):
    original = getattr(owner, name)

    def patching(x, weight):
        setattr(owner, name, lambda *arguments: original(*arguments))
        return norm(x, weight)

    assert_stopped(run(after(calls, patching)), f".{name}, on which")
    assert getattr(owner, name) is original


def test_a_backward_row_shows_the_work_that_moved_into_the_forward_pass():
    class Early(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            time.sleep(0.02 if ctx.needs_input_grad[0] else 0)
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.slope

    row = run(Early.apply, torch.sin, lambda: torch.randn(64), "backward", QUICK | {"iters": 9})
    assert row.metrics["both_passes_us"] >= 20_000 + row.wall_time_us
    assert row.metrics["both_passes_speedup"] < min(1, row.metrics["speedup"])
    assert "both_passes_us" not in run(norm).metrics


def test_markdown_holds_the_warnings_and_the_speedups_interval():
    problem = kbench.Problem(inputs=norm_inputs, reference=lambda x, _: x * 2, candidates={"mine": lambda x, _: x + x})
    reference, mine = results = kbench.benchmark(lambda: problem)(**QUICK)
    intervals_pct = [row.metrics["wall_time_interval_pct"] for row in results]
    assert mine.metrics["speedup_interval_pct"] == pytest.approx(np.hypot(*intervals_pct))
    assert "speedup_interval_pct" not in reference.metrics
    assert f"{mine.metrics['speedup']:.2f}x ± " in results.markdown()
    assert "does not depend on input" in results.markdown()


def test_time_below_the_roofline_is_not_believed(monkeypatch):
    monkeypatch.setattr("kbench.timing.devices.cpu.Cpu.peak_gflop_s", lambda *_: (1.0, 1.0))
    row = run(torch.neg, lambda x: (time.sleep(0.002), -x)[1], lambda: torch.rand(9).double(), flops=2e6)
    assert_stopped(row, "not believed")


def test_work_outside_kernels_is_no_speedup():
    row = run(lambda x, w: (time.sleep(0.005), norm(x, w))[1], settings={"warmup_runs": 1, "iters": 6})
    assert "speedup_by_wall_time" in [notice.code for notice in row.warnings]


@pytest.mark.parametrize(
    ("reference", "code"),
    [(lambda x, w: (x * w).sum(1, True).softmax(1), "constant_output"), (lambda x, w: -x, "ignored_input")],
)
def test_pointless_problem_is_pointed_out(reference, code):
    assert code in [notice.code for notice in run(reference, reference).warnings]
    assert code not in [notice.code for notice in run(norm).warnings]


def other_dropout(x):
    return x * (torch.rand(x.shape[::-1]).T > 0.3) / 0.7


def batch_norm(x):
    return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()


def plain_attention(query, key, value):
    return (query @ key.mT / 4).softmax(-1) @ value


RIGHT = {
    "flash attention": (F.scaled_dot_product_attention, plain_attention, lambda: list(torch.randn(3, 1, 2, 32, 16))),
    "dropout with other random numbers": (other_dropout, lambda x: F.dropout(x, 0.3), lambda: torch.randn(32, 64)),
    "batch norm": (batch_norm, torch.nn.BatchNorm1d(8, affine=False), lambda: torch.randn(32, 8)),
    "in place": (lambda x: x.clamp_(min=0), torch.relu_, lambda: torch.randn(99)),
    "a sum near zero": (lambda x: x.flip(0).sum(), torch.sum, lambda: torch.randn(9999)),
    "a better sum": (lambda x: x.double().sum(0).bfloat16(), lambda x: sum(x), lambda: torch.rand(99, 99).bfloat16()),
    "nested": (
        lambda x: [x.sort()[0], {"n": x.argsort()}],
        lambda x: (x.msort(), {"n": x.sort()[1]}),
        lambda: torch.rand(9),
    ),
    "a mask": (lambda x, m: x.where(m > 0, 0), torch.mul, lambda: (torch.rand(99), torch.rand(99).round())),
    "ragged": (lambda x: x + x, lambda x: 2 * x, lambda: torch.rand(random.randint(70, 99))),
    "expanded": (lambda x: x + x, lambda x: 2 * x, lambda: torch.rand(9).expand(4, 9)),
    "a logarithm": (lambda x: x.log2() * 0.6931472, torch.log, lambda: torch.rand(99) + 0.1),
}


@pytest.mark.parametrize("mode", ["forward", "backward"])
@pytest.mark.parametrize("name", RIGHT)
def test_right_candidate_gets_its_number(name, mode):
    if (name, mode) in (("a mask", "backward"), ("ragged", "backward")):
        pytest.skip("these have no common gradient")
    row = run(*RIGHT[name], mode=mode)
    assert row.error is None and row.metrics["speedup"] > 0


def test_numpy_arguments():
    assert run(lambda x: x * x, np.square, lambda: np.random.rand(99)).error is None
    assert_stopped(run(np.copy, np.abs, lambda: np.random.rand(99)), "negated")


def test_wrong_gradient():
    def no_gradient_through_the_norm(x, weight):
        return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    assert run(no_gradient_through_the_norm).error is None
    assert_stopped(run(no_gradient_through_the_norm, mode="backward"), "gradient of input[0] is wrong")
    assert_stopped(run(lambda x, w: norm(x, w).detach(), mode="backward"), "has no gradient")


def test_backward_is_timed_alone():
    row = run(torch.sin, torch.sin, lambda: torch.rand(99), "backward", {"warmup_runs": 1, "iters": 6})
    names = " ".join(kernel.name for kernel in row.kernels)
    assert "aten::cos" in names and "aten::sin" not in names


def test_own_tolerance():
    assert run(lambda x, w: norm(x, w).half().float(), tolerance=1e-2).error is None
    assert_stopped(run(lambda x, w: norm(x, w) * 1.00001, tolerance=1e-7), "1e-07 is allowed")


@pytest.mark.parametrize("seed", range(5))
def test_distance_finds_a_planted_element_at_any_scale(seed, monkeypatch):
    monkeypatch.setattr(distances, "_LEAST_PIECE", 64)
    chance = random.Random(seed)
    shape = [chance.randint(2, 40) for _ in range(chance.randint(1, 3))]
    expected = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 10.0 ** chance.randint(-20, 20)
    actual, place = expected.clone(), chance.randrange(expected.numel())
    actual.view(-1)[place] += expected.abs().max()
    found = distances.distance(actual, expected)
    assert found.worst_place == place and found.worst >= 0.49
    assert found.typical == pytest.approx(float((actual - expected).double().norm() / expected.double().norm()))


def test_measure_all_with_a_reference():
    inputs = [norm_inputs()]
    kept = inputs[0][0].clone()
    functions = {"bad": overwriting, "same": norm, "eager": norm}
    results = kbench.measure_all(functions, inputs=inputs, reference="eager", **QUICK)
    assert list(results) == list(functions) and torch.equal(inputs[0][0], kept)
    assert_stopped(results["bad"], "overwrote")
    assert results["same"].metrics["speedup"] == results["eager"].wall_time_us / results["same"].wall_time_us


def test_measure_all_takes_no_speedup_across_cases():
    small, large = torch.rand(64), torch.rand(99_999)
    functions = {"small": small.exp, "large": large.exp, "large again": lambda: np.e**large}
    results = kbench.measure_all(functions, warmup_runs=1, iters=6)
    lines = repr(results).splitlines()
    rows = [line for line in lines if line.startswith(("small", "large"))]
    assert [bool(re.search(r"\d\.\d\dx", row)) for row in rows] == [False, True, True]
    assert "outputs_differ" in repr(results)
    noise = kbench.measure_all({"a": lambda: torch.randn(99), "b": lambda: torch.randn(99)}, **QUICK)
    assert all(notice.code != "outputs_differ" for notice in noise["a"].warnings)


def test_every_row_is_timed_on_the_same_sizes():
    sizes = {"a": [], "b": []}

    def noting(name):
        return lambda x: (gc.isenabled() or sizes[name].append(len(x)), -x)[1]

    inputs = [(torch.rand(size),) for size in (70, 80, 90)]
    functions = {"eager": torch.neg} | {name: noting(name) for name in sizes}
    kbench.measure_all(functions, inputs=inputs, reference="eager", **QUICK | {"iters": 7})
    assert sizes["a"] == sizes["b"] == [70, 80, 90, 70, 80, 90, 70]


@pytest.mark.parametrize("shape", [(1, 64), (4, 1024)])
def test_a_softmax_that_overflows_is_stopped_at_any_size(shape):
    row = run(lambda x: x.exp() / x.exp().sum(-1, keepdim=True), lambda x: x.softmax(-1), lambda: torch.randn(shape))
    assert_stopped(row, "it is nan")


def test_one_input_still_gives_rounds_of_several_calls():
    functions = {"eager": norm, "same": norm}
    results = kbench.measure_all(functions, inputs=[norm_inputs()], reference="eager", **QUICK)
    assert results["same"].method.inputs == 8


def test_a_threshold_that_flipped_in_an_earlier_draw_may_flip_in_a_later_one():
    exact = torch.ones(1000, dtype=torch.float64)
    steady, flipped, limits = exact.float(), exact.float().index_fill(0, torch.tensor([0]), 0), []

    def objection(actual, expected):
        return objection_given_float64(actual, expected, PreciseOutput(exact, []), 0, True, limits)

    assert "float64" in objection(flipped, steady)
    assert objection(steady, flipped) is None
    assert objection(flipped, steady) is None


class Normalising(torch.nn.Module):
    def __init__(self, momentum):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros(8))
        self.register_buffer("running_var", torch.ones(8))

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, training=True, momentum=self.momentum)


@pytest.mark.parametrize("mode", ["forward", "backward"])
def test_running_statistics_must_follow_the_references(mode):
    def row_of(candidate):
        reference = torch.nn.Sequential(torch.nn.BatchNorm1d(8, affine=False))
        return run(candidate, reference, lambda: torch.randn(32, 8), mode)

    assert_stopped(row_of(Normalising(momentum=0.0)), "its buffer 0.running_mean is wrong")
    assert_stopped(row_of(Normalising(momentum=0.2)), "its buffer 0.running_mean is wrong")
    right, unseen = row_of(Normalising(momentum=0.1)), row_of(batch_norm)
    assert right.wall_time_us and "unchecked_buffers" not in {notice.code for notice in right.warnings}
    assert unseen.wall_time_us and "unchecked_buffers" in {notice.code for notice in unseen.warnings}


def test_remembered_answers_are_stopped_although_the_inputs_repeat():
    def seeded_inputs():
        torch.manual_seed(0)
        return norm_inputs()

    assert_stopped(run(remembering(lambda *_: 0), inputs=seeded_inputs), "output is wrong")
    assert run(norm, inputs=seeded_inputs).wall_time_us


@pytest.mark.parametrize("calls", [0, 40])
def test_a_candidate_that_exits_costs_only_its_own_row(calls):
    assert_stopped(run(after(calls, lambda *_: sys.exit(0))), "SystemExit")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reference_that_asserts_a_range_gets_no_values_outside_it_where_that_is_fatal(device, monkeypatch):
    monkeypatch.setattr("kbench.timing.devices.cpu.Cpu.dies_on_assertion", True)
    extremes = []

    def loss(x, target):
        extremes.extend(x.aminmax())
        return F.binary_cross_entropy(x, target, reduction="none")

    assert run(loss, loss, lambda: tuple(torch.rand(2, 99, device=device) * 0.8 + 0.1)).wall_time_us
    assert 0 < min(extremes) < max(extremes) < 1


def test_the_reference_rehearses_a_round_but_never_on_the_call_that_is_checked(monkeypatch):
    seen, rounds = [], []
    begin_round = Audit._begin_round

    def reference(x):
        seen.append(float(x[0]))
        return x + 1

    def noting_begin_round(audit, first, size):
        seen.clear()
        begin_round(audit, first, size)
        rounds.append((size, set(seen), float(audit._original[0][0])))

    monkeypatch.setattr(Audit, "_begin_round", noting_begin_round)
    problem = kbench.Problem(inputs=lambda: torch.randn(9), reference=reference, candidates={"same": lambda x: 1 + x})
    kbench.benchmark(lambda: problem)(device="cpu", warmup_runs=1, iters=16)
    assert any(values for _, values, _ in rounds)
    assert all(len(values) < size and checked not in values for size, values, checked in rounds)
