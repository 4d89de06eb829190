"""Training steps and decode steps."""

import json
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from kbench.models.anatomy import dissect
from kbench.models.choose import load_model
from kbench.models.model import Model
from kbench.models.spec import ModelSpec
from kbench.models.training import TrainingStep, Update
from kbench.timing.case import Case
from kbench.timing.devices.cpu import Cpu
from kbench.timing.runner import Runner
from kbench.trace.costs import CAUSAL_ARGUMENT

CPU = torch.device("cpu")
PHASES = ("forward", "backward", "optimizer")
pytestmark = pytest.mark.usefixtures("set_peaks")


def training_step(model, **options):
    spec = ModelSpec("m.py:make", mode="train", **options)
    return TrainingStep(model, model.module, Update(model.inner, spec, in_graph=False), spec, CPU)


def launches_of(fn, model):
    return dissect(Runner(Case(name="step", fn=fn, inputs=[model.inputs()]), Cpu()), model.inner).launches


def flops_by(result, *keys):
    flops = Counter()
    for row in result["kernels"]:
        flops[tuple(map(row.get, keys))] += row.get("metrics", {}).get("flops", 0)
    return +flops


def assert_is_the_mlps_step(result, batch_size):
    product = 2 * batch_size * 1024 * 1024
    expected = {("forward", layer): product for layer in "0246"} | {("backward", layer): 2 * product for layer in "246"}
    assert flops_by(result, "phase", "module") == {**expected, ("backward", "0"): product}  # no gradient for the input
    metrics = result["metrics"]
    assert sum(metrics[f"{phase}_us"] for phase in PHASES) == pytest.approx(metrics["kernel_time_us"])
    assert {row.get("phase") for row in result["kernels"]} == set(PHASES)


@pytest.mark.parametrize(("optimizer", "copies", "passes"), [("adamw", 4, 7), ("sgd", 3, 5)])
def test_a_training_step_gives_each_kernel_its_phase_and_module(results, optimizer, copies, passes):
    [result] = results(f"mlp --mode train --batch-size 2 --optimizer {optimizer}")
    assert_is_the_mlps_step(result, 2)
    weight_bytes = result["metrics"]["weight_bytes"]
    assert result["metrics"]["peak_memory_bytes"] == pytest.approx(copies * weight_bytes, rel=0.01)
    [update] = (row for row in result["kernels"] if row["name"] == f"aten::_fused_{optimizer}_")
    assert (update["phase"], update["metrics"]["bytes"]) == ("optimizer", passes * weight_bytes)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_dlrm_updates_its_tables_in_the_backward_pass(results, monkeypatch, dtype):
    monkeypatch.setattr("kbench.models.built_in._ROWS", 100)
    [result] = results(f"dlrm --mode train --batch-size 2 --dtype {dtype}")
    of_tables = [row for row in result["kernels"] if row.get("module") == "embeddings" and "kbench" in row["name"]]
    assert sorted(row["phase"] for row in of_tables) == ["backward", "forward"]


def test_backward_keeps_its_modules_on_another_thread(monkeypatch):
    """As it runs on a GPU."""
    model = load_model(ModelSpec("mlp", mode="train"), CPU)
    runner = Runner(Case(name="step", fn=training_step(model), inputs=[model.inputs()]), Cpu())
    runner.warm(0, 1)
    expected = [(launch.kernel, launch.module, launch.phase) for launch in dissect(runner, model.inner).launches]

    def backward_elsewhere(loss):
        thread = threading.Thread(target=torch.autograd.backward, args=[loss])
        thread.start()
        thread.join()

    monkeypatch.setattr(torch.Tensor, "backward", backward_elsewhere)
    runner.native_work.uses_other_threads = True
    assert [
        (launch.kernel, launch.module, launch.phase) for launch in dissect(runner, model.inner).launches
    ] == expected
    assert ("aten::mm", "4", "backward") in expected


def test_a_step_changes_no_weight_and_counts_the_flops_that_torch_counts():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Conv2d(4, 6, 3, stride=2)
    model = Model(torch.nn.Sequential(*layers), lambda _: (torch.randn(2, 3, 9, 9),), 2)
    before = {name: value.clone() for name, value in model.module.state_dict().items() if value.is_floating_point()}
    step = training_step(model)
    with FlopCounterMode(display=False) as counter:
        step(*model.inputs())
    assert sum(launch.cost.flops for launch in launches_of(step, model) if launch.cost) == counter.get_total_flops()
    assert all(torch.equal(model.module.state_dict()[name], value) for name, value in before.items())


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_training_in_16_bits_is_mixed_precision(dtype):
    model = load_model(ModelSpec("mlp", dtype=dtype, mode="train"), CPU)
    launches = launches_of(training_step(model, dtype=dtype), model)
    assert {launch.cost.dtype for launch in launches if launch.cost and launch.cost.flops} == {
        {"bf16": "bfloat16", "fp16": "float16"}[dtype]
    }
    assert {weight.dtype for weight in model.module.parameters()} == {torch.float32}
    assert "aten::_fused_adamw_" in [launch.kernel for launch in launches]


