"""False alarms and catches of `kbench ab` and `kbench bisect`, on real processes that time real matrix products.

python bench/peers/verdicts.py false-alarms|planted|bisect
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from processes import KBENCH, PYTHON

# A slowdown is planted as more products in the batch, each of which takes the same time.
SUITE = """
import sys, torch, kbench
torch.set_num_threads(1)
cases, blocks = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else int(open("blocks.txt").read())
for case in range(cases):
    left, right = torch.randn(blocks, 32, 48 + case), torch.randn(blocks, 48 + case, 48)
    kbench.measure(lambda: torch.bmm(left, right), name=f"case {case}", warmup_ms=2, iters=30)
"""
BLOCKS = 40


def kbench_json(folder, *arguments):
    start_s = time.monotonic()
    output = subprocess.run(
        [*shlex.split(KBENCH), *arguments, "--json", "-"], cwd=folder, stdout=subprocess.PIPE, check=True
    )
    print(f"took {time.monotonic() - start_s:.0f} s")
    return json.loads(output.stdout)


def ab(folder, cases, blocks):
    rows = kbench_json(folder, "ab", f"{PYTHON} suite.py {cases} {BLOCKS}", f"{PYTHON} suite.py {cases} {blocks}")[
        "rows"
    ]
    print(dict(Counter(row["verdict"] for row in rows)))


def bisect(folder):
    def git(*arguments):
        identity = "-c", "user.name=bench", "-c", "user.email=bench@example.com"
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()

    git("init", "--quiet")
    commits = []
    for number in range(17):
        Path(folder, "blocks.txt").write_text(str(BLOCKS if number < 11 else round(BLOCKS * 1.1)))
        git("add", ".")
        git("commit", "--quiet", "--allow-empty", "-m", f"commit {number}")
        commits.append(git("rev-parse", "HEAD"))
    found = kbench_json(folder, "bisect", commits[0], commits[-1], f"{PYTHON} suite.py 1")
    print("found it" if found["commits"] == [commits[11]] else "missed it")


with tempfile.TemporaryDirectory() as scratch:
    Path(scratch, "suite.py").write_text(SUITE)
    experiments = {
        "false-alarms": lambda: ab(scratch, 100, BLOCKS),
        "planted": lambda: ab(scratch, 20, round(BLOCKS * 1.05)),
        "bisect": lambda: bisect(scratch),
    }
    experiments[sys.argv[1]]()
