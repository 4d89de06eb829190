"""`kbench ops --from-trace`: operators rebuilt from what a trace recorded."""

# ruff: noqa: B008 - the defaults make each call's arguments before it is recorded

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from kbench.families.family import Declined
from kbench.ops import RandomTensor
from kbench.ops.replay.choose import replayable_groups
from kbench.ops.replay.family import likeliest_types, working_call
from kbench.ops.replay.file import benchmark_source
from kbench.ops.replay.rebuild import rebuild
from kbench.runs.process import Command
from kbench.runs.turns import run_in_turns
from kbench.timing.devices.choose import open_device
from kbench.trace.operators import OperatorGroup, operator_groups
from kbench.trace.process import read_processes
from kbench.trace.survey import survey
from tests.trace.build import event

QUICK = "--warmup-runs 1 --iters 3"
X, IMAGE, INDEX = torch.randn(6, 8), torch.randn(2, 4, 8, 8), torch.tensor([1, 5, 2, 0])
HALF = X.bfloat16()

# Each is one call at the level that is replayed.
CALLS = {
    "transposed": lambda a=X, b=X.t(): torch.mm(a, b),
    "sliced": lambda a=X[::2, 1:5]: a.sin(),
    "broadcast": lambda a=X.expand(3, 6, 8): a.sum((0, 2), keepdim=True),
    "overlapping": lambda a=X.flatten().unfold(0, 4, 2): a.exp(),
    "in place": lambda a=X.clone(): a.add_(X, alpha=2),
    "out": lambda out=X.clone(): torch.mul(X, X, out=out),
    "plain number": lambda: HALF * 3.0,
    "infinity": lambda mask=X > 0: X.masked_fill(mask, float("-inf")),
    "type": lambda: torch.softmax(HALF, 1, dtype=torch.float32),
    "fp8": lambda a=X.to(torch.float8_e4m3fn), out=X.clone(): out.copy_(a),
    "list": lambda: torch.cat([X, X], dim=1),
    "foreach": lambda a=[X.clone(), X.clone()]: torch._foreach_mul_(a, [0.5, 2.0]),
    "factory": lambda: torch.ones(3, 5, dtype=torch.int32),
    "integers": lambda: INDEX.cumsum(0),
    "embedding": lambda: F.embedding(INDEX, X),
    "bags": lambda offsets=INDEX[:2] * 0: F.embedding_bag(INDEX, X, offsets, mode="sum"),
    "gather": lambda index=INDEX[None].int().long(): X.gather(1, index),
    "index_add": lambda rows=X[:4]: X.index_add(0, INDEX, rows),
    "loss": lambda logits=X[:4]: F.cross_entropy(logits, INDEX),
    "convolution": lambda window=IMAGE[:, :, :3, :3]: F.conv2d(IMAGE, window, stride=2, padding=1),
    "batch norm": lambda ones=torch.ones(4): F.batch_norm(IMAGE, ones, ones),
    "attention": lambda: F.scaled_dot_product_attention(IMAGE, IMAGE, IMAGE, is_causal=True),
    "top k": lambda: X.topk(3),
}


def recorded(path, function, **options):
    with torch.profiler.profile(**{"record_shapes": True, **options}) as profiler:
        function()
    profiler.export_chrome_trace(str(path))
    return path


def whole_groups(path):
    return [group for group in operator_groups(read_processes(path)) if group.is_whole]


def group_of(name, *arguments):
    """Each argument is its type, its shape and its text."""
    columns = map(list, zip(*arguments, strict=True))
    args = dict(zip(("Input type", "Input Dims", "Concrete Inputs"), columns, strict=True))
    return OperatorGroup(name, args, on_gpu=False, calls=1, total_us=1)


@pytest.mark.parametrize("name", CALLS)
def test_the_written_file_records_as_the_original_did(name, tmp_path):
    groups = whole_groups(recorded(tmp_path / "first.json", CALLS[name]))
    [group] = groups
    source = benchmark_source(working_call(group, likeliest_types(groups), open_device("cpu")), group)
    (tmp_path / "written.py").write_text(source)
    [benchmark] = [value for name, value in runpy.run_path(tmp_path / "written.py").items() if "traced" in name]
    problem = benchmark.function("cpu")
    inputs = problem.draw()
    [again] = whole_groups(recorded(tmp_path / "second.json", lambda: problem.reference(*inputs)))
    assert (again.name, again.args) == (group.name, group.args)
    assert benchmark(device="cpu", warmup_runs=1, iters=3)[0].kernel_time_us


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_training_step_replays(cli, device):
    layers = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32)
    model, tokens = torch.nn.Sequential(*layers).to(device), torch.randint(32, (64,), device=device)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        F.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()

    step()
    recorded("t.json", step)
    printed = cli(f"ops --from-trace t.json --top 500 --device {device} {QUICK} --json r.json").out
    results = json.loads(Path("r.json").read_text())["results"]
    timed = {result["name"] for result in results if result["metrics"].get("kernel_time_us")}
    wanted = {"addmm", "mm", "embedding", "embedding_backward", "gelu_backward", "native_layer_norm_backward"}
    assert timed >= {f"aten::{name}" for name in wanted | {"cross_entropy_loss", "nll_loss_backward"}}, printed
    assert "assumes uniform indices" in printed
    assert "does not run" not in printed


