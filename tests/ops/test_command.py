"""`kbench ops`: its tables, its files and its refusals."""

import contextlib
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kbench
from kbench.cli.command_lines import command_line
from kbench.families.run import run_family
from kbench.ops.axes import points_of
from kbench.ops.family import OpsFamily
from kbench.ops.job import BUILT_IN, OpsJob, parse_overrides
from kbench.ops.load import sources_of
from kbench.runs.sweep_file import Point, Sweep, SweepJob
from kbench.runs.sweep_rows import sweep_rows
from kbench.timing.devices.choose import open_device
from kbench.timing.settings import Settings

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = "--warmup-runs 1 --iters 6 --device cpu"
BENCHMARK = """
import torch, kbench

def picky(x):
    if len(x) > 10:
        raise kbench.Declined("too long")
    return x + x

@kbench.benchmark(size=[8, 16], dtype=[torch.float32])
def double(size, dtype):
    candidates = {"picky": picky, "wrong": lambda x: 3 * x, "a|b": lambda x: x + x}
    inputs = lambda: torch.rand(size, dtype=dtype)
    return kbench.Problem(inputs=inputs, reference=lambda x: 2 * x, candidates=candidates)
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        return self.linear(x)

batch, half = 10**9, 4
width = 2 * half

def get_inputs():
    return [torch.rand(batch, width)]

def get_init_inputs():
    return [width]
"""


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


def candidate(first_line="pass"):
    return PROBLEM.replace("class Model", "class ModelNew").replace(
        "return self.", f"{first_line}\n        return self."
    )


def test_table_of_a_file(cli):
    write("mine.py", BENCHMARK)
    shown = cli(f"ops mine.py {QUICK} --json run.json --markdown --trace-url trace.json", status=1)
    rows = {(row.params["candidate"], row.params["size"]): row for row in kbench.read_results("run.json")}
    assert ("picky", 16) not in rows and rows["picky", 8].kernel_time_us
    assert rows["wrong", 8].error and not rows["wrong", 8].metrics
    for size in (8, 16):
        own, reference = rows["a|b", size], rows["reference", size]
        assert own.params == {"size": size, "dtype": "float32", "phase": "forward", "candidate": "a|b"}
        assert own.metrics["speedup"] == reference.kernel_time_us / own.kernel_time_us
    mean = (rows["a|b", 8].metrics["speedup"] * rows["a|b", 16].metrics["speedup"]) ** 0.5
    assert any(r"a\|b" in line and "2 of 2" in line and f"{mean:.2f}x" in line for line in shown.out.splitlines())
    assert "picky declined 1 shape: too long" in shown.out and "error: wrong, size=8: output is wrong" in shown.err
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    pytest.importorskip("matplotlib")
    cli("report run.json --output page.html")
    assert "Candidates" in Path("page.html").read_text()


def test_outputs_that_fit_once_but_cannot_be_checked_are_refused(monkeypatch):
    monkeypatch.setattr(type(open_device("cpu")), "free_memory_bytes", lambda _: 6_000_000)
    problem = kbench.Problem(inputs=lambda: torch.rand(1000), reference=lambda x: x.outer(x), candidates={})
    with pytest.raises(kbench.BadInputError, match=r"need about 12\.0 MB to run and check"):
        kbench.benchmark(lambda: problem)(device="cpu")


def test_a_run_in_which_every_shape_is_declined_does_not_pass(cli):
    Path("picky.py").write_text(BENCHMARK.replace(', "wrong": lambda x: 3 * x, "a|b": lambda x: x + x', ""))
    assert "every shape was declined" in cli(f"ops picky.py --set size=16 {QUICK}", status=1).err
    cli(f"ops picky.py {QUICK}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nothing.py", "nothing.py is no .py file"),
        ("mine.py:triple", "no benchmark 'triple'"),
        ("raises.py", "cannot import raises.py: ZeroDivisionError"),
        ("mine.py --set rows=1", "--set rows: mine.py has no such axis; it has size, dtype"),
        ("mine.py --set size=big", "--set size"),
        ("mine.py --set dtype=float33", "--set dtype"),
        ("mine.py --set size", "--set size"),
        ("mine.py --set size=100000000000000", "does not fit in memory"),
        ("mine.py --candidate gone.py", "--candidate gone.py"),
        ("mine.py --json mine.py", "would overwrite"),
        ("copy --set rows=1000000000", "choose smaller sizes"),
        ("problem.py", "choose smaller sizes"),
        ("copy --mode both --cuda-graph", "--cuda-graph"),
    ],
)
def test_bad_input(cli, line, message):
    write("mine.py", BENCHMARK)
    write("raises.py", "1 / 0")
    write("problem.py", PROBLEM.replace("10**9", "10**12"))
    [said] = cli(f"ops {line}", status=2).err.splitlines()
    assert message in said