def test_the_kernels_own_attention_operators_have_rates():
    query = torch.ones(1, 2, 4, 8, requires_grad=True)

    def step():
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, query, query, is_causal=True)[
            0
        ].sum().backward()

    launches = launches_of(step, Model(torch.nn.Identity(), lambda _: (), None))
    one_product = 2 * 2 * (1 + 2 + 3 + 4) * 8
    assert [launch.cost.flops for launch in launches if "attention" in launch.kernel] == [
        2 * one_product,
        5 * one_product,
    ]
    for name, place in CAUSAL_ARGUMENT.items():  # most of them run only on a GPU
        names = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
        assert (names[place], names.index("query")) == ("is_causal", name.endswith("backward"))


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        ("torch.nn.EmbeddingBag(9, 4, sparse=True), torch.ones(2, 3, dtype=torch.long)", "aten::add_"),
        ("torch.nn.LSTM(4, 4), torch.nn.Linear(4, 4)(torch.ones(2, 3, 4))", "aten::_fused_adamw_"),
    ],
)
def test_own_model_trains_with_no_loss_of_its_own(results, body, kernel):
    Path("m.py").write_text(f"import torch\ndef make():\n    return {body}\n")
    [result] = results("m.py:make --mode train")
    assert kernel in [row["name"] for row in result["kernels"] if row["phase"] == "optimizer"]


@torch.no_grad()
def test_the_built_in_decoder_attends_to_its_whole_cache(results):
    [result] = results("transformer --mode decode --seq-len 300 --batch-size 2")
    assert flops_by(result, "name")["aten::scaled_dot_product_attention",] == 4 * (4 * 2 * 301 * 256)
    module = load_model(ModelSpec("transformer", sequence_length=5, mode="decode"), CPU).module
    tokens, projected = torch.randint(99, (1, 6)), []
    for layer in module.layers:
        layer.qkv.register_forward_hook(lambda _, __, output: projected.append(output))
    whole = module(tokens)
    cache = torch.stack([output.unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)[1:] for output in projected])
    cache[..., -1, :] = 0
    torch.testing.assert_close(module(tokens[:, -1:], cache), whole, atol=1e-4, rtol=1e-4)


GROWING = """
import dataclasses, torch

@dataclasses.dataclass
class Cache:
    layers: list

class Decoder(torch.nn.Linear):
    def forward(self, token, state):
        assert (len(state.layers[0]), state.layers[0].dtype) == (1000, self.weight.dtype)
        for number in range(10):
            state.layers[number] = torch.cat([state.layers[number], super().forward(token)])

def make(mode):
    return Decoder(4, 4), (torch.ones(1, 4), Cache([torch.ones(1000, 4) for _ in range(10)]))
"""


@pytest.mark.parametrize("mode", ["forward", "decode"])
def test_own_cache_is_converted_and_reset(results, mode):
    Path("m.py").write_text(GROWING)
    [result] = results(f"m.py:make --mode {mode} --dtype bf16")
    if mode == "decode":  # the cache, and the one layer of it that is there twice at a time
        assert result["metrics"]["peak_memory_bytes"] == pytest.approx(11 * 1000 * 4 * 2, rel=0.01)


def test_a_timed_decode_step_frees_the_old_cache_as_it_goes(results):
    """Otherwise each call would get its memory afresh from the system, which generation does not."""
    Path("m.py").write_text(
        "import torch, weakref\n"
        "class Decoder(torch.nn.Module):\n"
        "    def forward(self, cache):\n"
        "        old, cache[0] = weakref.ref(cache[0]), cache[0].repeat(2)\n"
        "        assert old() is None\n"
        "def make():\n"
        "    return Decoder(), ([torch.ones(4)],)\n"
    )
    assert results("m.py:make --mode decode")[0]["kernels"][0]["name"] == "aten::repeat"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("mlp --mode decode", "generates no tokens"),
        ("m.py:make --mode decode", "returns no cache"),
        ("m.py:make --mode train", "no weight that takes a gradient"),
        ("mlp --optimizer sgd", "is for --mode train"),
    ],
)
def test_a_mode_that_does_not_fit_is_refused(cli, line, cause):
    Path("m.py").write_text("import torch\ndef make():\n    return torch.nn.ReLU(), torch.ones(2, 2)\n")
    assert cause in cli(f"model {line} --device cpu", status=2).err


def on_a_gpu(cli, line):
    return json.loads(cli(f"model {line} --device cuda --warmup-ms 5 --iters 6 --json -").out)["results"]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--dtype fp16 --cuda-graph"])
def test_training_on_a_gpu(cli, flags):
    [result] = on_a_gpu(cli, f"mlp --mode train --batch-size 256 {flags}")
    assert_is_the_mlps_step(result, 256)


def phases_with_rated_attention(result):
    return {phase for operator, phase in flops_by(result, "operator", "phase") if "attention" in operator}


@pytest.mark.gpu
def test_decoding_in_two_types_on_a_gpu(cli):
    fp32, bf16 = on_a_gpu(cli, "transformer --mode decode --dtype fp32,bf16 --batch-size 4")
    assert phases_with_rated_attention(fp32) == phases_with_rated_attention(bf16) == {None}
    assert 0 < bf16["metrics"]["relative_error"] < 0.05


ATTENTION = """
import torch

class Attention(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(super().forward(x), x, x, is_causal=True)

def make():
    return Attention(64, 64), torch.randn(2, 4, 128, 64)
"""


@pytest.mark.gpu
def test_compiled_attention_has_rates_on_a_gpu(cli):
    Path("m.py").write_text(ATTENTION)
    [result] = on_a_gpu(cli, "m.py:make --mode train --dtype bf16 --compile")
    assert phases_with_rated_attention(result) == {"forward", "backward"}


@pytest.mark.gpu
def test_dlrm_trains_on_a_gpu(cli):
    [result] = on_a_gpu(cli, "dlrm --mode train --batch-size 64")
    assert {row["phase"] for row in result["kernels"] if row.get("module") == "embeddings"} == {"forward", "backward"}
