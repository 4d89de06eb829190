import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from kbench.models.anatomy import Launch, dissect
from kbench.models.choose import load_model
from kbench.models.roofline import Roofs, labelled_kernels
from kbench.models.spec import ModelSpec
from kbench.timing.case import Case
from kbench.timing.devices.cpu import Cpu
from kbench.timing.reading import read
from kbench.timing.runner import Runner
from kbench.timing.tally import Tally
from kbench.trace.attribute import Call
from kbench.trace.costs import Cost
from kbench.trace.events import Event
from tests.trace.build import kernel, trace_of

QUICK = "--device cpu --warmup-ms 1 --iters 4"
EXAMPLE = Path(__file__).parents[2] / "examples/own_model.py"


@pytest.fixture
def result(cli):
    return lambda line, *more: json.loads(cli(f"model {QUICK} --json - {line}", *more).out)["results"][0]


def anatomy(fn, *arguments, root=None):
    with torch.no_grad():
        return dissect(Runner(Case(name="case", fn=fn, inputs=[arguments]), Cpu()), root)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("mlp --dtype bfloat16", "aten::linear"),
        ("dlrm", "kbench::embedding_bags"),
        ("resnet18", "aten::conv2d"),
        ("transformer --seq-len 32", "aten::gelu"),
    ],
)
def test_built_in_models(result, line, expected):
    measured = result(f"{line} --batch-size 2")
    metrics = measured["metrics"]
    assert metrics["samples_per_s"] == pytest.approx(2e6 / metrics["wall_time_us"])
    assert metrics["peak_memory_bytes"] > metrics["weight_bytes"] > 0
    assert any(row["name"] == expected and row.get("module") for row in measured["kernels"])


def test_resnet18_has_its_known_size_and_work():
    model = load_model(ModelSpec("resnet18"), torch.device("cpu"))
    assert sum(parameter.numel() for parameter in model.module.parameters()) == 11_689_512
    with FlopCounterMode(display=False) as counter:
        model.module(*model.inputs())
    launches = anatomy(model.module, *model.inputs(), root=model.module).launches
    assert sum(launch.cost.flops for launch in launches if launch.cost) == counter.get_total_flops()
    assert [launch.module for launch in launches if launch.kernel == "aten::conv2d"][:2] == ["conv1", "layer1.*.conv1"]


ONES = torch.ones


@pytest.mark.parametrize(
    ("fn", "arguments", "flops"),
    [
        (functional.linear, (ONES(2, 3, 8), ONES(5, 8), ONES(5)), 2 * 6 * 8 * 5),
        (torch.matmul, (ONES(4, 2, 3), ONES(4, 3, 5)), 2 * 4 * 2 * 3 * 5),
        (torch.addmm, (ONES(5), ONES(2, 3), ONES(3, 5)), 2 * 2 * 3 * 5),
        (functional.conv1d, (ONES(2, 4, 11), ONES(6, 2, 3), ONES(6), 2, 1, 2, 2), 2 * (2 * 6 * 5) * 2 * 3),
        (
            functional.scaled_dot_product_attention,
            (ONES(1, 2, 4, 8), ONES(1, 2, 6, 8), ONES(1, 2, 6, 8)),
            2 * 2 * 24 * 16,
        ),
        (functional.scaled_dot_product_attention, (*[ONES(1, 1, 4, 8)] * 3, ONES(4, 4)), 2 * 16 * 16),
        (functional.max_pool2d, (ONES(1, 2, 9, 9), 3, 2, 1), 0),
        (torch.add, (ONES(4, 1), ONES(1, 5)), 0),
        (torch.mul, (ONES(4, 3).half(), 2), 0),
        (functional.layer_norm, (ONES(3, 8), [8], ONES(8), ONES(8)), 0),
        (functional.conv_transpose1d, (ONES(1, 2, 5), ONES(2, 4, 3)), 2 * 10 * 4 * 3),
        (functional.conv_transpose2d, (ONES(2, 4, 5, 6), ONES(4, 3, 3, 2), ONES(6), (2, 3), 1, 1, 2, 2), 2 * 240 * 18),
    ],
)
def test_costs_from_shapes(fn, arguments, flops):
    [launch] = anatomy(fn, *arguments).launches
    tensors = [argument for argument in (*arguments, fn(*arguments)) if isinstance(argument, torch.Tensor)]
    assert (launch.cost.flops, launch.cost.bytes) == (flops, sum(tensor.nbytes for tensor in tensors))


