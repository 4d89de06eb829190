"""The Triton kernel's tilings, and the choice among them. With no GPU the kernel runs in Triton's interpreter."""

import dataclasses
import itertools
import random
import types

import pytest
import torch

pytest.importorskip("triton")

import triton

import kbench
from kbench.embeddings import Lookup, Tables, TableSpec
from kbench.embeddings.gpu import remembered, tuner
from kbench.embeddings.gpu.launch import GpuKernel
from kbench.embeddings.gpu.tiling import LookupSize, tilings_for
from kbench.embeddings.gpu.tuned import TunedKernel
from kbench.embeddings.plan import BAD_INDEX
from kbench.embeddings.reference import find_error
from kbench.embeddings.requests import Request
from kbench.timing.devices.cpu import Cpu
from tests.embeddings.cases import random_case, random_request

H100_THREADS = 132 * 2048
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or triton.__version__.startswith("3.6."),
    reason="a real GPU runs instead, or the interpreter is that of 3.6, which fails under NumPy 2.4",
)
each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def tuning_on(monkeypatch, tmp_path):
    monkeypatch.delenv("KBENCH_TUNE")
    monkeypatch.setenv("KBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "_MOST_TURNS", 1)


@each_device
@pytest.mark.parametrize("seed", range(6))
def test_every_tiling_is_right(device, seed):
    case = random_case(seed, device, padded_for_gpu=True, dims=[4, 12, 64, 100])
    is_weighted = case.request.per_sample_weights is not None
    kernel = GpuKernel(case.tables, range(len(case.tables.specs)), case.lookup, is_weighted)
    size = dataclasses.replace(kernel.size_of(case.request), bag_rows=8 << seed % 3)
    for tiling in tilings_for(size, H100_THREADS):
        output = kernel.launch(tiling, case.request)
        assert find_error(case.tables, case.lookup, case.request, output, allows_fp16_rows=False) is None, tiling
        output.view(torch.uint8).fill_(0xFF)


@each_device
@pytest.mark.parametrize("weight", [None, 1e-20, 1e20])
@pytest.mark.parametrize("row_type", ["int2", "int8"])
def test_codes_are_exact_at_the_ends_of_the_scales_range(device, row_type, weight):
    tables = Tables([TableSpec(2, 32, row_type)], device=device, padded_for_gpu=True).fill_random()
    tables.rows(0)[:, :4] = torch.tensor([[65504, 0], [2**-24, 0]]).half().view(torch.uint8)
    request = Request(torch.arange(2), torch.arange(3), weight and torch.full((2,), weight)).to(device)
    lookup = Lookup(output_dtype="fp32")
    kernel = GpuKernel(tables, [0], lookup, is_weighted=bool(weight))
    output = kernel.launch(tilings_for(kernel.size_of(request), 1)[0], request)
    assert find_error(tables, lookup, request, output, allows_fp16_rows=False) is None


def test_a_small_batch_is_cut_up_to_fill_the_gpu_and_a_large_one_is_not():
    small = LookupSize(row_words=[16], has_headers=True, is_pooled=True, batch_size=512, bag_rows=16)
    tiling = tilings_for(small, H100_THREADS)[0]
    assert (small.programs(tiling), tiling.threads) == (512, 128)
    assert tilings_for(dataclasses.replace(small, row_words=[16] * 32), H100_THREADS)[0].parts == 1


def test_every_tiling_can_be_launched():
    draw = random.Random(0)
    for _ in range(500):
        size = LookupSize(
            row_words=[draw.choice([1, 3, 16, 100, 5000]) for _ in range(draw.randint(1, 3))],
            has_headers=draw.random() < 0.5,
            is_pooled=draw.random() < 0.8,
            batch_size=draw.choice([1, 7, 512, 100_000]),
            bag_rows=draw.choice([0, 1, 20, 5000]),
        )
        for tiling in tilings_for(size, H100_THREADS):
            assert all(field.bit_count() == 1 for field in vars(tiling).values())
            assert 64 <= tiling.threads <= 256
            assert size.is_pooled or tiling.parts == 1


class Scripted(GpuKernel):
    """Its tilings take the times that a test gives them, in their order; None stands for a wrong output."""

    def __init__(self, monkeypatch, times_us=(5, 5, 3, 5, 5, 5), device="cpu"):
        tables = Tables([TableSpec(9, 8, "int4")], device=device, padded_for_gpu=True).fill_random()
        super().__init__(tables, [0, 0], Lookup(), is_weighted=False)
        indices, offsets, _ = random_request(tables, 4, torch.Generator().manual_seed(1)).to(device)
        self.request = indices, offsets, indices
        self.tilings = tilings_for(self.size_of(Request(indices, offsets, None)), 1)
        self.times_us, self.launched = dict(zip(self.tilings, times_us, strict=False)), []
        self.outputs = {}
        monkeypatch.setattr(Cpu, "queued_time_us", lambda _, launch: self.times_us[launch.args[0]])

    def launch(self, tiling, request, status=None):
        self.launched.append(tiling)
        if request.indices.is_cuda or id(request.indices) not in self.outputs:  # the interpreter is slow
            self.outputs[id(request.indices)] = request.indices, super().launch(tiling, request, status)
        return self.outputs[id(request.indices)][1] + (self.times_us.get(tiling, 1) is None)

    def first_use(self):
        """The tilings that a new module launches in its first call."""
        self.launched = []
        TunedKernel(self)(*self.request)
        return self.launched


@interpreted
@pytest.mark.parametrize(
    ("times_us", "chosen"), [((5, 5, 3, 5, 5, 5), 2), ((5, 4.95, 5, 5, 5, 5), 0), ((None, 5, None, 4, 5, 5), 3)]
)
def test_the_quickest_right_tiling_is_chosen_and_remembered(monkeypatch, times_us, chosen):
    kernel = Scripted(monkeypatch, times_us)
    assert kernel.first_use() == [*kernel.tilings, kernel.tilings[chosen]]
    assert kernel.first_use() == [kernel.tilings[chosen]]


@interpreted
def test_a_kernel_that_is_always_wrong_gives_no_output(monkeypatch):
    with pytest.raises(kbench.KbenchError, match=r"none of its tilings.*float64 reference"):
        Scripted(monkeypatch, [None] * 6).first_use()


@interpreted
def test_a_bag_that_repeats_one_row_does_not_fail_the_check(monkeypatch):
    tables, lookup = Tables([TableSpec(1, 64, "fp32")]).fill_random(), Lookup(output_dtype="fp32")
    request, kernel = (
        Request(torch.zeros(5000, dtype=torch.int64), torch.tensor([0, 5000]), None),
        GpuKernel(tables, [0], lookup, False),
    )
    in_order = torch.from_numpy(tables.rows(0).view(torch.float32).numpy().repeat(5000, 0).cumsum(0)[-1:])
    monkeypatch.setattr(kernel, "launch", lambda *_: in_order.clone())
    tilings = tilings_for(kernel.size_of(request), 1)[:1]
    assert find_error(tables, lookup, request, in_order) is not None
    assert tuner.tune(kernel, request, tilings, Cpu()) == tilings[0]


@interpreted
def test_compiling_stops_when_its_time_is_spent(monkeypatch):
    kernel, clock_s = Scripted(monkeypatch), itertools.count(step=2)
    monkeypatch.setattr(tuner, "time", types.SimpleNamespace(monotonic=lambda: next(clock_s)))
    assert kernel.first_use() == [*kernel.tilings[:2], kernel.tilings[0]]


@interpreted
def test_a_damaged_file_another_gpu_and_new_code_each_tune_again(monkeypatch, tmp_path):
    kernel = Scripted(monkeypatch)
    tuning = list(kernel.first_use())
    next(tmp_path.glob("gpu/*.txt")).write_bytes(b"\xffthreads=3")
    assert kernel.first_use() == tuning
    monkeypatch.setattr(Cpu, "name", "another")
    assert kernel.first_use() == tuning
    monkeypatch.setattr(remembered, "_source_digest", lambda: "new")
    assert kernel.first_use() == tuning


@interpreted
def test_a_folder_that_cannot_be_written_costs_one_tuning_for_the_process(monkeypatch, tmp_path):
    (tmp_path / "gpu").touch()
    kernel = Scripted(monkeypatch)
    assert [len(kernel.first_use()) for _ in range(2)] == [7, 1]


@interpreted
def test_a_bad_request_is_reported_and_tuning_waits_for_a_good_one(monkeypatch):
    kernel = Scripted(monkeypatch)
    tuned, (indices, offsets, _) = TunedKernel(kernel), kernel.request
    assert (tuned(indices + 100, offsets, indices)[1], len(kernel.launched)) == (BAD_INDEX, 1)
    tuned(*kernel.request)
    assert kernel.launched[-1] == kernel.tilings[2]


@interpreted
def test_tuning_falls_in_the_first_call_or_not_at_all_and_the_result_says_which(monkeypatch):
    kernel, options = Scripted(monkeypatch), {"iters": 2, "warmup_runs": 0, "profile": False}
    late = TunedKernel(kernel)
    kbench.measure(lambda is_late: is_late and late(*kernel.request), inputs=[(False,), (True,)], **options)
    assert set(kernel.launched) == {kernel.tilings[0]}
    assert kbench.measure(late, inputs=[kernel.request], **options).method.tiling == f"{kernel.tilings[0]} (untuned)"
    result = kbench.measure(TunedKernel(kernel), inputs=[kernel.request], **options)
    assert result.method.tiling == f"{kernel.tilings[2]} (tuned)"


@pytest.mark.gpu
def test_a_real_gpu_tunes_once(monkeypatch):
    kernel = Scripted(monkeypatch, device="cuda")
    first_use = kernel.first_use()
    assert len(first_use) > 2
    assert kernel.first_use() == first_use[-1:]
