"""Whole commands at a usual size and at ten times that, and a sweep beside the same commands run one by one.

python bench/peers/sizes.py commands|sweep [CASES]
"""

import sys
import tempfile
from pathlib import Path

from processes import KBENCH, run_once

from kbench.tables import table

# Each with the number that grows.
LINES = {
    "embeddings device --backend kbench --num-tables 4 --num-embeddings {}": 100_000,
    "embeddings device --backend kbench --num-tables 4 --batch-size {}": 512,
    "ops rms_norm --no-compile --mode both --set dim=1024 --set rows={} --candidate candidate.py": 1000,
    "model transformer --mode train --batch-size {}": 1,
    "model transformer --mode decode --batch-size 8 --sequence-length {}": 400,
    "model transformer --dtype fp32,bf16 --batch-size {}": 2,
}
CANDIDATE = "import torch\ndef candidate(x, weight): return torch.rms_norm(x, x.shape[-1:], weight, 1e-6)"
SWEPT = "model mlp --budget-ms 200"
CASES_RUN_ALONE = 5


def commands(folder):
    Path(folder, "candidate.py").write_text(CANDIDATE)

    def cost(line):
        return "{:.1f} s, {:,.0f} MB".format(*run_once(f"{KBENCH} {line}", folder))

    rows = []
    for line, size in LINES.items():
        cost(line.format(size))  # it may compile
        row = {"command": line.format("N"), "N": f"{size:,}"}
        rows.append(row | {"at N": cost(line.format(size)), "at 10 N": cost(line.format(10 * size))})
    print(table(rows, markdown=True))


def sweep(folder, cases=80):
    lines = [f"{SWEPT} --batch-size {1 + number % 16} --warmup-ms {100 + number // 16}" for number in range(int(cases))]
    Path(folder, "cases.txt").write_text("\n".join(lines))
    alone_s = sum(run_once(f"{KBENCH} {line}", folder)[0] for line in lines[:CASES_RUN_ALONE]) / CASES_RUN_ALONE
    swept_s, memory_mb = run_once(f"{KBENCH} sweep cases.txt --repeats 1", folder)
    print(
        f"{len(lines)} cases: {swept_s / len(lines):.2f} s each in a sweep ({memory_mb:,.0f} MB), {alone_s:.2f} s alone"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"commands": commands, "sweep": sweep}[sys.argv[1]](scratch, *sys.argv[2:])