@pytest.mark.parametrize(
    ("fn", "arguments"),
    [
        (torch.masked_select, (ONES(3), ONES(3) > 0)),
        (torch.sort, (ONES(9),)),
        (torch.mm, (ONES(2, 2).to_sparse(), ONES(2, 2))),
    ],
)
def test_no_cost_where_shapes_do_not_determine_it(fn, arguments):
    assert [launch.cost for launch in anatomy(fn, *arguments).launches] == [None]


def test_autocast_is_rated_in_the_type_that_it_computes_in():
    with torch.autocast("cpu"):
        [launch] = anatomy(functional.linear, ONES(2, 8), ONES(5, 8)).launches
    assert launch.cost.dtype == "bfloat16"


def test_peak_memory_is_what_is_alive_at_once():
    assert anatomy(lambda x: x.sin().cos().exp().tan(), ONES(1000)).peak_allocated_bytes == 8000


def reading_of(*calls):
    tally = Tally()
    for kernels in calls:
        events = [kernel(number + 1, 100 * number, time_us, name) for number, (name, time_us) in enumerate(kernels)]
        tally.add_calls([Call(Event(), trace_of(*events).device_work)])
    return read(tally, kernels_are_on_host=False)


def test_an_operator_is_rated_over_all_its_kernels_and_only_under_a_known_roof():
    product, pointwise = Cost(10**6, 1000, "float32"), Cost(0, 10**5, "float32")
    launches = [
        Launch("gemm", "mm", 1, "fc", product),
        Launch("reduce", "mm", 1, "fc", product),
        Launch("add", "add", 2, None, pointwise),
    ]
    reading = reading_of(*[[("gemm", 8), ("reduce", 2), ("add", 4)]] * 3)
    for reads_memory, add_share in ((True, {"roofline_pct": 25}), (False, {})):
        gemm, add, reduce = labelled_kernels(
            reading, launches, Roofs(100, {"float32": (200, 999)}, lambda _, r=reads_memory: r)
        )
        assert (gemm.count, gemm.module, gemm.metrics["gflop_s"], gemm.metrics["roofline_pct"]) == (3, "fc", 100, 50)
        assert (reduce.metrics, add.metrics) == ({}, {"bytes": 10**5, "bandwidth_gb_s": 25, **add_share})


def test_calls_that_differ_get_labels_but_no_rates():
    launches = [Launch("gemm", "mm", 1, "fc", Cost(10**6, 1000, "float32"))]
    [row] = labelled_kernels(
        reading_of([("gemm", 8)], [("gemm", 8)] * 2), launches, Roofs(100, {"float32": (200, 999)}, bool)
    )
    assert (row.count, row.module, row.metrics) == (3, "fc", {})


def test_a_kernel_whose_number_varies_costs_the_others_nothing():
    cost = Cost(10**6, 1000, "float32")
    launches = [Launch("gemm", "mm", 1, "fc", cost, "forward"), Launch("gemm", "mm", 2, "fc", cost, "backward")]
    reading = reading_of([("gemm", 8), ("gemm", 20)], [("gemm", 12), ("gemm", 20), ("fill", 1)])
    rows = labelled_kernels(reading, launches, Roofs(100, {"float32": (200, 999)}, bool))
    assert [(row.name, row.phase, row.count, row.metrics.get("roofline_pct"), row.limit) for row in rows] == [
        ("gemm", "backward", 2, 25, "fp32 compute"),
        ("gemm", "forward", 2, 50, "fp32 compute"),
        ("fill", "backward", 1, None, None),
    ]


