"""Calls that overwrite their inputs, leave the finite numbers, or use a device that cannot be timed."""

import dataclasses

import numpy as np
import pytest
import torch

import kbench
from kbench.timing.spins import operator_spin

QUICK = {"warmup_ms": 1, "iters": 12, "device": "cpu"}


def through_numpy(tensor):
    tensor.numpy()[...] += 1


def in_inference_mode(tensor):
    with torch.inference_mode():
        tensor.add_(1)


@pytest.mark.parametrize(
    ("make", "overwrite"),
    [
        (torch.clone, torch.Tensor.exp_),
        (torch.clone, through_numpy),
        (torch.clone, torch.Tensor.t_),
        (torch.clone, lambda tensor: tensor.unsqueeze_(0).mul_(2)),
        (lambda values: values.clone().t(), torch.Tensor.exp_),
        (torch.nn.Parameter, lambda weight: weight.data.mul_(2)),
        (torch.inference_mode()(torch.clone), in_inference_mode),
        (lambda values: values.numpy().copy(), lambda array: np.exp(array, out=array)),
    ],
)
def test_every_call_sees_the_inputs_as_they_were_given(make, overwrite):
    given = [make(torch.rand(2, 3)) for _ in range(3)]
    originals, seen = [value.tolist() for value in given], []

    def call(nested):
        seen.append(nested["x"][0].tolist())
        overwrite(nested["x"][0])

    kbench.measure_all({"a": call, "b": call}, inputs=[({"x": [value]},) for value in given], **QUICK)
    assert len(seen) > 48 and all(values in originals for values in seen)
    assert [value.tolist() for value in given] == originals


def test_an_input_is_restored_although_the_first_comes_out_unchanged():
    arrays = [np.array([1.0, 2.0]), np.array([2.0, 1.0])]
    kbench.measure(np.ndarray.sort, inputs=[(array,) for array in arrays], **QUICK)
    assert arrays[1].tolist() == [2, 1]


@pytest.mark.parametrize("slots", [False, True])
def test_a_tensor_inside_an_object_is_restored(slots):
    batch = dataclasses.make_dataclass("Batch", ["values"], slots=slots)(torch.ones(2))
    kbench.measure(lambda given: given.values.add_(1), inputs=[(batch,)], **QUICK)
    assert batch.values.tolist() == [1, 1]


@pytest.mark.parametrize("profile", [True, False])
def test_inputs_of_different_sizes_are_timed_equally_often(profile):
    spin, inputs = operator_spin(), [(100,)] * 40 + [(1500,)] * 60
    result = kbench.measure(spin, inputs=inputs, warmup_ms=1, budget_ms=1, profile=profile)
    assert (result.metrics["calls"] % 100, len(result.samples["wall_time_us"]) % 100) == (0, 0)
    assert result.time_us > 1000 and "drift" not in [notice.code for notice in result.warnings]


def test_restoring_is_not_a_kernel():
    result = kbench.measure(torch.Tensor.exp_, inputs=[(torch.rand(100),)], **QUICK)
    assert [(kernel.name, kernel.count) for kernel in result.kernels] == [("aten::exp_", 12)]


def test_an_input_that_is_only_read_is_never_written():
    weight = torch.tensor([1.0, torch.nan])
    kbench.measure(torch.sin, inputs=[(weight,)], **QUICK)
    assert weight._version == 0


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"loss": x.sum().item()}, torch.Tensor.numpy])
def test_an_output_that_stops_being_finite_gets_no_time(wrap):
    state = torch.rand(100)
    result = kbench.measure(lambda: wrap(state.exp_()), **QUICK)
    assert (result.kernel_time_us, result.wall_time_us) == (None, None)
    assert "setup" in result.error and "setup" in repr(result)
    assert kbench.measure(lambda: wrap(state.exp_()), setup=state.uniform_, **QUICK).kernel_time_us


def test_an_output_that_was_never_finite_is_timed():
    inputs = [(torch.ones(4),), (torch.zeros(4),)]
    assert kbench.measure(torch.log, inputs=inputs, **QUICK).kernel_time_us
    assert kbench.measure(torch.log, inputs=inputs[::-1], **QUICK).kernel_time_us


def test_memory_that_was_never_written_may_hold_anything():
    calls = []

    def call():
        torch.full((50_000,), torch.nan if calls else 1.0)  # freed at once, for the next line to reuse
        calls.append(None)
        return torch.empty(50_000)

    assert all(kbench.measure(call, **QUICK).kernel_time_us and not calls.clear() for _ in range(3))


META = torch.ones(4, device="meta")


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (torch.sin, [(META,)]),
        (lambda: torch.ones(4, device="meta"), None),
        (lambda: (META + 1).numel(), None),
        (torch.nn.Linear(4, 4, device="meta").reset_parameters, None),
    ],
)
def test_a_device_that_cannot_be_timed_is_refused_by_name(fn, inputs):
    with pytest.raises(kbench.BadInputError, match="on the meta device"):
        kbench.measure(fn, inputs=inputs, **QUICK)


def test_a_meta_tensor_may_lend_its_shape():
    assert kbench.measure(lambda: torch.ones(META.shape), **QUICK).kernel_time_us
