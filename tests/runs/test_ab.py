import contextlib
import json
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kbench.compare.gate import Gate, Outcome
from kbench.git import git
from kbench.results.result import Result
from kbench.runs.ab import Effort, run_ab
from kbench.runs.pairs import Pairing, Pairs

PYTHON = shlex.quote(sys.executable)
# Stands in for a benchmark, without the second that importing torch takes.
REPORT = """
import json, os, pathlib
def report(*times_us, **named):
    results = [{"name": "case", "metrics": {"kernel_time_us": us}} for us in times_us]
    results += [{"name": name, **fields} for name, fields in named.items()]
    content = json.dumps({"schema_version": 1, "environment": {}, "results": results})
    pathlib.Path(os.environ["KBENCH_COLLECT_DIR"], "r.json").write_text(content)
"""
ONE_AT_A_TIME = Pairing(takes_turns=False)


class Simulated:
    """A machine that drifts, on which one process in ten is slow."""

    def __init__(self, machine, factors):
        self.machine, self.factors, self.line = machine, factors, "simulated"

    def run(self):
        draw = self.machine["random"]
        self.machine["level"] *= draw.lognormvariate(0.003, 0.01)
        level = self.machine["level"] * (1.12 if draw.random() < 0.1 else 1)
        times_us = [level * factor * draw.lognormvariate(0, 0.02) for factor in self.factors]
        return [Result(name=f"case {n}", metrics={"kernel_time_us": us}) for n, us in enumerate(times_us)]


def test_a_planted_slowdown_is_found_and_nothing_else():
    verdicts = []
    for seed in range(30):
        random.seed(seed)
        machine = {"random": random.Random(seed), "level": 100}
        pairs = Pairs((Simulated(machine, [1] * 10), Simulated(machine, [1.05] + [1] * 9)), ONE_AT_A_TIME)
        verdicts.append([change.verdict for change in run_ab(pairs, Effort(max_pairs=100)).changes])
    assert {len(suite) for suite in verdicts} == {10}
    assert sum(suite[0] == "slower" for suite in verdicts) >= 27
    assert {verdict for suite in verdicts for verdict in suite[1:]} <= {"same", "unclear"}


def test_identical_code_passes_the_gate_before_the_pairs_run_out():
    outcomes, counts, gate = [], [], Gate(0.025)
    for seed in range(40):
        random.seed(seed)
        machine = {"random": random.Random(seed), "level": 100}
        pairs = Pairs((Simulated(machine, [1] * 3), Simulated(machine, [1] * 3)), ONE_AT_A_TIME)
        outcomes.append(gate.decide(run_ab(pairs, Effort(), gate)).outcome)
        counts.append(pairs.count)
    assert (set(outcomes), sorted(counts)[20] < 40) == ({Outcome.PASSED}, True)


def script(name, *times_us):
    Path(name).write_text(f"{REPORT}open('order', 'a').write('{name[0]}')\nreport{times_us}")
    return f"{PYTHON} -S {name}"


def test_real_processes_in_balanced_pairs_stop_at_the_first_proof(cli):
    output = cli("ab --fail-above 3% --json -", script("a.py", 100, 7), script("b.py", 110, 7), status=1)
    rows = json.loads(output.out)["rows"]
    assert [(row["case"], row["verdict"], row["runs"][0]) for row in rows] == [
        ("case", "slower", 6),
        ("case #2", "same", 6),
    ]
    order = Path("order").read_text()[2:]
    assert sorted(order[n : n + 2] for n in range(0, len(order), 2)) == ["ab"] * 3 + ["ba"] * 3


def write_program(name, body):
    Path(name).write_text(f"{REPORT}import sys\n{body}")
    return f"{PYTHON} -S {name}"


def timed(wall_us, kernel_us=None, **fields):
    return {"metrics": {"wall_time_us": wall_us} | ({"kernel_time_us": kernel_us} if kernel_us else {}), **fields}