def test_own_model_with_verdict_and_trace(cli):
    output = cli(f"model {QUICK} --batch-size 512 --export-trace", f"{EXAMPLE}:classifier").out
    for expected in ("own_model.py:classifier, batch 512, fp32", "peak memory", "first call", "traces/model-"):
        assert expected in output
    assert "aunch-bound" in output


def test_inductors_kernels_are_counted(result):
    measured = result("--compile --batch-size 512", f"{EXAMPLE}:classifier")
    assert measured["metrics"]["compile_ms"] > measured["metrics"]["wall_time_us"] / 1e3
    assert any("cpp_fused" in row["name"] for row in measured["kernels"])
    assert any("gflop_s" in row.get("metrics", {}) for row in measured["kernels"])


@pytest.mark.parametrize(
    ("name", "weights"), [("distilbert/distilgpt2 --seq-len 8", 81_912_576), ("microsoft/resnet-50", 25_557_032)]
)
def test_hugging_face_models(result, name, weights):
    pytest.importorskip("transformers")
    measured = result(f"hf:{name} --iters 2")
    assert measured["params"]["model"] == f"hf:{name.split()[0]}"
    assert measured["metrics"]["weight_bytes"] == pytest.approx(4 * weights, rel=0.01)


def test_code_that_comes_with_a_model_never_runs(cli):
    pytest.importorskip("transformers")
    Path("remote").mkdir()
    Path("remote/config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}')
    Path("remote/code.py").write_text("open('ran', 'w')")
    assert "loading hf:remote failed" in cli("model hf:remote", status=1).err
    assert not Path("ran").exists()


def wrong_shape_error():
    """In the words of the torch that is installed."""
    with pytest.raises(RuntimeError) as raised:
        torch.nn.Linear(2, 2)(torch.ones(1, 3))
    return f"RuntimeError: {raised.value}"


@pytest.mark.parametrize(
    ("body", "flags", "status", "cause"),
    [
        ("raise OSError('no weights')", "", 1, "loading m.py:make failed: OSError: no weights"),
        ("return torch.nn.Linear(2, 2), torch.ones(1, 3)", "", 1, f"running m.py:make failed: {wrong_shape_error()}"),
        ("return torch.nn.Upsample(10**14), torch.ones(1, 1, 1)", "", 1, "ran out of memory"),
        ("return torch.nn.ReLU()", "", 2, "must return"),
        ("return torch.nn.ReLU(), torch.ones(1)", "--batch-size 8", 2, "no parameter batch_size"),
        ("raise SystemExit(0)", "", 1, "SystemExit"),
        ("return (", "", 2, "SyntaxError"),
    ],
)
def test_failing_model_gets_one_line_with_its_cause(cli, body, flags, status, cause):
    Path("m.py").write_text(f"import torch\ndef make():\n    {body}\n")
    message = cli(f"model m.py:make {QUICK} {flags}", status=status).err
    assert (cause in message, message.count("\n")) == (True, 1), message


def test_inputs_by_keyword(result):
    Path("m.py").write_text(
        "import torch\ndef make():\n    return torch.nn.Linear(2, 2), {'input': torch.ones(7, 2)}\n"
    )
    assert result("m.py:make --dtype bf16")["params"] == {"model": "m.py:make", "batch_size": 7, "dtype": "bf16"}


@pytest.mark.parametrize(("line", "cause"), [("resnet", "none of mlp"), ("mlp --seq-len 4", "takes no sequence")])
def test_bad_name_or_size(cli, line, cause):
    assert cause in cli(f"model {line}", status=2).err


@pytest.mark.gpu
@pytest.mark.parametrize("line", ["resnet18", "dlrm --cuda-graph", "transformer --compile --dtype bf16"])
def test_on_a_gpu(result, line):
    measured = result(f"{line} --device cuda")
    assert any(row.get("operator") for row in measured["kernels"])
    assert measured["metrics"]["peak_memory_bytes"] > measured["metrics"]["weight_bytes"]
