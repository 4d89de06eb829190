"""The backward kernels against the float64 reference."""

from dataclasses import dataclass

import pytest
import torch

from kbench.embeddings import Optimizer, Tables, TableSpec, TrainableBags
from tests.embeddings.cases import Interpreted, skip_without_interpreter
from tests.embeddings.training_cases import random_training_case


@dataclass
class Target:
    """A module that runs one backward kernel, and the tables that it needs."""

    bags: type
    device: str = "cpu"
    padded_for_gpu: bool = False

    def case(self, seed):
        return random_training_case(seed, self.device, self.padded_for_gpu)

    def filled(self, value, specs, optimizer, **options):
        bags = self.bags(Tables(specs, None, self.device, self.padded_for_gpu), optimizer, **options)
        for weights in bags.split_embedding_weights():
            weights.fill_(value)
        return bags

    def step(self, bags, indices, offsets, gradient):
        output = bags(*(torch.as_tensor(values, device=self.device) for values in (indices, offsets)))
        output.backward(torch.as_tensor(gradient).to(output).expand_as(output))


class InterpretedTraining(TrainableBags, Interpreted):
    def _build_backward_kernel(self, lookup):
        from kbench.embeddings.gpu.backward import GpuBackward

        return GpuBackward(self.tables, self.feature_tables, lookup, self.state, self.state_offsets)


TARGETS = {
    "cpu": Target(TrainableBags),
    "interpreter": Target(InterpretedTraining, padded_for_gpu=True),
    "cuda": Target(TrainableBags, "cuda"),
}


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    if request.param == "interpreter":
        skip_without_interpreter()
    return TARGETS[request.param]


@pytest.mark.parametrize("seed", range(18))
def test_steps_agree_with_the_reference(target, seed):
    case = target.case(seed)
    bags = case.build(target.bags)
    for _ in range(2):  # the second starts from a state that is not zero
        assert case.step_error(bags, case.request()) is None


@pytest.mark.parametrize("seed", [0, 7, 14])
@pytest.mark.parametrize(("rows", "dim", "batch_size"), [(2, 12, 40), (5, 1100, 3)])
def test_hot_rows_wide_rows_and_mixed_row_types(target, seed, rows, dim, batch_size):
    case = target.case(seed)
    specs = [TableSpec(rows, dim, "fp32"), TableSpec(rows, dim, "fp16")]
    case.tables = Tables(specs, None, target.device, target.padded_for_gpu).fill_random(seed)
    case.feature_tables = [0, 1, 0]
    assert case.step_error(case.build(target.bags), case.request(batch_size)) is None


def test_repeated_row_is_updated_once_from_its_summed_gradient(target):
    optimizer = Optimizer("rowwise_adagrad", learning_rate=0.5, eps=2)
    bags = target.filled(1, [TableSpec(3, 8, "fp32")], optimizer, feature_tables=[0, 0])
    target.step(bags, [1, 1, 1], [0, 2, 3], 2.0)
    assert bags.split_optimizer_states()[0][0].tolist() == [0, 36, 0]
    assert bags.split_embedding_weights()[0].tolist() == [[1] * 8, [1 - 0.5 * 6 / (6 + 2)] * 8, [1] * 8]


@pytest.mark.parametrize("bad_index", [-1, -2, 3, 2**32 + 1, -(2**63)])
def test_bad_index_changes_no_row(target, bad_index):
    optimizer = Optimizer("rowwise_adagrad", learning_rate=0.5, eps=2)
    bags = target.filled(1, [TableSpec(3, 8, "fp32")] * 2, optimizer, bounds_check="ignore")
    target.step(bags, [bad_index, 2, bad_index], [0, 2, 3], 2.0)
    assert [weights[:, 0].tolist() for weights in bags.split_embedding_weights()] == [[1, 1, 0.75], [1, 1, 1]]
    assert [state.tolist() for [state] in bags.split_optimizer_states()] == [[0, 0, 4], [0, 0, 0]]


@pytest.mark.parametrize("seed", [1, 5])
def test_same_seed_gives_the_same_bits(target, seed):
    def trained():
        case = target.case(seed)
        bags = case.build(target.bags)
        case.step_error(bags, case.request(batch_size=20))
        return bags

    torch.testing.assert_close(trained().state_dict(), trained().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("start", [1.0, -1.0])
def test_stochastic_rounding_keeps_steps_that_nearest_rounding_loses(target, start):
    def trained(is_stochastic):
        optimizer = Optimizer("sgd", learning_rate=2**-13, stochastic_rounding=is_stochastic)
        bags = target.filled(start, [TableSpec(32, 128, "fp16")], optimizer)
        for _ in range(4):
            target.step(bags, list(range(32)), [0, 32], -start)
        return (bags.split_embedding_weights()[0].double().abs() - 1) * 2**10  # in steps of float16

    assert (trained(False) == 0).all()
    moved = trained(True)  # each value moves with a chance of 1/8, four times
    assert moved.mean().item() == pytest.approx(0.5, abs=0.05)
    assert moved.var().item() == pytest.approx(4 * 1 / 8 * 7 / 8, rel=0.2)
    assert moved.std(dim=0).min() > 0 and moved.std(dim=1).min() > 0


def test_scaled_gradient_is_unscaled_in_float32_and_skipped_if_it_overflows(target):
    bags = target.filled(0, [TableSpec(2, 8, "fp32")], Optimizer("sgd", learning_rate=1), output_dtype="fp16")
    bags.grad_scaler, _optimizer = torch.amp.GradScaler(target.device), torch.optim.SGD(bags.parameters())
    for scaled_gradient in (2.0**-14, float("inf")):
        target.step(bags, [0], [0, 1], scaled_gradient)
    assert bags.split_embedding_weights()[0].tolist() == [[-(2.0**-30)] * 8, [0] * 8]
