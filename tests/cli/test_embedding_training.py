import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from kbench.units import time_text

ROOT = Path(__file__).parents[2]
QUICK = "--no-limit --warmup-ms 1 --iters 6 --batches 2 --batch-size 16"
SPEC = f"embeddings device-with-spec {QUICK} --use-cpu --num-embeddings-list 200"
MANY = f"embeddings device {QUICK} --use-cpu --num-tables 2 --num-embeddings 200"


def timed_rows(rows):
    return [(row["params"]["backend"], row["params"]["phase"]) for row in rows if "wall_time_us" in row["metrics"]]


def both_phases(*backends):
    return [(backend, phase) for phase in ("forward", "backward") for backend in backends]


def test_rows_bytes_and_trace(results):
    line = f"{SPEC} --embedding-dim-list 128,8 --bag-size-list 20,3 --backend kbench,torch"
    rows = results(f"{line} --trace-url {{tbe_type}}_{{phase}}_{{ospid}}.json")
    assert timed_rows(rows) == both_phases("kbench", "torch")
    forward_bytes = 4 * 16 * (128 + 8) + 4 * 16 * (128 * 20 + 8 * 3)
    assert [row["metrics"]["bytes"] for row in rows] == [forward_bytes] * 2 + [2 * forward_bytes] * 2
    backward = rows[2]
    assert (backward["metrics"]["table_bytes"], backward["metrics"]["state_bytes"]) == (4 * 200 * 136, 4 * 400)
    assert (backward["params"]["optimizer"], backward["params"]["index_dtype"]) == ("rowwise_adagrad", "int64")
    assert "kbench::embedding_bags_backward" in [kernel["name"] for kernel in backward["kernels"]]
    assert Path(f"split_fwd_bwd_{os.getpid()}.json").exists()


@pytest.mark.parametrize(("flag", "state_lines"), [("--optimizer sgd", 0), ("--row-wise", 1), ("--no-row-wise", 8)])
def test_backward_traffic_reads_and_writes_rows_and_state(results, flag, state_lines):
    forward, backward = results(f"{SPEC} --num-embeddings-list 1 --backend kbench {flag}")
    request_and_output_bytes = 8 * (320 + 17) + 16 * 512
    assert forward["metrics"]["traffic_bytes"] == request_and_output_bytes + 512
    assert backward["metrics"]["traffic_bytes"] == request_and_output_bytes + 2 * (512 + 64 * state_lines)


OPTIONS = [
    "--pooling mean --ragged --alpha 1.2",
    "--weights-precision fp16 --stoc --weight-decay 0.1 --indices-dtype 32",
    "--weights-precision fp16 --pooling none --no-row-wise",
    "--optimizer sgd --weighted --weighted-num-requires-grad 1 --deterministic",
]


@pytest.mark.parametrize(
    "flags",
    [*OPTIONS, "--weighted --pooling mean", "--no-row-wise --weight-decay 0.1 --decay-mode decoupled --pooling none"],
)
def test_kbench_and_torch_pass_the_check(results, flags):
    assert timed_rows(results(f"{MANY} --no-profile --backend kbench,torch {flags}")) == both_phases("kbench", "torch")
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.fbgemm
@pytest.mark.parametrize("flags", ["", "--output-dtype fp16", *OPTIONS])
def test_fbgemm_passes_the_check(results, flags):
    assert timed_rows(results(f"{MANY} {flags}")) == both_phases("kbench", "fbgemm")


@pytest.mark.fbgemm
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_fbgemm_is_left_out_where_it_ignores_weight_decay(results, optimizer):
    rows = results(f"{MANY} --no-profile --optimizer {optimizer} --weight-decay 0.1")
    assert timed_rows(rows) == both_phases("kbench")
    [message] = [notice["message"] for notice in rows[0]["warnings"] if notice["code"] == "no_fbgemm"]
    assert "its step is wrong" in message


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--compare", OPTIONS[1]])
def test_on_a_gpu(results, flags):
    rows = results(f"embeddings device {QUICK} --num-tables 2 --num-embeddings 200 --backend kbench,torch {flags}")
    devices = ["cuda", "cpu"] if flags == "--compare" else ["cuda"]
    assert timed_rows(rows) == both_phases("kbench", "torch") * len(devices)
    assert [row["environment"]["device_type"] for row in rows[::4]] == devices
    assert all(row["metrics"]["kernel_time_us"] > 0 for row in rows)


def test_own_module(results):
    rows = results(f"{SPEC} --optimizer sgd --weighted --backend", f"{ROOT}/examples/own_trainer.py:DenseSgd")
    assert timed_rows(rows) == both_phases("own_trainer.py:DenseSgd")
    assert "aten::sub_" in {kernel["name"] for kernel in rows[1]["kernels"]}


