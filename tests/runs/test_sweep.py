import csv
import ipaddress
import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from kbench.cli.command_lines import command_line
from kbench.results.environment import Environment
from kbench.results.files import decode_results
from kbench.results.result import Result
from kbench.results.sweep_plan import sweeps_under
from kbench.runs import forks, slots
from kbench.runs.slots import SlotLostError, Stage
from kbench.runs.sweep import run_sweep
from kbench.runs.sweep_file import Point, Sweep, read_sweep
from kbench.runs.sweep_folder import open_folder

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = """
import os, pathlib, signal, time, torch
def make(batch_size):
    with open("started", "a") as log:
        print(batch_size, os.getpid(), os.getppid(), file=log)
    if batch_size == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    while batch_size == 3 and pathlib.Path("hold").exists():
        time.sleep(0.05)
    return torch.nn.ReLU(), torch.ones(batch_size, 1)
"""


def write_sweep(batch_sizes):
    Path("m.py").write_text(MODEL)
    Path("s.toml").write_text(
        'command = "model m.py:make --device cpu"\nrepeats = 1\n'
        "[options]\nwarmup_ms = 0\niters = 2\nno-profile = true\n"
        f"[grid]\nbatch-size = {batch_sizes}\n"
    )


def started():
    return (
        [tuple(map(int, line.split())) for line in Path("started").read_text().splitlines()]
        if Path("started").exists()
        else []
    )


def start_sweep(*flags):
    return subprocess.Popen(
        [sys.executable, "-m", "kbench", "sweep", "s.toml", "--json", "-", *flags], stdout=subprocess.PIPE
    )


def wait_for(condition, process):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline_s
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_real_cases_crash_and_resume_without_loss_or_repeat(cli):
    write_sweep([1, 2, 3])
    Path("hold").touch()
    process = start_sweep()
    wait_for(lambda: 3 in [size for size, *_ in started()], process)
    assert "another sweep" in cli("sweep s.toml", status=2).err
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (process.returncode, has_ended(started()[-1][1])) == (130, True)

    Path("hold").unlink()
    rows = list(csv.DictReader(cli("sweep s.toml --format csv", status=1).out.splitlines()))
    assert sorted(size for size, *_ in started()) == [1, 2, 3, 3]
    assert [(row["batch-size"], bool(row["wall_time_us_mean"])) for row in rows] == [
        ("1", True),
        ("2", False),
        ("3", True),
    ]
    assert "SIGKILL, perhaps for lack of memory" in rows[1]["failed"]


def test_timeout_is_recorded(cli):
    write_sweep([1])
    assert "timed out after 0.01 s" in cli("sweep s.toml --timeout-s 0.01", status=1).out


def test_on_real_ray_a_killed_worker_costs_nothing_and_leaves_no_orphan(cli):
    pytest.importorskip("ray")
    write_sweep([1, 3])
    Path("hold").touch()
    process = start_sweep("--ray", "local")
    try:
        wait_for(lambda: 3 in [size for size, *_ in started()], process)
        family = psutil.Process(process.pid).children(recursive=True)
        listening = [
            c.laddr.ip
            for child in family
            if not has_ended(child.pid)
            for c in child.net_connections()
            if c.status == "LISTEN"
        ]
        assert listening
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
        _, case_pid, worker_pid = started()[-1]
        next(child for child in family if child.pid == worker_pid).kill()
        wait_for(lambda: has_ended(case_pid), process)
        Path("hold").unlink()
        results = json.loads(process.communicate(timeout=120)[0])["results"]
    finally:
        process.terminate()
    assert [(result["params"]["batch_size"], result["error"]) for result in results] == [(1, None), (3, None)]
    assert sorted(size for size, *_ in started()) == [1, 3, 3]


def test_cases_of_a_round_share_a_parent_and_repeats_do_not(cli):
    write_sweep([1, 4])
    results = decode_results(cli("sweep s.toml --repeats 2 --json -").out.encode(), "the output")
    sizes_of = {}
    for size, _, parent in started():
        sizes_of.setdefault(parent, []).append(size)
    assert [sorted(sizes) for sizes in sizes_of.values()] == [[1, 4], [1, 4]]
    assert len({result.environment.process for result in results}) == 4
    assert all(map(has_ended, sizes_of))


def test_a_torch_that_cannot_be_imported_is_the_cases_error(cli, monkeypatch):
    write_sweep([1])
    Path("broken").mkdir()
    Path("broken/torch.py").write_text("print('hello'); raise ImportError('no libtorch here')")
    monkeypatch.setenv("PYTHONPATH", "broken", prepend=":")
    assert "no libtorch here" in cli("sweep s.toml", status=1).out


