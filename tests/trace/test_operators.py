import json

import pytest
import torch

from kbench.trace.costs import cost_of
from kbench.trace.operators import operator_groups
from kbench.trace.process import read_processes
from tests.trace.build import event, kernel, launch, operator


def shaped(name, ts, dur, *dims, kind="float"):
    return event("cpu_op", name, ts, dur, **{"Input Dims": list(dims), "Input type": [kind] * len(dims)})


def groups_of(tmp_path, *events):
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    return operator_groups(read_processes(tmp_path / "t.json"))


def test_gpu_time_goes_once_to_the_operator_that_does_the_work(tmp_path):
    groups = groups_of(
        tmp_path,
        operator("my::layer", 0, 100),
        *(launch(1, 1), kernel(1, 200, 5, "own")),
        *(shaped("aten::linear", 10, 20, [2, 3], [4, 3]), shaped("aten::mm", 12, 10, [2, 3], [3, 4])),
        *(launch(2, 13), kernel(2, 210, 10, "gemm"), launch(3, 15), kernel(3, 215, 10, "reduce")),
        *(shaped("aten::softmax", 40, 20, [2, 4]), shaped("aten::_softmax", 41, 10, [2, 4])),
        *(launch(4, 42), kernel(4, 230, 7)),
        *(shaped("aten::mm", 120, 10, [2, 3], [3, 4]), launch(5, 121), kernel(5, 240, 10, "gemm")),
        *(shaped("aten::copy_", 140, 10, [8], [8]), launch(6, 141), kernel(6, 260, 1, "Memcpy HtoD", "gpu_memcpy")),
        shaped("aten::view", 160, 1, [8]),
    )
    assert [(g.name, g.calls, g.total_us, g.is_whole, g.copies_between_devices) for g in groups] == [
        ("aten::mm", 2, 25, True, False),
        ("aten::softmax", 1, 7, True, False),
        ("my::layer", 1, 5, False, False),
        ("aten::copy_", 1, 1, True, True),
    ]
    assert groups[0].args == {"Input Dims": [[2, 3], [3, 4]], "Input type": ["float", "float"]}
    assert groups[0].kernels_us == {"gemm": 20, "reduce": 10}


def test_a_sharded_tensor_counts_with_its_local_shape(tmp_path):
    [group] = groups_of(
        tmp_path,
        *(shaped("aten::softmax", 0, 50, [8, 4]), shaped("aten::_softmax", 1, 40, [8, 4])),
        *(operator("PythonSubclass", 2, 30), shaped("aten::_softmax", 3, 20, [2, 4])),
        *(launch(1, 5), kernel(1, 60, 3)),
    )
    assert group.args["Input Dims"] == [[2, 4]]


def test_cpu_groups_show_the_type_computed_in_and_add_up_to_the_outermost_operators(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(144, 5))
    with torch.no_grad(), torch.autocast("cpu"), torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(3):
            model(torch.ones(2, 3, 8, 8))
    profiler.export_chrome_trace(str(tmp_path / "t.json"))
    groups = operator_groups(read_processes(tmp_path / "t.json"))
    costs = {(g.name, g.calls, c.flops, c.dtype) for g in groups if (c := cost_of(g.name, g.args)) and g.is_whole}
    assert {cost for cost in costs if cost[2]} == {
        ("aten::convolution", 3, 2 * 2 * 4 * 36 * 27, "bfloat16"),
        ("aten::addmm", 3, 2 * 2 * 144 * 5, "bfloat16"),
    }
    outermost = [e for e in profiler.events() if e.cpu_parent is None and e.name.startswith("aten::")]
    assert sum(g.total_us for g in groups) == pytest.approx(sum(e.cpu_time_total for e in outermost), abs=1)
