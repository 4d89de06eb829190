"""False alarms and catches of `kbench ab` and `kbench bisect`, on real processes that time real matrix products.

python bench/peers/verdicts.py identical|planted|bisect [--runs N]

Each run is a `kbench` command of its own, and prints one line.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from processes import KBENCH, PYTHON

# A slowdown is planted in the first case, as more products in its batch, each of which takes the same time.
SUITE = """
import sys, torch, kbench
torch.set_num_threads(1)
first_blocks = int(sys.argv[1] if sys.argv[1:] else open("blocks.txt").read())
for case, blocks in enumerate([first_blocks, 40, 40]):
    left, right = torch.randn(blocks, 32, 48 + case), torch.randn(blocks, 48 + case, 48)
    kbench.measure(lambda: torch.bmm(left, right), name=f"case {case}", warmup_ms=2, iters=30)
"""
BLOCKS = 40
COMMITS, FIRST_SLOW_COMMIT = 17, 11


def run_kbench(folder, *arguments):
    """The exit status and the JSON."""
    line = [*shlex.split(KBENCH), *arguments, "--json", "-"]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    return done.returncode, json.loads(done.stdout)


def ab(folder, blocks):
    lines = [f"{PYTHON} suite.py {count}" for count in (BLOCKS, blocks)]
    status, document = run_kbench(folder, "ab", *lines, "--fail-above", "2.5%")
    rows = document["rows"]
    cells = [f"{row['case']} {row['metric']} {row['ratio']:.3f} {row['verdict']}" for row in rows]
    return f"exit {status}", f"{max(row['runs'][0] for row in rows)} pairs: {', '.join(cells)}"


def bisect(folder):
    def git(*arguments):
        identity = "-c", "user.name=bench", "-c", "user.email=bench@example.com"
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()

    git("init", "--quiet")
    commits = []
    for number in range(COMMITS):
        Path(folder, "blocks.txt").write_text(str(BLOCKS if number < FIRST_SLOW_COMMIT else round(BLOCKS * 1.1)))
        git("add", ".")
        git("commit", "--quiet", "--allow-empty", "-m", f"commit {number}")
        commits.append(git("rev-parse", "HEAD"))
    _, found = run_kbench(folder, "bisect", commits[0], commits[-1], f"{PYTHON} suite.py")
    return "found" if found["commits"] == [commits[FIRST_SLOW_COMMIT]] else "missed", found["case"]


# Each with its usual number of runs.
EXPERIMENTS = {
    "identical": (lambda folder: ab(folder, BLOCKS), 20),
    "planted": (lambda folder: ab(folder, round(BLOCKS * 1.05)), 10),
    "bisect": (bisect, 1),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("experiment", choices=EXPERIMENTS)
parser.add_argument("--runs", type=int)
arguments = parser.parse_args()
experiment, usual_runs = EXPERIMENTS[arguments.experiment]
outcomes, times_s = Counter(), []
for _ in range(arguments.runs or usual_runs):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "suite.py").write_text(SUITE)
        start_s = time.monotonic()
        outcome, details = experiment(scratch)
    times_s.append(time.monotonic() - start_s)
    outcomes[outcome] += 1
    print(f"{arguments.experiment}: {outcome} in {times_s[-1]:.0f} s, {details}", flush=True)
if len(times_s) > 1:
    print(f"{dict(outcomes)}; median {median(times_s):.0f} s, longest {max(times_s):.0f} s")
