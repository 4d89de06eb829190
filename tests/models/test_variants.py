"""Several variants of a model in one run."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from kbench import Result
from kbench.models.choose import load_models
from kbench.models.spec import ModelSpec
from kbench.report.models import findings
from kbench.trace.survey import survey

QUICK = "--device cpu --warmup-ms 1 --iters 2"
pytestmark = pytest.mark.usefixtures("set_peaks")


def test_each_variant_is_set_against_the_first_of_its_size(cli):
    output = cli(f"model mlp {QUICK} --dtype fp32,bfloat16,bf16 --batch-size 1,4 --json all.json").out
    results = json.loads(Path("all.json").read_text())["results"]
    assert [(r["params"]["batch_size"], r["params"]["dtype"]) for r in results] == [
        (size, dtype) for size in (1, 4) for dtype in ("fp32", "bf16")
    ]
    one, _, four, four_bf16 = (result["metrics"] for result in results)
    assert four["speedup"] == pytest.approx(4 * one["kernel_time_us"] / four["kernel_time_us"])
    assert four_bf16["wall_speedup"] == pytest.approx(four["wall_time_us"] / four_bf16["wall_time_us"])
    assert "speedup" not in one and "relative_error" not in four

    specs = [ModelSpec("mlp", batch_size=4, dtype=dtype) for dtype in ("fp32", "bf16")]
    exact, rough = (model.module(*model.inputs()).float() for model in load_models(specs, torch.device("cpu")).values())
    assert four_bf16["relative_error"] == pytest.approx(((rough - exact).norm() / exact.norm()).item(), rel=0.01)
    assert re.search(r"\nbatch 4, bf16 .*x .*x .*e-0\d  batch 4, fp32\n", output)
    assert re.search(r"From batch 1, fp32 to batch 4, fp32, per sample: .*\nkernel .*\naten::", output)


def test_sizes_share_their_weights():
    specs = [ModelSpec("mlp", size, dtype=dtype) for dtype in ("fp32", "bf16") for size in (1, 2)]
    models = load_models(specs, torch.device("cpu")).values()
    assert len({model.module for model in models}) == 2
    assert [len(model.inputs()[0]) for model in models] == [1, 2, 1, 2]


ATTENTION = """
import torch

class Attention(torch.nn.Linear):
    def forward(self, x):
        x = torch.nn.functional.dropout(x, 0.5, self.training)
        return torch.nn.functional.scaled_dot_product_attention(super().forward(x), x, x)

def make(batch_size=1):
    return Attention(8, 8), torch.randn(batch_size, 2, 16, 8)