def test_the_table_sets_the_recorded_time_beside_the_replay_and_writes_a_row(cli):
    args = {"Input type": ["float", "float"], "Input Dims": [[8, 16], [16, 4]], "Input Strides": [[16, 1], [4, 1]]}
    calls = [("aten::mm", 30), ("mine::fused", 25), ("aten::mm", 40), ("aten::add", 5)]
    events = [
        {"ph": "X", "cat": "cpu_op", "name": name, "pid": 1, "tid": 1, "ts": 100 * place, "dur": dur, "args": args}
        for place, (name, dur) in enumerate(calls)
    ]
    Path("t.json").write_text(json.dumps({"traceEvents": events}))
    printed = cli(f"ops --from-trace t.json --device cpu {QUICK} --json r.json").out
    [result] = json.loads(Path("r.json").read_text())["results"]
    assert [result["metrics"][name] for name in ("recorded_time_us", "recorded_calls", "flops")] == [35, 2, 1024]
    assert "Replayed 1 operator, with 70% of the operators' time. Their calls took 70.0 us in the trace" in printed
    assert "#2: not rebuilt: kbench calls only aten:: operators" in printed
    assert "aten::add" not in printed
    assert printed.startswith(f"in the trace: an unnamed CPU\nhere: {open_device('cpu').name}, 1 thread")
    assert result["method"]["recorded_on"] == "an unnamed CPU"

    cli("ops --from-trace t.json --device cpu --write mine.py")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("={}", '={"einsum": lambda a, b: a @ b}'))
    assert "einsum" in cli(f"ops mine.py --device cpu {QUICK}").out
    assert "that file exists" in cli("ops --from-trace t.json --write mine.py", status=2).err
    assert "#2 cannot be rebuilt" in cli("ops --from-trace t.json --write other.py --row 2", status=1).err


def test_a_row_that_crashes_torch_costs_no_other_row(cli):
    """Attention divides by zero if the keys have more heads than the queries."""
    query, key, flags = ("float", [2, 4, 16, 8], ""), ("float", [2, 8, 16, 8], ""), [("Scalar", [], "0."), FALSE]
    attention = group_of("aten::_scaled_dot_product_flash_attention_for_cpu", query, key, key, *flags)
    groups = [group_of("aten::mm", TENSOR, TENSOR), attention, group_of("aten::relu", TENSOR)]
    events = [event("cpu_op", group.name, 100 * place, 50 - place, **group.args) for place, group in enumerate(groups)]
    Path("t.json").write_text(json.dumps({"traceEvents": events}))
    printed = cli(f"ops --from-trace t.json --device cpu {QUICK} --json r.json --trace-url out.json", status=1)
    product, crashed, relu = json.loads(Path("r.json").read_text())["results"]
    assert product["metrics"]["kernel_time_us"] and relu["metrics"]["kernel_time_us"]
    assert crashed["error"].startswith("its process was ended by SIG") and crashed["error"] in printed.err
    assert [len(case.calls) for case in survey("out.json")] == [3, 3]
    assert "#2 cannot be rebuilt: its process" in cli("ops --from-trace t.json --write a.py --row 2", status=1).err


@pytest.mark.parametrize(
    ("trace", "device"), [("h100-qwen-warmup-spill", "NVIDIA H100 80GB HBM3"), ("b200-eager", "NVIDIA B200")]
)
def test_the_gpu_of_a_trace_is_named(public_data, trace, device):
    assert replayable_groups(public_data / f"traces/{trace}.json.gz")[1] == device


def test_a_replay_takes_turns_under_ab(tmp_path):
    trace = recorded(tmp_path / "t.json", X.sin)
    line = [sys.executable, "-m", "kbench", "ops", "--from-trace", str(trace), "--device", "cpu", *QUICK.split()]
    results, took_turns = run_in_turns({"A": Command(line)}, any_process=False)
    assert took_turns and [result.method.stopped_by for result in results["A"]] == ["fixed turns"]


def test_a_wrong_option_is_no_rows_fault(cli):
    recorded("t.json", X.sin)
    assert (
        "does not fit" in cli("ops --from-trace t.json --device cpu --flush-gpu-cache-size-mb 1000000000", status=2).err
    )


def test_rows_that_read_alike_are_told_apart(cli):
    square = torch.randn(8, 8)
    recorded("t.json", lambda a=square, b=square.t(): (torch.mm(a, a), torch.mm(a, b)))
    printed = cli(f"ops --from-trace t.json --device cpu --top 2 {QUICK}").out
    [line] = [line for line in printed.splitlines() if line.startswith("#1 has ")]
    assert {part[7:] for part in line.split("; ")} == {"float32[8, 8]", "float32[8, 8] strides [1, 8]"}