def test_a_case_that_mostly_lacks_kernel_time_is_judged_by_wall_time(cli):
    old = write_program("a.py", f"report(mm={timed(102, 100)})")
    choice = f"{timed(1500)} if os.path.getsize('count') % 5 else {timed(1500, 99)}"
    body = f"open('count', 'a').write('.')\nreport(mm={choice})"
    output = cli("ab --fail-above 3%", old, write_program("b.py", body), status=1)
    assert "slower in wall_time_us" in output.err


def test_a_vanished_case_is_not_paired_with_an_unrelated_one(cli):
    old = write_program("a.py", f"report(5, slow={timed(900)})")
    new = write_program("b.py", f"report(5, quick={timed(10)})")
    output = cli("ab --fail-above 3%", old, new, status=1)
    assert ("slow is gone" in output.err, "faster" in output.out) == (True, False)
    assert "slow -> quick" in cli("ab --fail-above 3% --pair-in-order", old, new).out


def test_one_program_may_differ_in_a_flag(cli):
    line = write_program("a.py", "report(mm={'params': {'flag': sys.argv[1]}, 'metrics': {'wall_time_us': 5}})")
    assert "mm flag=on -> mm flag=off" in cli("ab --fail-above 3%", f"{line} on", f"{line} off").out


def test_a_case_that_runs_only_now_and_then_is_undecided(cli):
    body = "open('count', 'a').write('.')\nreport(5, 7) if os.path.getsize('count') % 2 else report(5)"
    output = cli("ab --fail-above 3%", script("a.py", 5, 7), write_program("b.py", body), status=3)
    assert "case #2 was measured in only 3 of 6 runs" in output.err


def test_noise_leaves_the_gate_undecided(cli):
    body = "open('count', 'a').write('.')\nreport(100 * 2 ** (os.path.getsize('count') % 3 - 1))"
    lines = script("a.py", 100), write_program("b.py", body)
    assert "raise --max-pairs" in cli("ab --fail-above 3% --max-pairs 6", *lines, status=3).err


def test_same_command_twice_shows_the_noise_floor(cli):
    assert "noise floor" in cli("ab", *[script("a.py", 100)] * 2).out


@pytest.mark.parametrize(
    ("line", "cause"),
    [("echo boom; exit 3", "exited with 3: boom"), ("true", "measured nothing"), ("sleep 60", "timed out")],
)
def test_failing_command_is_reported(cli, line, cause):
    message = cli("ab --timeout-s", 0.1 if "sleep" in line else 60, line, line, status=1).err
    assert re.search(f"command [AB] failed: .*{cause}", message)


def test_results_of_scripts_and_commands_reach_the_collector(cli, monkeypatch):
    import kbench

    monkeypatch.setenv("KBENCH_COLLECT_DIR", "collected")
    kbench.measure(int, warmup_ms=0, iters=1)
    cli("model mlp --iters 1 --warmup-ms 0 --no-profile")
    assert [kbench.read_results(path)[0].name for path in sorted(Path("collected").iterdir())] == ["int", "model"]


@pytest.fixture
def project(repository, monkeypatch):
    """A package in lib/, which Python finds in the user's tree as it would an editable install."""
    monkeypatch.setenv("PYTHONPATH", str(Path("lib").resolve()))

    def history(*values):
        repository.commit(
            {"bench.py": f"{REPORT}import package.speed\nreport(package.speed.TIME_US)", "lib/package/__init__.py": ""}
        )
        return [
            repository.commit({"lib/package/speed.py": f"TIME_US = {value}  # {n}"}, f"first bad commit {n}")
            for n, value in enumerate(values)
        ]

    return history


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_revisions_run_their_own_code_and_the_users_tree_is_untouched(cli, project):
    project(100, 120)
    Path("lib/package/speed.py").write_text("TIME_US = 5000")
    git("add", ".")
    before = snapshot()
    [row] = json.loads(cli("ab --json - --git HEAD~1 HEAD", f"{PYTHON} -S -c 'import sitecustomize, bench'").out)[
        "rows"
    ]
    assert (row["base"], row["ratio"], snapshot()) == (100, pytest.approx(1.2), before)
    assert "not a commit" in cli("ab --git HEAD nowhere true", status=2).err