@pytest.fixture
def scripted(monkeypatch):
    """Cases that take no time. They alternate between two kinds of hardware if asked."""
    state = {"times_us": iter(range(10, 1000, 2)), "devices": ["A"], "runs": 0}

    def run(point, timeout_s, cancelled, *_, **__):
        state["runs"] += 1
        environment = Environment(device_name=state["devices"][state["runs"] % len(state["devices"])])
        return [Result(name="model", metrics={"kernel_time_us": next(state["times_us"])}, environment=environment)]

    monkeypatch.setattr(slots, "run_here", run)
    monkeypatch.setattr(forks, "IS_SAFE", False)
    return state


def test_mean_and_deviation_and_a_row_an_experiment(cli, scripted):
    write_sweep([1])
    assert "12.0 ± 2.0 us" in cli("sweep s.toml --repeats 3 --append-to tables --experiment", "a|b").out
    cli("sweep s.toml --repeats 3 --append-to tables --experiment second")  # a finished sweep is not reused
    assert Path("tables/output_1.md").read_text().splitlines() == [
        "| experiment | kernel_time_us |",
        "|---|---|",
        r"| a\|b | 12.0 ± 2.0 us |",
        "| second | 18.0 ± 2.0 us |",
    ]
    cli("sweep s.toml --repeats 3 -o", max(Path("sweeps/s").iterdir()))
    assert scripted["runs"] == 6


def test_the_folder_records_the_plan(cli, scripted):
    write_sweep([1, 4])
    cli("sweep s.toml --repeats 2 -o mine")
    next(Path("mine").glob("*.json")).unlink()
    [sweep] = sweeps_under(Path("mine"))
    assert (sweep.plan.title, sweep.runs_done, sweep.runs_planned) == ("s.toml", 3, 4)
    assert [list(point.values()) for point in sweep.plan.points.values()] == [[1], [4]]


def test_runs_of_changed_code_never_join_older_ones(cli, scripted):
    write_sweep([1])
    cli("sweep s.toml -o mine")
    cli("sweep s.toml")
    next(Path("sweeps/s").iterdir()).joinpath(".unfinished").touch()
    Path("m.py").write_text(f"{MODEL}# edited")
    assert "other code" in cli("sweep s.toml -o mine --repeats 2", status=2).err
    cli("sweep s.toml")
    assert scripted["runs"] == 3


def test_old_figures_are_never_logged_as_a_new_experiment(cli, scripted):
    write_sweep([1])
    cli("sweep s.toml -o mine --append-to log --experiment first")
    Path("m.py").write_text(f"{MODEL}# edited")
    assert "other code" in cli("sweep s.toml -o mine --append-to log --experiment second", status=2).err
    assert "second" not in Path("log/output_1.md").read_text()
    assert "other code" in cli("sweep s.toml -o mine").err


@pytest.mark.parametrize("name", ["kernel.cu", "untracked.py"])
def test_any_source_file_counts_as_code(cli, scripted, repository, name):
    repository.commit({"kernel.cu": "// first"})
    write_sweep([1])
    cli("sweep s.toml -o mine")
    Path(name).write_text("// second")
    cli("sweep s.toml -o mine --append-to log", status=2)


def test_an_index_error_in_a_slot_is_not_taken_for_the_end_of_the_work(tmp_path):
    jobs = Sweep([Point(("model", "mlp"), {})], repeats=1).jobs()
    with open_folder(Path("s"), tmp_path, jobs) as folder, pytest.raises(IndexError):
        run_sweep(jobs, [Stage([lambda *_: [][0]])], folder, 1)


@pytest.mark.parametrize(
    ("line", "keeps_to_cpu"),
    [
        ("nbit-cpu", True),
        ("nbit-device --use_cpu", True),
        ("model mlp --device=cpu", True),
        ("model nbit_cpu.py:make", False),
        ("model mlp --device cpu --device cuda", False),
    ],
)
def test_a_cases_device_comes_from_its_parsed_options(tmp_path, line, keeps_to_cpu):
    (tmp_path / "c.txt").write_text(line)
    assert read_sweep(tmp_path / "c.txt", command_line).points[0].keeps_to_cpu == keeps_to_cpu


def test_points_that_give_the_same_parameters_stay_apart(cli, scripted):
    Path("c.txt").write_text("model old/m.py:make\nmodel new/m.py:make")
    cli("sweep c.txt -o out")
    assert [row["runs"] for row in json.loads(cli("compare out out --json -").out)["rows"]] == [[3, 3]] * 2


def test_a_failure_is_stored_without_host_or_folder():
    [result] = slots.failure(Point(("llm",), {"command": "/home/me/m.py --url http://host/v1"}), "no /home/me/m.py")
    assert (result.params["case"].split(), result.error) == (["command=m.py", "--url"], "no m.py")


