import base64
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from kbench import Result
from kbench.results.environment import Environment
from kbench.results.result import Kernel
from kbench.results.store import add_to_store

pytest.importorskip("matplotlib")
NAME = "<script>alert(1)</script> $\\frac{$ 名"


def run(batch_size, commit):
    time_us = batch_size * (10 if commit < 5 else 12)
    return Result(
        name=NAME,
        params={"batch_size": batch_size},
        metrics={
            "kernel_time_us": time_us,
            "wall_time_us": 2 * time_us,
            "overhead_pct": 50,
            "calls": 2,
            "peak_gflop_s": 9,
            "peak_bandwidth_gb_s": 9,
        },
        samples={"kernel_time_us": [time_us] * 2, "warmup_call_us": [30, 20]},
        kernels=[Kernel(NAME, 2, 8, module=NAME, metrics={"flops": 8, "bytes": 4, "gflop_s": 2}), Kernel("b", 2, 1)],
        environment=Environment(git_commit=f"{commit:040}", time=f"2027-01-01T00:00:{commit:02}"),
    )


def headings(page):
    return re.findall(r"<h2[^>]*>(.*?)</h2>", page)


def test_every_section_offline_with_names_as_text(cli):
    for commit in range(10):
        add_to_store(".kbench", [run(size, commit) for size in (1, 16)])
    run(1, 0).save("base.json")
    cli("report --base base.json")
    page = Path("report.html").read_text()
    assert headings(page) == [
        *("Cases", "Comparison", "Kernel time against overhead", "Kernels", "Roofline", "Sweeps", "History"),
        "Samples and warmup",
    ]
    assert ("<script" in page, "stepped +20.0%" in page, "slower (unconfirmed)" in page) == (False, True, True)
    links = re.findall(r'(?:src|href)="([^"]*)', page)
    assert links and all(link.startswith(("data:", "#")) for link in links)
    charts = [ET.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]*)', page)]
    assert NAME in "".join(charts[0].itertext())


def test_only_what_the_results_support(cli):
    Result(name="bare", metrics={"score": 1}).save("r/0.json")
    Result(name="broken", error="it failed").save("r/1.json")
    page = cli("report r -o -").out
    assert (headings(page), "it failed" in page) == (["Cases"], True)
