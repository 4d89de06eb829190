"""What a gate on one stored run per side decides, with the runs' yardsticks and without them.

Each of some fresh processes measures five calls. Every run is then gated against every other, as it is and with its
times raised, which stands for slower code.
"""

import itertools
import subprocess
import sys
import tempfile
from collections import Counter

from msgspec.structs import replace

import kbench
from kbench.compare.comparison import compare
from kbench.compare.gate import Gate, Outcome
from kbench.tables import table

RUNS = 20
SUITE = """
import sys, torch, kbench
torch.set_grad_enabled(False)
square, rows, long, gru = torch.randn(256, 256), torch.randn(128, 1024), torch.randn(2_000_000), torch.nn.GRU(32, 32)
steps, large = torch.randn(20, 1, 32), torch.randn(600, 600)
calls = {
    "matmul": lambda: square @ square,
    "softmax": lambda: rows.softmax(-1),
    "add": lambda: long + long,
    "gru": lambda: gru(steps),
    "large matmul": lambda: large @ large,
}
kbench.write_results(sys.argv[1], [kbench.measure(call, name=name, threads=1) for name, call in calls.items()])
"""


def altered(result, slowdown, has_yardsticks):
    times_us = {name: value * (1 + slowdown) for name, value in result.metrics.items() if name.endswith("_us")}
    method = result.method if has_yardsticks else replace(result.method, yardsticks=None)
    return replace(result, metrics=result.metrics | times_us, method=method)


def shares(runs, slowdown, has_yardsticks):
    outcomes = Counter(
        Gate(limit=0.025).decide(compare([base], [altered(new, slowdown, has_yardsticks)])).outcome
        for case in zip(*runs, strict=True)
        for base, new in itertools.permutations(case, 2)
    )
    return {outcome.name.lower(): f"{outcomes[outcome] / outcomes.total():.0%}" for outcome in Outcome}


def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.json" for number in range(RUNS)]
        for path in paths:
            subprocess.run([sys.executable, "-c", SUITE, path], check=True)
        runs = list(map(kbench.read_results, paths))
    rows = [
        {"slowdown": f"{slowdown:.0%}", "yardsticks": str(has_yardsticks), **shares(runs, slowdown, has_yardsticks)}
        for slowdown, has_yardsticks in itertools.product((0, 0.15, 0.5), (False, True))
    ]
    print(table(rows, markdown=True))


if __name__ == "__main__":
    main()