def test_folders_score_and_survive_a_crash(cli):
    for name in ("1_right", "2_crash", "3_absent"):
        write(f"problems/{name}.py", PROBLEM)
    write("mine/level_1_problem_1_sample_0_kernel.py", candidate())
    write("mine/2_crash.py", candidate("len(x) == 4 and __import__('os').abort()"))
    shown = cli(f"ops problems --candidate mine --set batch=4,6 --set half=3 {QUICK} --json run.json", status=1)
    rows = [row for row in kbench.read_results("run.json") if row.params["candidate"] != "reference"]
    assert [row.error for row in rows] == [None, None, "it was ended by SIGABRT", None]
    assert shown.out.splitlines()[-1].split()[:5] == ["mine", "1", "of", "3", "0.33"]


def test_a_hang_is_that_rows_error(cli):
    write("problem.py", PROBLEM)
    write("stuck.py", "import time\ntime.sleep(1000)")
    shown = cli(f"ops problem.py --candidate stuck.py --set batch=4 --timeout-s 0.5 {QUICK}", status=1)
    assert "stuck: it timed out after 0.5 s" in shown.err


def rows_in_this_process(target, candidate_file=None, mode="forward", **overrides):
    timing = Settings(warmup_runs=1, iters=2, profile=False, device="cpu")
    file = candidate_file and str(candidate_file)
    job = OpsJob(target=str(target), timing=timing, mode=mode, overrides=overrides, candidate_file=file)
    return run_family(OpsFamily(sources_of(job), job))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (candidate().replace("linear", "layer"), None),
        ("raise RuntimeError('build failed')", "build failed"),
        ("", "has no class ModelNew"),
        (candidate() + "torch.nn.Linear.forward = lambda self, x: x", "it changed Linear.forward"),
    ],
)
def test_candidate_files_forward_and_backward(tmp_path, monkeypatch, text, error):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "problem.py", PROBLEM)
    write(tmp_path / "new.py", text)
    rows = rows_in_this_process(tmp_path / "problem.py", tmp_path / "new.py", "both", batch=[4])
    assert [row.params["candidate"] for row in rows] == ["reference", "new"] * 2
    assert error in rows[1].error if error else all(row.wall_time_us for row in rows)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off beside a GPU")
@pytest.mark.parametrize(("family", "file"), [("softmax", "triton_softmax.py"), ("rms_norm", "numba_rms_norm.py")])
def test_examples(family, file, monkeypatch):
    pytest.importorskip(file.partition("_")[0])
    monkeypatch.setattr(sys, "path", list(sys.path))
    _, row = rows_in_this_process(family, EXAMPLES / file, rows=[2], dim=[100])
    assert row.error is None and row.metrics["relative_error"] < 1e-5


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_counts(name):
    family, device = getattr(importlib.import_module(f"kbench.ops.built_in.{name}"), name), open_device("cpu")
    problem = family.problem_at(points_of(family.axes, {}, device)[0], device)
    arguments = problem.draw()
    is_product = name in ("gemm", "conv2d")
    with torch.profiler.profile(with_flops=True) if is_product else contextlib.nullcontext() as profile:
        output = problem.reference(*arguments)
    assert problem.bytes == sum(tensor.nbytes for tensor in (*arguments, output))
    if is_product:
        assert problem.flops == sum(event.flops for event in profile.events())


def test_a_sweeps_rows_name_their_shape_and_candidate():
    point = Point(("ops", "copy"), {"command": "ops copy"})
    results = rows_in_this_process("rms_norm", EXAMPLES / "ops_rms_norm.py:by_norm", rows=[2, 3], dim=[8])
    rows = sweep_rows(Sweep([point]), {SweepJob(point, 0): results})
    shown = [(row.coordinates["rows"], row.coordinates["candidate"]) for row in rows]
    assert shown == [(2, "reference"), (2, "ops_rms_norm"), (3, "reference"), (3, "ops_rms_norm")]


def test_overrides_in_a_sweep():
    line = command_line(["ops", "gemm"], {"set": ["m=8", "shape=(1,2),(3,4)"]})
    assert parse_overrides([line.arguments[-1].removeprefix("--set=")]) == {"m": [8], "shape": [(1, 2), (3, 4)]}


def test_option_errors_import_no_torch():
    code = "import sys, atexit, kbench.cli as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
    done = subprocess.run([sys.executable, "-c", code, "ops", "nothing"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "False\n")