@pytest.fixture
def own_module(monkeypatch, cli):
    def write(method):
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        Path("mine.py").write_text(
            "from kbench.embeddings import TrainableBags\n"
            f"class Mine(TrainableBags):\n    def {method}\n"
            "def make(tables, lookup, optimizer):\n"
            "    return Mine(tables, optimizer, **vars(lookup))\n"
        )

    return write


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("_step(self, r, g, w): return super()._step(r, g * 1.01, w)", "its step is wrong: in table 0, row"),
        ("_step(self, r, g, w): return r[2]", "its step is wrong: in table 0, row"),
        ("_step(self, *a): return super()._step(*a) * 2", "the gradient of per-sample weight"),
        ("_step(self, r, g, w): super()._step(r, g, False)", "gives per_sample_weights no gradient"),
        ("step(self): self.state.zero_()", "the optimizer's state of row"),
        ("step(self): self.split_embedding_weights()[0][-1] += 1", "row 19999, column 0"),
        ("forward(self, *a): return super().forward(*a) + 1", "its output is wrong"),
        ("forward(self, *a): return super().forward(*a).detach()", "no backward pass"),
        ("split_optimizer_states(self): return [self.state]", "split_optimizer_states() must give"),
        ("step(self): self.steps > 3 and self.split_embedding_weights()[0].mul_(1e30)", "finite"),
    ],
)
def test_wrong_module_gets_no_time_and_the_others_still_print(results, own_module, method, cause):
    own_module(method)
    rows = results(f"{SPEC} --num-embeddings-list 20000 --no-profile --weighted --backend mine:make,kbench", status=1)
    assert timed_rows(row for row in rows if row["params"]["backend"] == "kbench") == both_phases("kbench")
    [wrong] = [row for row in rows if (row["params"]["backend"], row["params"]["phase"]) == ("mine:make", "backward")]
    assert (wrong["metrics"], cause in wrong["error"]) == ({}, True), wrong["error"]


@pytest.mark.parametrize("flags", ["--learning-rate 0", "--learning-rate 1e-5 --weights-precision fp16 --stoc"])
def test_module_that_skips_its_update_fails_however_small_the_steps(results, own_module, flags):
    own_module("_step(self, r, g, w): return None")
    rows = results(f"{SPEC} --no-profile --optimizer sgd --backend mine:make,kbench,torch {flags}", status=1)
    assert timed_rows(rows) == both_phases("kbench", "torch")
    assert ["(step 1, at a learning rate of 0.1)" in row["error"] for row in rows if row["error"]] == [True] * 2


STOC = "--no-profile --weights-precision fp16 --stoc"
ONE_VALUE = "--num-embeddings-list 1 --embedding-dim-list 1"


def roundings(rows):
    return {row["params"]["backend"]: row["params"].get("rounding") for row in rows}


@pytest.mark.parametrize("flags", ["", "--learning-rate 0", f"{ONE_VALUE} --optimizer sgd"])
def test_module_that_ignores_stoc_is_timed_and_labelled_for_what_it_does(results, own_module, flags):
    own_module("__init__(self, t, o, **k): super().__init__(t, type(o)(o.name, o.learning_rate, o.eps, 0, 'none', 0))")
    rows = results(f"{SPEC} {STOC} --backend kbench,torch,mine:make {flags}")
    assert timed_rows(rows) == both_phases("kbench", "torch", "mine:make")
    assert roundings(rows) == {"kbench": "stochastic", "torch": "stochastic", "mine:make": "nearest"}
    assert ["stochastic" in row["description"] for row in rows] == [True, True, False] * 2


@pytest.mark.fbgemm
def test_fbgemm_on_the_cpu_is_labelled_as_rounding_to_the_nearest(cli):
    output = cli(f"{MANY} --weights-precision fp16 --stoc --json r.json")
    rows = json.loads(Path("r.json").read_text())["results"]
    assert timed_rows(rows) == both_phases("kbench", "fbgemm")
    assert roundings(rows) == {"kbench": "stochastic", "fbgemm": "nearest"}
    assert "fbgemm, backward, nearest" in output.out and "[rounds_to_nearest]" in output.err
    assert "stochastic rounding" not in output.out and "speedup" not in output.out


def test_module_that_cuts_off_the_low_bits_fails(results, monkeypatch):
    monkeypatch.setattr(torch, "randint_like", lambda bits, _: torch.zeros_like(bits))
    rows = results(f"{SPEC} {STOC} --backend torch", status=1)
    assert ["rounds fp16 rows with a bias" in row["error"] for row in rows] == [True] * 2


