"""TrainableBags under a GradScaler, gradient clipping and DistributedDataParallel."""

import copy
import gc
import os
import sys

import pytest
import torch
from torch import distributed
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from kbench import BadInputError
from kbench.embeddings import Optimizer, Tables, TableSpec, TrainableBags


class Model(torch.nn.Module):
    """Its rows start at zero, and a step takes the loss's factor from the row that it reads."""

    def __init__(self, name="sgd", output_dtype="fp32"):
        super().__init__()
        self.bags = TrainableBags(Tables([TableSpec(2, 8, "fp32")]), Optimizer(name, 1), output_dtype=output_dtype)
        self.sample_weight = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.125)

    def forward(self, row=0):
        return self.bags(torch.tensor([row]), torch.tensor([0, 1]), self.sample_weight).float().sum()

    def step(self, scaler, factor=1.0):
        self.optimizer.zero_grad()
        scaler.scale(self() * factor).backward()
        scaler.step(self.optimizer)
        scaler.update()

    def rows(self):
        return self.bags.split_embedding_weights()[0][:, 0].tolist()


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad"])
def test_scaled_training_equals_plain_training(name):
    scaled, plain = Model(name), Model(name)
    scaled.bags.grad_scaler, plain.bags.grad_scaler = GradScaler("cpu", growth_interval=1), GradScaler(enabled=False)
    for model in (scaled, plain):
        for _ in range(3):
            model.step(model.bags.grad_scaler, 0.3)
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert scaled.rows()[0] < 0 and scaled.sample_weight != 1


def test_scale_saves_a_gradient_that_fp16_cannot_hold():
    model = Model(output_dtype="fp16")
    model.bags.grad_scaler = GradScaler("cpu")
    model.step(model.bags.grad_scaler, 2.0**-30)
    assert model.rows() == [-(2.0**-30), 0]


def test_overflow_in_the_rows_gradient_alone_skips_the_step_and_lowers_the_scale():
    model = Model("adagrad", output_dtype="fp16")
    scaler = model.bags.grad_scaler = GradScaler("cpu")
    model.step(scaler)
    assert (model.rows(), model.bags.state.any(), scaler.get_scale()) == ([0, 0], False, 2**15)
    model.step(scaler)
    assert (model.rows(), scaler.get_scale()) == ([-1, 0], 2**15)


class OwnScaler(GradScaler):
    pass


@pytest.mark.parametrize("kind", [GradScaler, OwnScaler])
def test_scaler_that_was_not_handed_over_is_refused_even_if_it_comes_late(kind):
    model, idle = Model(), kind("cpu", enabled=False)
    model.step(idle)
    del idle  # the number of scalers stays the same
    scaler = kind("cpu")
    with pytest.raises(BadInputError, match=r"set bags\.grad_scaler = scaler"):
        model.step(scaler)
    assert model.rows() == [-1, 0]


def test_copy_needs_the_scaler_again():
    model = Model()
    scaler = model.bags.grad_scaler = GradScaler("cpu")
    model.step(scaler)
    with pytest.raises(BadInputError, match="grad_scaler"):
        copy.deepcopy(model).step(scaler)


def test_scaler_that_would_miss_an_overflow_is_refused():
    model = Model()
    model.optimizer, model.bags.grad_scaler = torch.optim.SGD([model.sample_weight]), GradScaler("cpu")
    with pytest.raises(BadInputError, match=r"add bags\.parameters\(\) to an optimizer"):
        model.step(model.bags.grad_scaler)


def test_later_steps_search_no_more(monkeypatch):
    models, scalers = [Model(), Model()], [GradScaler("cpu"), GradScaler(enabled=False)]
    gc.collect()
    for _ in range(2):
        for model in models:
            for scaler in scalers:
                model.bags.grad_scaler = scaler
                model.step(scaler, 2.0**-10)
        monkeypatch.setattr(gc, "get_referrers", None)
    assert [model.bags.steps for model in models] == [4, 4]


def test_hook_on_the_output_clips_the_rows_gradient():
    model = Model()
    output = model.bags(torch.tensor([0]), torch.tensor([0, 1]))
    output.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    output.sum().backward()
    assert model.rows() == [-0.5, 0]


def train_as_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)

    wrapped = DistributedDataParallel(Model())
    for forward in (wrapped.module, wrapped):
        with pytest.raises(BadInputError, match="wrap only the rest of the model"):
            forward(rank).backward()
    assert wrapped.module.rows() == [0, 0]

    frozen = Model()
    frozen.bags.requires_grad_(False)
    DistributedDataParallel(frozen)(rank).backward()

    beside, dense = Model(), DistributedDataParallel(torch.nn.Linear(1, 1))
    torch.nn.init.ones_(dense.module.weight)
    ignored = Model()
    own_names = [name for name, _ in ignored.named_buffers()]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(ignored, own_names)
    alone = Model()
    own_group, _ = distributed.new_subgroups(group_size=1)
    for model, forward in [
        (beside, lambda row: dense(beside(row)[None])),
        (ignored, DistributedDataParallel(ignored)),
        (alone, DistributedDataParallel(alone, process_group=own_group)),
    ]:
        for _ in range(3):
            forward(rank).backward()
        assert model.rows() == [[-3, 0], [0, -3]][rank]
    distributed.destroy_process_group()


def test_ranks_cannot_share_tables_but_can_have_their_own(tmp_path):
    torch.multiprocessing.spawn(train_as_rank, (tmp_path / "store",), nprocs=2)
