"""TrainableBags as a torch module, and beside FBGEMM's."""

import copy
import io
import platform
import random

import pytest
import torch

from kbench import BadInputError
from kbench.embeddings import EmbeddingBags, Lookup, Optimizer, Tables, TableSpec, TrainableBags
from kbench.embeddings.cpu import backward, backward_routines, machine_code, target
from kbench.embeddings.cpu.backward_records import Update
from kbench.embeddings.training.optimizer import OPTIMIZERS
from tests.embeddings.training_cases import TrainingCase, random_training_case

HOST = target.host_target()
ROWWISE = Optimizer("rowwise_adagrad", learning_rate=0.1)


def case_of(specs, optimizer=ROWWISE, pooling="sum", feature_tables=None, is_weighted=False):
    features = feature_tables or list(range(len(specs)))
    tables, lookup, generator = Tables(specs).fill_random(), Lookup(pooling, "fp32"), torch.Generator().manual_seed(0)
    return TrainingCase(tables, features, lookup, optimizer, is_weighted, torch.int64, generator)


def step(module, request, seed=0):
    output = module(*request)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(seed)).to(output))


def assert_same(bags, other):
    torch.testing.assert_close(bags.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_trains_inside_a_model_as_torchs_own_layers_do(pooling):
    case = case_of([TableSpec(30, 8, "fp32")], Optimizer("adagrad", 0.1, eps=0.01), pooling)
    bags, head = case.build(TrainableBags), torch.nn.Linear(8, 1)
    rows = bags.split_embedding_weights()[0]
    dense = torch.nn.EmbeddingBag.from_pretrained(rows.clone(), freeze=False, mode=pooling, include_last_offset=True)
    optimizer = torch.optim.Adagrad(dense.parameters(), lr=0.1, eps=0.01)
    for _ in range(5):
        request = case.request()
        for module in (bags, dense):
            head(module(*request)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(rows, dense.weight, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_thread_count_changes_no_bit(seed):
    def trained(threads):
        specs = [TableSpec(rows, 128, "fp16") for rows in random.Random(seed).sample([3, 500, 50_000], 1 + seed % 3)]
        case = case_of(specs, is_weighted=True, feature_tables=[*range(len(specs)), 0])
        bags, request = case.build(TrainableBags), case.request(batch_size=400)
        torch.set_num_threads(threads)
        try:
            assert case.step_error(bags, request) is None
        finally:
            torch.set_num_threads(1)
        return bags

    assert_same(trained(1), trained(3))


@pytest.mark.parametrize("seed", range(20))
def test_bad_offsets_write_nothing_outside_the_rows_named(seed):
    bags = TrainableBags([TableSpec(20, 8, "fp32")] * 2, ROWWISE, feature_tables=[0, 1, 0], bounds_check="ignore")
    before = [weights.clone() for weights in bags.split_embedding_weights()]
    offsets = torch.randint(-5, 40, (13,), generator=torch.Generator().manual_seed(seed))
    step(bags, (torch.arange(30) % 10, offsets))
    for weights, old in zip(bags.split_embedding_weights(), before, strict=True):
        assert weights.isfinite().all() and torch.equal(weights[10:], old[10:])


def test_bad_index_raises_before_any_update():
    bags = TrainableBags([TableSpec(20, 8, "fp32")], ROWWISE)
    with pytest.raises(IndexError, match="index 20 is outside table 0"):
        step(bags, (torch.tensor([1, 20]), torch.tensor([0, 2])))
    assert not bags.state.any()


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_empty_batch_changes_nothing(offsets):
    bags = TrainableBags([TableSpec(20, 8, "fp32")], ROWWISE)
    weights = torch.ones(0, requires_grad=True)
    step(bags, (torch.zeros(0, dtype=torch.int64), torch.tensor(offsets), weights))
    assert not bags.state.any() and weights.grad.shape == (0,)


def resumed_from_state_dict(bags):
    file = io.BytesIO()
    torch.save(bags.state_dict(), file)
    other = TrainableBags(bags.tables.specs, ROWWISE, seed=99)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    return other


def resumed_from_pickle(bags):
    file = io.BytesIO()
    torch.save(bags, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("resume", [resumed_from_state_dict, resumed_from_pickle, copy.deepcopy])
def test_resumed_run_matches_the_unbroken_one(resume):
    case = case_of([TableSpec(30, 128, "fp16"), TableSpec(30, 8, "fp32")])
    bags, request = case.build(TrainableBags), case.request()
    bags.set_learning_rate(0.03)
    step(bags, request)
    other = resume(bags)
    for module in (bags, other):
        step(module, request)
    assert bags.steps == 2
    assert_same(bags, other)


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


def tables_of(*specs, **options):
    return Tables([TableSpec(*spec) for spec in specs], **options).fill_random()


TWO_INT8 = (8, 8, "int8"), (8, 8, "int8")


@pytest.mark.parametrize("stored", [through_torch_save, dict, through_safetensors])
@pytest.mark.parametrize(
    ("kind", "saved", "other"),
    [
        (TrainableBags, tables_of((8, 16, "fp32"), (8, 8, "fp32")), tables_of((8, 32, "fp16"), (8, 8, "fp32"))),
        (EmbeddingBags, tables_of((32, 8, "int8"), (64, 8, "int8")), tables_of((64, 8, "int8"), (32, 8, "int8"))),
        (EmbeddingBags, tables_of((8, 16, "fp8", 4, 7)), tables_of((8, 16, "fp8", 5, 15))),
        (EmbeddingBags, *(tables_of((2, 3, "fp32"), (2, 8, "fp32"), padded_for_gpu=pads) for pads in (False, True))),
        (EmbeddingBags, *(tables_of(*TWO_INT8, remappings=[torch.arange(8), None][::way]) for way in (1, -1))),
    ],
)
def test_checkpoint_of_other_tables_with_as_many_bytes_is_refused(kind, saved, other, stored):
    source, target = (torch.nn.Sequential(kind(tables)) for tables in (saved, other))
    before, state = copy.deepcopy(target), stored(source.state_dict())
    with pytest.raises(RuntimeError, match=f"table 0 is {saved.specs[0].rows} x .* in the checkpoint"):
        target.load_state_dict(state, strict=False)
    assert_same(target, before)
    same = copy.deepcopy(source)
    same[0].tables.rows(0).zero_()
    same.load_state_dict(state)
    assert_same(same, source)


def test_checkpoint_of_the_first_release_loads_with_a_warning():
    saved, bags = tables_of(*TWO_INT8), EmbeddingBags(tables_of(*TWO_INT8).fill_random(seed=1))
    with pytest.warns(RuntimeWarning, match="has no table_layouts"):
        bags.load_state_dict({"weights": saved.buffer, "remapping": saved.remapping_buffer})
    assert torch.equal(bags.tables.buffer, saved.buffer)


def test_checkpoint_loads_into_the_layout_of_a_gpu():
    bags = TrainableBags([TableSpec(5, 3, "fp32")], ROWWISE)
    padded = TrainableBags(Tables(bags.tables.specs, padded_for_gpu=True), ROWWISE)
    padded.load_state_dict(bags.state_dict())
    assert torch.equal(padded.split_embedding_weights()[0], bags.split_embedding_weights()[0])


@pytest.mark.gpu
def test_moves_between_devices_with_its_state():
    case = case_of([TableSpec(30, 3, "fp32"), TableSpec(30, 8, "fp16")])
    bags = case.build(TrainableBags)
    for device in ("cuda", "cpu"):
        assert case.step_error(bags, case.request().to(bags.tables.device)) is None
        before = copy.deepcopy(bags)
        assert_same(bags.to(device), before)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_frozen_tables_stay_as_they_are_and_still_give_the_weights_gradient(pooling):
    case = case_of([TableSpec(30, 8, "fp32")] * 2, pooling=pooling, feature_tables=[1, 0, 1], is_weighted=True)
    bags, request = case.build(TrainableBags), case.request()
    request.indices[0] = -1
    frozen, before = copy.deepcopy(bags).requires_grad_(False), copy.deepcopy(bags)
    assert not frozen(*request).requires_grad
    gradients = []
    for module in (bags, frozen):
        weights = request.per_sample_weights.clone().requires_grad_()
        step(module, request._replace(per_sample_weights=weights))
        gradients.append(weights.grad)
    torch.testing.assert_close(*gradients)
    assert_same(frozen, before)


def test_asking_for_the_weights_gradient_alone_is_no_step():
    case = case_of([TableSpec(30, 8, "fp32")], is_weighted=True)
    bags, request = case.build(TrainableBags), case.request()
    before, weights = copy.deepcopy(bags), request.per_sample_weights.requires_grad_()
    [alone] = torch.autograd.grad(bags(*request).sum(), weights)
    assert_same(bags, before)
    with_rows, _ = torch.autograd.grad(bags(*request).sum(), [weights, *bags.parameters()], allow_unused=True)
    torch.testing.assert_close(alone, with_rows)
    assert bags.steps == 1


def test_weights_gradient_from_rows_that_have_changed_is_refused():
    case = case_of([TableSpec(30, 8, "fp32")], is_weighted=True)
    bags, request = case.build(TrainableBags), case.request()
    (bags(*request) + bags(*request)).sum().backward()
    request.per_sample_weights.requires_grad_()
    with pytest.raises(BadInputError, match="a step has changed the rows since this lookup"):
        (bags(*request) + bags(*request)).sum().backward()


def test_inference_module_can_share_the_trained_tables():
    case = case_of([TableSpec(30, 8, "fp32")])
    bags, request = case.build(TrainableBags), case.request()
    served = EmbeddingBags(bags.tables, output_dtype="fp32")
    step(bags, request)
    assert torch.equal(served(*request), bags(*request))


def test_learning_rate_can_change_between_steps():
    bags = TrainableBags(Tables([TableSpec(1, 8, "fp32")]), Optimizer("sgd", learning_rate=1))
    for learning_rate in (0.5, 0.25):
        bags.set_learning_rate(learning_rate)
        bags(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()
    assert bags.split_embedding_weights()[0].tolist() == [[-0.75] * 8]


def test_indices_that_change_before_the_backward_pass_are_refused():
    bags, indices = TrainableBags([TableSpec(5, 8, "fp32")]), torch.tensor([1])
    output = bags(indices, torch.tensor([0, 1]))
    indices += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_stochastic_rounding_is_unbiased_among_subnormals_and_keeps_nan():
    bags = TrainableBags(Tables([TableSpec(65, 128, "fp16")]), Optimizer("sgd", learning_rate=1))
    gradient = torch.full((65, 128), 2.0**-26)
    gradient[64] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    bags(torch.arange(65), torch.arange(66)).backward(gradient)
    [weights] = bags.split_embedding_weights()
    assert weights[:64].double().mean().item() == pytest.approx(-(2.0**-26), rel=0.1)
    assert weights[64].isnan().all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TrainableBags([TableSpec(5, 8)]), "int4 rows cannot be trained"),
        (lambda: TrainableBags(Tables([TableSpec(5, 8, "fp32")], [torch.arange(5)])), "pruned tables"),
        (lambda: TrainableBags([TableSpec(5, 8, "fp32")], "sgd"), "must be a kbench.embeddings.Optimizer"),
        (lambda: setattr(TrainableBags([TableSpec(5, 8, "fp32")]), "optimizer", ROWWISE), "state is that of sgd"),
        (lambda: Optimizer("adam"), "none of sgd"),
        (lambda: Optimizer(learning_rate=float("nan")), "learning_rate must be a finite"),
        (lambda: Optimizer("adagrad", eps=0), "eps must be at least"),
        (lambda: Optimizer(weight_decay=0.1), "needs a decay mode"),
    ],
)
def test_refusals_name_the_cause(build, message):
    with pytest.raises(BadInputError, match=message):
        build()


@pytest.fixture
def fbgemm():
    from kbench.embeddings.training import fbgemm

    return fbgemm


@pytest.mark.fbgemm
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("row_type", ["fp32", "fp16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_copy_of_an_fbgemm_module_goes_on_training_as_it_does(fbgemm, name, row_type, pooling):
    decay = (0.2, "l2" if pooling == "sum" else "decoupled") if (name, row_type) == (ROWWISE.name, "fp16") else ()
    optimizer = Optimizer(name, 0.125, 0.1, *decay, stochastic_rounding=False)
    case = case_of([TableSpec(20, 8, row_type)] * 2, optimizer, pooling, [0, 0, 1], is_weighted=pooling == "sum")
    module = fbgemm.build_module(case.tables, case.lookup, optimizer, feature_table_map=case.feature_tables)
    assert case.step_error(module, case.request()) is None
    bags, request = TrainableBags.from_fbgemm(module), case.request()
    assert (bags.optimizer, bags.lookup) == (optimizer, case.lookup)
    for trained in (module, bags):
        step(trained, request)
    tolerance = {"atol": 2e-3, "rtol": 0} if row_type == "fp16" else {}
    torch.testing.assert_close(bags.split_embedding_weights(), module.split_embedding_weights(), **tolerance)
    if name != "sgd":
        torch.testing.assert_close(bags.split_optimizer_states(), module.split_optimizer_states())


@pytest.mark.fbgemm
def test_fbgemm_module_that_would_train_differently_is_refused(fbgemm):
    case = random_training_case(0)
    with pytest.raises(BadInputError, match="clips gradients"):
        TrainableBags.from_fbgemm(
            fbgemm.build_module(case.tables, Lookup("sum", "fp32"), ROWWISE, gradient_clipping=True)
        )


on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")


@pytest.mark.parametrize("cpu_name", [None, pytest.param("haswell", marks=on_x86)])
def test_each_way_of_grouping_rows(cpu_name, monkeypatch):
    """A sum for every row, a slot for every row with a gathered gradient, and a hash table."""
    if cpu_name:
        for module in (backward, machine_code):
            monkeypatch.setattr(module, "host_target", lambda: target.Target(HOST.triple, cpu_name, ""))
    case = case_of([TableSpec(rows, 127, "fp16") for rows in (50, 3000, 90_000)], is_weighted=True)
    assert case.step_error(case.build(TrainableBags), case.request(batch_size=1500)) is None


def test_backward_compiles_for_arm():
    machine_code.llvm.initialize_all_targets()
    machine_code.llvm.initialize_all_asmprinters()
    arm = target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "")
    routine = backward_routines.build_chain_routine(Update("fp16", 21, "bf16", "rowwise_adagrad", "l2", True), arm)
    assert int.from_bytes(machine_code.object_code(routine, "routine", arm)[18:20], "little") == 183  # AArch64


def test_scratch_memory_follows_the_batch_and_not_the_table():
    def scratch_bytes(rows, index_count):
        bags = TrainableBags(Tables([TableSpec(rows, 8, "fp32")]), ROWWISE)
        output = bags(torch.arange(index_count), torch.tensor([0, index_count]))
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            output.backward(output.detach())
        return max(event.nbytes() for event in profile.kineto_results.events())

    assert scratch_bytes(10_000, 1000) == scratch_bytes(10_000_000, 1000)
    assert 16 * 10_000 < scratch_bytes(10_000, 10_000) < 100 * 10_000