"""


def test_compiled_beside_eager_keeps_the_rates_of_attention(cli):
    Path("m.py").write_text(ATTENTION)
    printed = cli(f"model m.py:make {QUICK} --compile --eager --json -")
    eager, compiled = json.loads(printed.out)["results"]
    assert "aten::linear" not in printed.err.partition("The kernels of eager")[0]  # it did not go: it became addmm
    assert ("compile_ms" in eager["metrics"], compiled["params"]["compile"]) == (False, True)
    assert compiled["metrics"]["relative_error"] < 1e-5
    for result in (eager, compiled):
        assert [row["metrics"]["flops"] for row in result["kernels"] if "attention" in row["name"]] == [
            4 * 2 * 16 * 16 * 8
        ]


def test_dropout_is_no_difference_between_outputs(results):
    Path("m.py").write_text(ATTENTION)
    _, mixed = results("m.py:make --mode train --dtype fp32,bf16")
    assert 0 < mixed["metrics"]["relative_error"] < 0.02


def test_a_variant_that_fails_leaves_the_others(cli):
    Path("m.py").write_text(
        "from torch import nn, ones\ndef make(batch_size):\n return nn.Upsample(batch_size**7), ones(batch_size, 1, 1)"
    )
    printed = cli(f"model m.py:make {QUICK} --batch-size 100,1,2", status=1)
    assert re.search(r"\nbatch 2 .*x  batch 1\nbatch 100 +failed", printed.out)
    assert "error: [batch 100]: running m.py:make ran out of memory" in printed.err


def test_an_overflow_is_named(results):
    Path("m.py").write_text("import torch\ndef make():\n    return torch.nn.ReLU(), torch.full((2, 2), 1e6)\n")
    _, half = results("m.py:make --dtype fp32,fp16")
    assert "relative_error" not in half["metrics"]
    assert "output_not_finite" in [notice["code"] for notice in half["warnings"]]


@pytest.mark.parametrize(("bf16_gflop_s", "is_slow"), [(1000, True), (20_000, False)])
def test_a_type_that_the_device_is_slow_at_is_named_as_the_cause(cli, set_peaks, bf16_gflop_s, is_slow):
    set_peaks(float32=10_000, bfloat16=bf16_gflop_s)
    printed = cli(f"model mlp {QUICK} --dtype bf16 --batch-size 2")
    assert f"{bf16_gflop_s / 10_000:.2f}x the fp32 peak" in printed.out and "The limit is bf16 compute" in printed.out
    assert ("is only 10% of its fp32 peak" in printed.err) == is_slow


def test_too_many_variants_are_refused_at_once(cli):
    sizes = ",".join(map(str, range(1, 18)))
    assert "34 variants" in cli(f"model mlp --dtype fp32,bf16 --batch-size {sizes}", status=2).err


def test_a_rate_and_a_speedup_are_as_uncertain_as_their_times(cli):
    printed = cli("model mlp --device cpu --warmup-ms 1 --iters 12 --batch-size 1,2 --json -")
    one, two = (result["metrics"] for result in json.loads(printed.out)["results"])
    assert two["samples_per_s_interval_pct"] == two["wall_time_interval_pct"] > 0
    assert two["speedup_interval_pct"] == math.hypot(one["kernel_time_interval_pct"], two["kernel_time_interval_pct"])
    assert re.search(r"\nbatch 2 .*\dx ± [\d.]+% ", printed.err)


def test_a_longer_cache_is_explained_and_is_no_speedup(cli):
    output = cli(f"model transformer {QUICK} --mode decode --batch-size 2 --seq-len 4,2048").out
    explanation = output.partition("From length 4 to length 2,048: ")[2].partition("\n\n")[0]
    assert "aten::scaled_dot_product_attention" in explanation and "speedup" not in output


@pytest.mark.parametrize(("dtype", "item_bytes"), [("fp32", 4), ("bf16", 2)])
def test_a_growing_cache_has_its_bytes(results, dtype, item_bytes):
    Path("m.py").write_text(
        "import torch\n"
        "class Growing(torch.nn.Module):\n"
        "    def forward(self, old, new):\n"
        "        return torch.cat([old, new], 1), torch.stack([old, old])\n"
        "def make():\n"
        "    return Growing(), (torch.ones(3, 100, 8), torch.ones(3, 1, 8))\n"
    )
    [result] = results(f"m.py:make --dtype {dtype}")
    moved_bytes = {row["name"]: row["metrics"]["bytes"] for row in result["kernels"]}
    assert moved_bytes == {"aten::cat": 2 * 3 * 101 * 8 * item_bytes, "aten::stack": 2 * 2 * 3 * 100 * 8 * item_bytes}


@pytest.mark.parametrize(
    ("overhead_pct", "start"),
    [(19.4, "Not launch-bound: 19%"), (19.6, "Partly launch-bound: 20%"), (49.6, "Launch-bound: 50%")],
)
def test_the_verdict_agrees_with_its_figure(overhead_pct, start):
    assert findings(Result(name="model", metrics={"overhead_pct": overhead_pct}))[0].startswith(start)


def test_a_hub_name_without_its_prefix_is_recognised(cli):
    assert "write hf:distilbert/distilgpt2" in cli("model distilbert/distilgpt2", status=2).err


def test_a_trace_labels_the_variants_as_the_table_does(results):
    results("mlp --batch-size 1,2 --trace-url t.json")
    assert [case.result.params["range"] for case in survey("t.json")] == ["call: batch 1", "call: batch 2"]