def test_unlike_hardware_gets_rows_of_its_own(cli, scripted):
    write_sweep([1])
    scripted["devices"] = ["A", "B"]
    rows = csv.DictReader(cli("sweep s.toml --repeats 4 --format csv").out.splitlines())
    assert {row["hardware"]: row["kernel_time_us_mean"] for row in rows} == {"B": "12.0", "A": "14.0"}


def test_no_two_cases_share_a_gpu_nor_a_cpu_case_the_machine(cli, monkeypatch):
    running, seen, lock = [], [], threading.Lock()

    def run(command, cancelled):
        place = command.environment.get("CUDA_VISIBLE_DEVICES", "cpu")
        with lock:
            running.append(place)
            seen.append((place, command.line[-1], sorted(running)))
        time.sleep(0.02)
        running.remove(place)
        return [Result(name="x", metrics={"kernel_time_us": 1})]

    monkeypatch.setattr(slots.Command, "run", run)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    Path("c.txt").write_text("nbit-device\nnbit-cpu\n")
    cli("sweep c.txt --gpus 0,2 --repeats 6")
    assert {(place, last) for place, last, _ in seen} == {
        ("4", "--device=cuda"),
        ("6", "--device=cuda"),
        ("cpu", "nbit-cpu"),
    }
    assert {tuple(together) for *_, together in seen} - {("4",), ("6",)} == {("4", "6"), ("cpu",)}


def test_a_lost_node_gives_its_case_to_another(tmp_path):
    took_a_case = threading.Event()

    def lost(*_):
        took_a_case.set()
        raise SlotLostError

    def healthy(*_):
        assert took_a_case.wait(30)  # or this node could finish every case before the other takes one
        return [Result(name="x")]

    jobs = Sweep([Point(("model", "mlp"), {})], repeats=4).jobs()
    with open_folder(Path("s"), tmp_path, jobs) as folder:
        run_sweep(jobs, [Stage([lost, healthy])], folder, 1)
        assert [folder.has(job) for job in jobs] == [True] * 4


@pytest.mark.parametrize(("name", "count"), [("embeddings", 6), ("models", 6), ("pipeline", 10)])
def test_examples_are_valid(name, count):
    assert len(read_sweep(EXAMPLES / f"sweep_{name}.toml", command_line).points) == count


def test_command_file_as_people_write_it(tmp_path):
    text = (
        "\ufeff# shapes\r\n\r\npython3 bench/tbe/tbe_inference_benchmark.py nbit-cpu \\\r\n  --bag-size 5  # short\r\n"
        "nbit-device --warmup_ms 50 --mixed\r\nkbench model mlp\r\npython bench/models.py dlrm\r\n"
    )
    (tmp_path / "c.txt").write_bytes(text.encode())
    assert [" ".join(point.arguments) for point in read_sweep(tmp_path / "c.txt", command_line).points] == [
        "embeddings nbit-cpu --bag-size 5",
        "embeddings nbit-device --warmup_ms 50 --mixed",
        "model mlp",
        "model dlrm",
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.toml", 'command = "model mlp"\n[grid]\nbach-size = [1]', "did you mean 'batch-size'"),
        ("s.toml", 'command = "model mlp"\n[grid]\nbatch-size = [1, 0]', "--batch-size"),
        ("s.toml", 'command = "model mlp"\n[grid]\nbatch-size = 1', "Expected `array`"),
        ("s.toml", 'command = "model mlp"\n[options]\ncompile = "yes"', "true or false"),
        ("s.toml", 'command = "model mlp"\n[options]\njson = "x"', "for the sweep itself"),
        ("s.toml", 'command = "model mlp"\n[options]\nseq_len = 1\n[grid]\nseq-len = [2]', "twice"),
        ("s.toml", 'command = "model mlp"\nrepeat = 2', "unknown field `repeat`"),
        ("s.toml", 'command = "model mlp"\nrepeats = 1000000', "the limit"),
        ("s.toml", 'command = "embeddings"', "needs one of"),
        ("s.toml", "command = model", "line 1"),
        ("c.txt", "nbit-cpu\nnbit-cpu --bag-sise 3", "line 2: No such option"),
        ("c.txt", "llm run --url http://127.0.0.1:1 --api-key k", "KBENCH_API_KEY"),
        ("c.txt", "device --batch-size 3", "line 1: the command must start"),
    ],
)
def test_mistake_is_refused_before_anything_runs(cli, name, text, cause):
    Path(name).write_text(text)
    message = cli("sweep", name, status=2).err
    assert (cause in message, name in message, Path("sweeps").exists()) == (True, True, False), message
