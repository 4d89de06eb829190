import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trace.build import annotation, event, kernel, launch, operator

COMPUTE_US = (100, 100, 300, 120)
SHAPES = {"Input Dims": [[512, 512]] * 2, "Input type": ["float"] * 2}


def rank_events(compute_us, slowest_us=300, clock_us=0, group="[0, 1, 2, 3]", first_id=1):
    """Each of two steps computes, and then all-reduces until 50 us after the slowest rank has arrived."""
    events = []
    for step in range(2):
        ts, number = clock_us + 1000 * step, first_id + 2 * step
        collective = kernel(number + 1, ts + 40 + compute_us, slowest_us - compute_us + 50, "ncclDevKernel_AllReduce")
        collective["args"]["Process Group Ranks"] = group
        events += [annotation(f"ProfilerStep#{step}", ts, 900), event("cpu_op", "aten::mm", ts + 10, 8, **SHAPES)]
        events += [launch(number, ts + 12), kernel(number, ts + 40, compute_us, "gemm")]
        events += [operator("c10d::allreduce_", ts + 20, 8), launch(number + 1, ts + 22), collective]
    return events


def save(name, events, rank=None):
    Path(name).parent.mkdir(exist_ok=True)
    header = {} if rank is None else {"distributedInfo": {"rank": rank}}
    gpus = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
    content = json.dumps({**header, "deviceProperties": gpus, "traceEvents": events}).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


def save_job():
    for rank, compute_us in enumerate(COMPUTE_US):
        save(f"job/host{3 - rank}.json.gz", rank_events(compute_us, clock_us=77_000 * rank), rank)


def waits(results):
    return [
        (r["params"]["rank"], r["metrics"]["computation_us"] / 2, r["metrics"]["collective_wait_us"]) for r in results
    ]


RIGHT_WAITS = [(0, 100, 400), (1, 100, 400), (2, 300, 0), (3, 120, 360)]


def test_a_folder_of_ranks_names_the_straggler_whatever_their_clocks(cli, results):
    save_job()
    Path("job/config.json").write_text('{"lr": 1}')
    assert waits(results("trace job")) == waits(results("trace", *Path("job").glob("*.gz"))) == RIGHT_WAITS
    output = cli("trace job")
    assert "rank 2 is the straggler: it arrives last at 2 of 2 collectives" in output.out
    assert "The others wait 387 us for it" in output.out
    assert (output.out.count("rank="), "rank=2" in output.out, "config.json" in output.err) == (1, True, True)
    assert "rank=1" in cli("trace job --rank 1").out
    assert "0, 1, 2, 3" in cli("trace job --rank 4", status=2).err
    assert "overwrite" in cli("trace job --json job/host0.json.gz", status=2).err


def test_a_damaged_rank_is_not_passed_over(cli):
    save_job()
    Path("job/host9.json").write_text('{"traceEvents": [{"ph"')
    assert "host9.json is truncated" in cli("trace job", status=2).err
    Path("empty").mkdir()
    assert "no Kineto trace" in cli("trace empty", status=2).err


def merged(host_pid, gpu_pid, first_id=lambda rank: 1, by_time=False):
    events = [
        {**event, "pid": gpu_pid(rank) if event["cat"] == "kernel" else host_pid(rank)}
        for rank, compute_us in enumerate(COMPUTE_US)
        for event in rank_events(compute_us, first_id=first_id(rank))
    ]
    return sorted(events, key=lambda event: event["ts"]) if by_time else events


@pytest.mark.parametrize(
    "events",
    [
        merged(lambda rank: f"[TP0{rank}] 500", lambda rank: f"[TP0{rank}] 0", by_time=True),
        merged(lambda rank: 500 + rank, lambda rank: rank),
        merged(lambda rank: 500 + rank, lambda rank: 0),
        merged(lambda rank: 500 + rank, lambda rank: rank, lambda rank: 1 + 100 * rank, by_time=True),
        merged(lambda rank: 500 + rank, lambda rank: 0, lambda rank: 1 + 100 * rank, by_time=True),
    ],
    ids=["tagged", "end to end", "end to end on one pid", "distinct ids", "distinct ids on one pid"],
)
def test_a_merged_file_gives_what_its_ranks_own_files_give(results, events):
    save("t.json", events)
    assert waits(results("trace t.json")) == RIGHT_WAITS


@pytest.mark.parametrize(
    "events", [merged(lambda rank: 500 + rank, lambda rank: 0, by_time=True), merged(lambda rank: 1, lambda rank: 0)]
)
def test_ranks_that_cannot_be_told_apart_are_refused(cli, events):
    save("t.json", events)
    assert "give each rank's own file" in cli("trace t.json", status=2).err


def test_a_collective_is_matched_only_within_its_group(results):
    for rank, (own_us, slowest_us) in enumerate([(100, 200), (200, 200), (100, 500), (500, 500)]):
        save(f"job/rank{rank}.json", rank_events(own_us, slowest_us, group=["[0, 1]", "[2, 3]"][rank // 2]))
    assert [wait for _, _, wait in waits(results("trace job"))] == [200, 0, 800, 0]


def test_no_straggler_is_named_without_evidence(cli):
    for rank in range(2):
        save(f"even/{rank}.json", rank_events(300 - rank), rank)
        save(f"runs/{rank}.json", rank_events(COMPUTE_US[rank + 1]), 0)
        save(f"unnamed/{rank}.json", rank_events(COMPUTE_US[rank + 1]))
    assert "do not say their ranks" in cli("trace unnamed").err
    assert "no one rank is the straggler" in cli("trace even").out
    assert "straggler" not in cli("trace runs").out


_GLOO_RANK = """
import sys, time, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
with torch.autograd.profiler.profile(use_kineto=True) as profiler:
    for _ in range(3):
        time.sleep(0.3 * rank)
        dist.all_reduce(torch.ones(8) * 2)
profiler.export_chrome_trace(f"job/rank{rank}.json")
dist.destroy_process_group()
"""


def test_the_straggler_of_a_real_job(results):
    Path("job").mkdir()
    line, env = [sys.executable, "-c", _GLOO_RANK], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*line, str(rank), Path("store").resolve().as_uri()], env=env) for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    first, second = results("trace job")
    assert (second["params"]["rank"], second["metrics"]["collectives"]) == (1, 3)
    assert first["metrics"]["collective_wait_us"] == second["metrics"]["caused_wait_us"] > 0


def test_many_large_ranks_are_read_by_other_processes_with_the_same_result(results, public_data):
    Path("job").mkdir()
    for rank in range(3):
        Path(f"job/rank{rank}.json.gz").write_bytes((public_data / "traces/b200-eager.json.gz").read_bytes())
    done = subprocess.run([sys.executable, "-m", "kbench", "trace", "job", "--json", "-"], capture_output=True)
    [alone] = results("trace job/rank0.json.gz")
    found = json.loads(done.stdout)["results"]
    assert [result["params"]["rank"] for result in found] == [0, 1, 2]
    assert all(result["metrics"].items() >= alone["metrics"].items() for result in found)


def test_the_report_shows_the_diagnosis_and_keeps_names_as_text(cli):
    pytest.importorskip("matplotlib")
    save_job()
    save("lone.json", [*rank_events(100), annotation("<script>", 400, 600)])
    cli("trace job lone.json --json r.json")
    page = cli("report r.json -o -").out
    titles = ("Where the time goes", "Ranks", "Idle time", "Operators against the roofline")
    assert all(f">{title}</h2>" in page for title in titles)
    assert all(text in page for text in ("rank 2 is the straggler", "512x512", "is exposed", "&lt;script&gt;"))
    assert "<script>" not in page
