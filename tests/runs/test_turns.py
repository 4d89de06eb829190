"""Real processes that take turns. All but the last test speak the protocol without torch."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from kbench.results.environment import Environment
from kbench.results.result import Result
from kbench.runs.pair_ratio import log_ratio_by_turns
from kbench.runs.process import Command
from kbench.runs.turns import run_in_turns
from kbench.timing.turns import WALL_BLOCKS

PYTHON = shlex.quote(sys.executable)
PROGRAM = """
import json, os, pathlib, sys
from kbench.timing.turns import give_way, sampling_in_turns
side, blocks = sys.argv[1], int(sys.argv[2])
if sys.argv[3:]:
    import fcntl
    fcntl.flock(lock := open("all-the-memory", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
for case in range(2):
    with sampling_in_turns():
        for _ in range(blocks):
            give_way()
            with open("order", "a") as order:
                print(f"{side}{case}", file=order)
    content = {"schema_version": 1, "environment": {}, "results": [{"name": str(case), "metrics": {"time_us": 1}}]}
    pathlib.Path(os.environ["KBENCH_COLLECT_DIR"], f"{case}.json").write_text(json.dumps(content))
"""


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.py").write_text(PROGRAM)
    Path("wrapper.sh").write_text('"$@"\nexit $?\n')


def order_of(blocks=(3, 3), prefix="", any_process=False):
    commands = {
        side: Command(f"{prefix}{PYTHON} p.py {side} {count}") for side, count in zip("AB", blocks, strict=True)
    }
    _, took_turns = run_in_turns(commands, any_process)
    return Path("order").read_text().split(), took_turns


def test_each_block_is_next_to_its_twin():
    order, took_turns = order_of()
    twins = [sorted(order[place : place + 2]) for place in range(0, len(order), 2)]
    assert (twins, took_turns) == ([["A0", "B0"]] * 3 + [["A1", "B1"]] * 3, True)


def test_a_side_that_finishes_a_case_early_waits_for_the_other():
    order, _ = order_of(blocks=(1, 6))
    assert [entry[1] for entry in order] == ["0"] * 7 + ["1"] * 7


@pytest.mark.parametrize("prefix", ["true && ", "sh wrapper.sh "])
def test_a_command_with_steps_of_its_own_takes_turns_only_if_told(prefix):
    order, took_turns = order_of(prefix=prefix)
    assert ([entry[0] for entry in order], took_turns) == (["A"] * 6 + ["B"] * 6, False)
    assert order_of(prefix=prefix, any_process=True)[1]


def test_commands_that_cannot_both_be_alive_run_one_at_a_time(cli):
    output = cli("ab", *[f"{PYTHON} p.py A 1 exclusive"] * 2)
    assert ("now run one at a time" in output.err, "6 pairs run one process at a time" in output.out) == (True, True)


def test_load_that_both_sides_met_cancels_block_by_block():
    def run(factor, slow_turns):
        samples = [factor * (150 if turn < slow_turns else 100) for turn in range(WALL_BLOCKS) for _ in range(5)]
        metrics = {"wall_time_us": sorted(samples)[len(samples) // 2]}
        return Result(name="x", metrics=metrics, samples={"wall_time_us": samples}, environment=Environment())

    # The medians are 50% apart, since the load ended between the two sides' middle turns.
    assert log_ratio_by_turns(run(1, 15), run(1.05, 17), "wall_time_us") == pytest.approx(0.04879, abs=1e-5)


def test_the_timer_takes_the_same_number_of_turns_on_both_sides():
    Path("m.py").write_text("import torch, kbench\nx = torch.ones(9999)\nkbench.measure(x.sin, warmup_ms=1, iters=3)")
    results, took_turns = run_in_turns(dict.fromkeys("AB", Command(f"{PYTHON} m.py")), any_process=False)
    remainders = [len(result.samples["wall_time_us"]) % WALL_BLOCKS for [result] in results.values()]
    assert (took_turns, remainders) == (True, [0, 0]), json.dumps([r.method for [r] in results.values()])