def test_a_tracked_script_named_by_its_absolute_path_is_the_commits(cli, repository, monkeypatch):
    for time_us in (100, 800):
        repository.commit({"bench/run.py": f"{REPORT}report({time_us})"})
    [row] = json.loads(cli("ab --json - --git HEAD~1 HEAD", f"{PYTHON} -S '{Path.cwd()}/bench/run.py'").out)["rows"]
    assert row["ratio"] == pytest.approx(8)
    monkeypatch.setenv("MY_TREE", str(Path.cwd()))
    assert "your own tree" in cli("ab --git HEAD~1 HEAD", f"{PYTHON} $MY_TREE/bench/run.py", status=1).err


def test_bisect_finds_the_commit_and_skips_a_broken_one(cli, project):
    commits = project(100, 100, 100, "1 / 0", 100, 110, 110, 110)
    output = cli("bisect --json - --max-pairs 12", commits[0], "HEAD", f"{PYTHON} bench.py")
    assert json.loads(output.out)["commits"] == [commits[5]]
    assert "skip" in output.err


def test_bisect_says_when_it_cannot_tell(cli, project):
    commits = project(100, 100, "1 / 0", 110)
    line = f"{PYTHON} -S -c 'import sitecustomize, bench'"
    output = cli("bisect --json - --max-pairs 12", commits[1], "HEAD", line, status=1)
    assert set(json.loads(output.out)["commits"]) == set(commits[2:])
    assert "not measurably slower" in cli("bisect --max-pairs 12", *commits[:2], line, status=1).err
    assert "ancestor" in cli("bisect HEAD HEAD~1 true", status=2).err


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_interruption_leaves_no_process_and_no_folder(project, tmp_path_factory, ending, status):
    project(100, 110)
    before, scratch, pid_file = snapshot(), tmp_path_factory.mktemp("scratch"), tmp_path_factory.mktemp("pid") / "pid"
    command = [sys.executable, "-m", "kbench", "bisect", "HEAD~1", "HEAD", f"sleep 60 & echo $! > {pid_file}; wait"]
    process = subprocess.Popen(command, env={**os.environ, "TMPDIR": str(scratch)})
    while process.poll() is None and not (pid_file.exists() and pid_file.read_text()):
        time.sleep(0.02)
    sleeper = psutil.Process(int(pid_file.read_text()))
    process.send_signal(ending)
    assert (process.wait(30), list(scratch.iterdir()), snapshot()) == (status, [], before)
    time.sleep(0.2)
    assert not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE


def test_killing_ab_leaves_no_benchmark_running(tmp_path):
    pid_file = tmp_path / "pid"
    line = f"timeout 60 sh -c 'echo $$ > {pid_file}; exec sleep 60'; true"  # timeout starts a process group
    process = subprocess.Popen(
        [sys.executable, "-m", "kbench", "ab", line, line], env={**os.environ, "TMPDIR": str(tmp_path)}
    )
    while process.poll() is None and not (pid_file.exists() and pid_file.read_text()):
        time.sleep(0.02)
    sleeper = psutil.Process(int(pid_file.read_text()))
    process.kill()
    process.wait()
    deadline_s = time.monotonic() + 30
    with contextlib.suppress(psutil.NoSuchProcess):
        while sleeper.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline_s
            time.sleep(0.02)


def test_a_command_that_drops_the_redirect_gets_no_verdict(cli, project):
    project(100, 110)
    line = f"PYTHONPATH= {PYTHON} -c 'from kbench.results.store import *; hand_to_collector([])'"
    assert "your own tree" in cli("ab --git HEAD~1 HEAD", line, status=1).err