def test_fp32_rows_are_not_labelled_with_a_rounding(results):
    rows = results(f"{SPEC} --no-profile --stoc --backend kbench")
    assert (roundings(rows), "rounding" in rows[0]["description"]) == ({"kbench": None}, False)


def test_step_table_adds_up_each_backends_passes_and_memory(cli):
    text = cli(f"{SPEC} --backend kbench --no-row-wise --weights-precision fp16/fp32 --json r.json").out
    metrics = [row["metrics"] for row in json.loads(Path("r.json").read_text())["results"]]
    fp16, fp32 = (re.split(r"\s{2,}", line) for line in text.splitlines()[-2:])
    assert (fp16[0], fp16[-1], fp32[0], fp32[-1]) == ("kbench, fp16", "154 kB", "kbench, fp32", "205 kB")
    assert fp32[1:3] == [time_text(metrics[2][name] + metrics[3][name]) for name in ("kernel_time_us", "wall_time_us")]


@pytest.mark.parametrize("batches", [1, 2])
def test_rows_stay_near_their_start_however_long_the_run(results, own_module, batches):
    own_module("step(self): assert self.split_embedding_weights()[0].abs().max() < 1000")
    line = f"{SPEC} --num-embeddings-list 3 --optimizer sgd --weights-precision fp16 --no-profile --backend mine:make"
    assert timed_rows(results(f"{line} --iters 1000 --batches {batches}")) == both_phases("mine:make")


def test_bag_sizes_with_a_sigma_count_their_real_bytes(results):
    line = f"{SPEC} --backend kbench --no-profile --batch-size 1000 --bag-size-list 1 --bag-size-sigma-list"
    [fixed, _], [varied, _] = results(f"{line} None"), results(f"{line} 10")
    assert fixed["metrics"]["bytes"] == 1000 * 512 * 2
    assert varied["metrics"]["bytes"] == pytest.approx(1000 * 512 * (1 + 4.51), rel=0.1)  # the mean after the cut at 0


def test_replay_from_two_files_with_a_pruned_index(results):
    torch.save(torch.tensor([5, -1, 7, 8, 90, 91, 92]), "i.pt")
    torch.save(torch.tensor([0, 2, 2, 3, 7]), "o.pt")
    line = "embeddings device --use-cpu --no-limit --warmup-ms 1 --iters 6 --indices-file i.pt --offsets-file o.pt"
    rows = results(f"{line} --num-tables 2 --num-requests 1 --backend kbench,torch")
    assert timed_rows(rows) == both_phases("kbench", "torch")
    assert (rows[0]["params"]["num_embeddings"], rows[0]["params"]["batch_size"]) == ([6, 93], 2)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        *((f"{MANY} {flag}", f"{flag} is for") for flag in ("--ssd", "--dense", "--uvm-host-mapped")),
        (f"{MANY} --ssd-prefix x", "--ssd-prefix is for"),
        (f"{MANY} --cache-load-factor 0.5", "--cache-load-factor is for"),
        (f"{SPEC} --cache-precision fp16", "--cache-precision is for"),
        (f"{SPEC} --managed managed_caching", "managed_caching needs"),
        (f"{SPEC} --managed managed", "--managed needs"),
        (f"{SPEC} --weights-precision int8", "--weights-precision"),
        (f"{MANY} --num-tables 3 --weights-precision fp16,fp32", "compare them with fp16/fp32"),
        (f"{SPEC} --output-dtype int8", "--output-dtype"),
        (f"{SPEC} --cuda-graph", "--cuda-graph"),
        (f"{SPEC} --eps 0", "--eps"),
        (f"{SPEC} --optimizer sgd --row-wise", "--row-wise"),
        (f"{SPEC} --weighted-num-requires-grad 1", "needs --weighted"),
        (f"{SPEC} --weighted --weighted-num-requires-grad 2", "more than the 1 table"),
        (f"{SPEC} --bag-size-list 1,2,3 --bag-size-sigma-list 1,2", "--bag-size-sigma-list has 2"),
        (f"{SPEC} --bag-size-sigma-list 1 --ragged", "--ragged"),
        (f"{SPEC} --num-embeddings-list 2000000000 --embedding-dim-list 60000", "--num-embeddings"),
        (f"{MANY} --num-requests 0", "--num-requests"),
        (f"{MANY} --indices-file {os.devnull}", "--offsets-file"),
        *((f"embeddings {name} --x 1", "not covered") for name in ("nbit-uvm", "nbit-cache", "uvm", "cache", "vbe")),
    ],
)
def test_bad_input_gets_one_line_that_names_the_flag(cli, line, named):
    output = cli(line, status=2)
    assert (output.out, output.err.count("\n"), named in output.err) == ("", 1, True), output.err
