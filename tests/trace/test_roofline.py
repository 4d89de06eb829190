import json

import pytest

from kbench.trace.costs import cost_of
from kbench.trace.peaks import peaks_of
from kbench.trace.schema import Gpu
from kbench.trace.survey import Settings, survey
from tests.trace.build import event, kernel, launch

H100 = "NVIDIA H100 80GB HBM3"
BF16 = "c10::BFloat16"
SQUARES = [[4096, 4096]] * 2


@pytest.fixture
def rows(tmp_path):
    def run(*calls, gpu=H100, **settings):
        events = []
        for number, (name, dims, kind, kernel_name, dur) in enumerate(calls):
            ts, args = 10_000 * number, {"Input Dims": dims, "Input type": [kind] * 2}
            events += [event("cpu_op", name, ts, 9, **args), launch(number, ts + 1)]
            events.append(kernel(number, ts + 10, dur, kernel_name))
        (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events, "deviceProperties": [{"name": gpu}]}))
        return survey(tmp_path / "t.json", Settings(**settings))[0].result.diagnosis.operators

    return run


def test_operators_are_ranked_by_the_time_to_be_won(rows):
    product, addition = ("aten::mm", SQUARES, BF16, "gemm", 200), ("aten::add", SQUARES, BF16, "add", 300)
    add, mm, other = rows(product, product, addition, ("aten::sort", SQUARES, BF16, "sort", 900))
    flops, size_bytes = 2 * 4096**3, 3 * 2 * 4096**2
    assert (mm.count, mm.inputs, mm.limit, add.limit) == (2, "4096x4096, 4096x4096", "compute", "memory")
    assert mm.metrics["gflop_s"] == pytest.approx(flops / 200e3)
    assert mm.metrics["roofline_pct"] == pytest.approx(100 * flops / 989e12 / 200e-6)
    assert mm.metrics["to_win_us"] == pytest.approx(2 * (200 - flops / 989e6))
    assert add.metrics["bandwidth_gb_s"] == pytest.approx(size_bytes / 300e3)
    assert add.metrics["to_win_us"] == pytest.approx(300 - size_bytes / 3350e3)
    assert (other.name, other.total_us, other.metrics) == ("aten::sort", 900, {})


@pytest.mark.parametrize(
    ("name", "dur", "peak"), [("ampere_sgemm", 3000, 67e3), ("sm90_xmma_gemm_tf32f32", 3000, 494e3), ("k", 500, 494e3)]
)
def test_float32_has_the_roof_of_the_cores_that_it_ran_on(rows, name, dur, peak):
    assert rows(("aten::mm", SQUARES, "float", name, dur))[0].metrics["peak_gflop_s"] == peak


@pytest.mark.parametrize(("gpu", "dur"), [("Unheard Of", 300), (H100, 10)])
def test_no_share_without_peaks_or_above_them(rows, gpu, dur):
    [row] = rows(("aten::add", SQUARES, BF16, "add", dur), gpu=gpu)
    assert "bandwidth_gb_s" in row.metrics and not {"roofline_pct", "to_win_us"} & row.metrics.keys()


def test_flags_replace_the_table(rows):
    [row] = rows(("aten::mm", SQUARES, BF16, "gemm", 2000), peak_tflop_s=100)
    assert (row.metrics["peak_gflop_s"], row.metrics["peak_bandwidth_gb_s"]) == (100e3, 3350)


def test_a_copy_from_the_host_is_not_held_to_the_gpus_memory(rows):
    assert rows(("aten::copy_", SQUARES, BF16, "Memcpy HtoD (Pinned -> Device)", 900))[0].metrics == {}


@pytest.mark.parametrize("dims", [7, "x", [7, 8], [["a"], ["b"]], [[-4, 4], [4, 4]], [[10**400, 2], [2, 2]], [None]])
def test_shapes_that_torch_never_wrote_give_no_rate(rows, dims):
    assert [row.metrics for row in rows(("aten::mm", dims, BF16, "gemm", 5))] == [{}]


@pytest.mark.parametrize(
    ("name", "memory_gb", "bandwidth"),
    [
        ("NVIDIA A100-PG509-200", 42, 1555),
        ("NVIDIA A100-PG509-210", 85, 2039),
        ("NVIDIA A100 80GB PCIe", 0, 1935),
        ("NVIDIA A100-PG509-200", 0, None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 5, None),
        ("NVIDIA A10G", 24, None),
        ("NVIDIA L40", 48, None),
        ("NVIDIA GH200 480GB", 96, None),
        ("AMD Instinct MI300X", 0, 5300),
    ],
)
def test_only_the_very_card_gets_a_sheets_peaks(name, memory_gb, bandwidth):
    assert peaks_of(Gpu(0, name, memory_gb * 10**9)).bandwidth_gb_s == bandwidth


@pytest.mark.parametrize(
    ("name", "inputs", "values", "size_bytes"),
    [
        ("aten::copy_", [([8, 4], "float"), ([8, 4], BF16), ([], "Scalar")], [], 32 * (4 + 2)),
        ("aten::copy_", [([8, 4], "float"), ([8, 4], "long int"), ([], "Scalar")], [], 32 * (4 + 8)),
        ("aten::copy_", [([8, 4], "float"), ([8, 4], "c10::qint8"), ([], "Scalar")], [], None),
        ("aten::zero_", [([8, 4], "float")], [], 32 * 4),
        ("aten::mean", [([8, 4], "float"), ([], "ScalarList"), ([], "Scalar")], ["", "[-1]", "True"], 4 * (32 + 8)),
        ("aten::sum", [([8, 4], "float"), ([], "")], [], 4 * (32 + 1)),
        ("aten::mul", [([4], BF16), ([8, 4], "float")], [], 4 * 2 + 2 * 32 * 4),
    ],
)
def test_bytes_of_copies_reductions_and_mixed_types(name, inputs, values, size_bytes):
    dims, types = zip(*inputs, strict=True)
    strides = [[1] * len(shape) for shape in dims]
    cost = cost_of(name, {"Input Dims": dims, "Input type": types, "Input Strides": strides, "Concrete Inputs": values})
    assert (cost and cost.bytes) == size_bytes