TENSOR, LONGS, NOTHING = ("float", [4, 4], ""), ("long int", [4], ""), ("", [], "")
FALSE = ("Scalar", [], "False")


@pytest.mark.parametrize(
    ("group", "reason"),
    [
        (group_of("aten::from_file", ("", [], "t.json"), *[NOTHING] * 6), "does not record its filename"),
        (group_of("aten::from_file", ("Scalar", [], "t.json")), "damaged"),
        (group_of("aten::save", TENSOR, NOTHING), "no such tensor operator"),
        (group_of("aten::_print", NOTHING), "computes no tensor"),
        (group_of("aten::__class__", TENSOR), "no such tensor operator"),
        (group_of("aten::sin(x); import os", TENSOR), "only aten::"),
        (group_of("c10d::allreduce_", TENSOR), "only aten::"),
        (group_of("aten::t", TENSOR), "computes no tensor"),
        (group_of("aten::_unsafe_index", TENSOR, NOTHING), "computes no tensor"),
        (group_of("aten::pow", TENSOR, ("Scalar", [], "__import__('os')")), "damaged"),
        (group_of("aten::sin", ("float", [-4, "x"], "")), "damaged"),
        (group_of("aten::sin", ("c10::qint8", [4], "")), "cannot make"),
        (group_of("aten::sin", ("float", [10**6, 10**6], "")), "free here"),
        (group_of("aten::mul", ("float", [10**6, 1], ""), ("float", [1, 10**6], "")), "free here"),
        (group_of("aten::mm", TENSOR, ("float", [5, 5], "")), "does not run on cpu"),
        (group_of("aten::mm", TENSOR), "no overload"),
        (group_of("aten::index", TENSOR, NOTHING), "does not record its indices"),
        (group_of("aten::repeat_interleave", LONGS, NOTHING), "integer tensor repeats"),
        (group_of("aten::gather", TENSOR, ("Scalar", [], "7"), LONGS), "range of its index"),
        (group_of("aten::softmax", TENSOR, ("Scalar", [], ""), NOTHING), "does not record its dim"),
        (group_of("aten::cat", ("TensorList", [], ""), ("Scalar", [], "0")), "beyond 30"),
    ],
)
def test_what_cannot_be_rebuilt_gets_its_reason(group, reason):
    with pytest.raises(Declined, match=reason):
        working_call(group, likeliest_types([group]), open_device("cpu"))


def test_a_sum_whose_axes_were_not_recorded_is_not_taken_for_a_sum_of_everything():
    group = group_of("aten::sum", TENSOR, NOTHING, ("Scalar", [], ""), NOTHING)
    del group.args["Concrete Inputs"]
    with pytest.raises(Declined, match="does not record its dim"):
        rebuild(group, likeliest_types([]))


def test_a_list_takes_the_type_of_other_tensors_of_its_shape():
    joined = group_of("aten::cat", ("TensorList", [[2, 3], [2, 3]], ""), ("Scalar", [], "0"))
    others = [group_of("aten::neg", ("c10::Half", [2, 3], "")), group_of("aten::mm", TENSOR, TENSOR)]
    call = rebuild(joined, likeliest_types([joined, *others]))
    assert call.arguments["tensors"] == [RandomTensor((2, 3), torch.float16)] * 2


@pytest.mark.parametrize(("includes_last", "offsets"), [("False", [0, 3, 6, 9]), ("True", [0, 4, 8, 12])])
def test_bags_share_the_indices_evenly(includes_last, offsets):
    flags = [("Scalar", [], text) for text in ("False", "0", "False")]
    tensors = TENSOR, ("long int", [12], ""), LONGS
    group = group_of("aten::embedding_bag", *tensors, *flags, NOTHING, ("Scalar", [], includes_last))
    assert rebuild(group, likeliest_types([])).arguments["offsets"].make("cpu").tolist() == offsets


def test_a_public_trace_is_rebuilt_whole(public_data):
    groups = operator_groups(read_processes(public_data / "traces/h100-qwen-warmup-spill.json.gz"))
    list_types = likeliest_types(groups)
    calls = [rebuild(group, list_types) for group in groups[:20]]
    assert sum(group.total_us for group in groups[:20]) > 0.95 * sum(group.total_us for group in groups)
    assert calls[0].arguments["mat2"] == RandomTensor((1024, 2816), torch.bfloat16, strides=(1, 1024))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ops", "--from-trace"),
        ("ops --from-trace .", "give one trace in it"),
        ("ops gemm --top 3", "--top needs --from-trace"),
        ("ops gemm --from-trace t.json", "a TARGET"),
        ("ops --from-trace t.json --candidate c.py", "--candidate"),
        ("ops --from-trace t.json --row 2", "--row needs --write"),
        ("ops --from-trace t.json", "record_shapes=True"),
    ],
)
def test_refusals(cli, line, message):
    recorded("t.json", X.sin, record_shapes=False)
    assert message in cli(line, status=2).err
