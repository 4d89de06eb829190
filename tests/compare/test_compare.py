import json
import random
from pathlib import Path

import pytest

import kbench
from kbench import Result
from kbench.compare.comparison import compare
from kbench.compare.gate import Gate, Outcome
from kbench.compare.verdict import paired, unpaired
from kbench.results.environment import Environment
from kbench.results.method import Method
from kbench.results.metrics import better_sign
from kbench.results.result import Kernel


def run(time_us, name="case", device="Card", metric="kernel_time_us", **fields):
    return Result(
        name=name, metrics={metric: time_us, "calls": 10}, environment=Environment(device_name=device), **fields
    )


def save(folder, *times_us, **fields):
    for number, time_us in enumerate(times_us):
        run(time_us, **fields).save(f"{folder}/{fields.get('name', '')}{number}.json")


@pytest.mark.parametrize(
    ("new_us", "verdict"),
    [
        ((110, 110.5, 111), "slower"),
        ((90, 90.5, 91), "faster"),
        ((100, 100.5, 101), "same"),
        ((80, 105, 130), "unclear"),
    ],
)
def test_verdicts(new_us, verdict):
    [row] = compare([run(us) for us in (100, 100.5, 101)], [run(us) for us in new_us]).changes
    assert row.verdict == verdict


def test_a_second_run_does_not_hide_a_plain_slowdown():
    comparison = compare([run(100), run(108)], [run(150), run(160)])
    assert (comparison.changes[0].verdict, comparison.changes[0].is_confirmed) == ("slower", False)
    assert Gate(0.05).decide(comparison).outcome is Outcome.FAILED


def test_intervals_agree_with_scipy():
    stats = pytest.importorskip("scipy.stats")
    draw = random.Random(0)
    base, new = [draw.gauss(0, 1) for _ in range(6)], [draw.gauss(1, 3) for _ in range(9)]
    low, high = stats.ttest_ind(new, base, equal_var=False).confidence_interval(0.99)
    assert unpaired(base, new, 0.01).half_width == pytest.approx((high - low) / 2)
    assert paired(new, 0.01).change == pytest.approx(stats.trim_mean(new, 0.2))


@pytest.mark.parametrize("count", [6, 10, 30])
def test_paired_interval_holds_its_rate_under_spikes(count):
    draw = random.Random(count)

    def noise():
        return draw.gauss(0, 0.02) + 0.12 * (draw.random() < 0.2)

    estimates = [paired([noise() - noise() for _ in range(count)], 0.01) for _ in range(2000)]
    assert sum(abs(estimate.change) > estimate.half_width for estimate in estimates) <= 35


def test_paired_rates_hold_although_the_pairs_are_judged_again_and_again():
    draw = random.Random(2)
    false_alarms = misses = 0
    for _ in range(1500):
        differences = [draw.gauss(0, 1) for _ in range(60)]
        looks = [paired(differences[:count], 0.01) for count in range(6, 61, 2)]
        false_alarms += any(abs(look.change) > look.half_width for look in looks)
        misses += any(look.change + look.margin < 0 for look in looks)
    assert (false_alarms <= 24, misses <= 24) == (True, True), (false_alarms, misses)


def test_a_large_suite_raises_no_false_alarm():
    draw = random.Random(1)
    base, new = ([run(draw.lognormvariate(3, 0.05), f"case {n}") for n in range(500) for _ in range(5)] for _ in "ab")
    verdicts = [row.verdict for row in compare(base, new).changes]
    assert len(verdicts) == 500
    assert set(verdicts) <= {"same", "unclear"}


@pytest.mark.parametrize(
    ("sign", "names"),
    [
        (
            1,
            [
                "bandwidth_gb_s",
                "gflop_s",
                "samples_per_s",
                "speedup",
                "tokens/s",
                "throughput(ms)",
                "compression_ratio",
            ],
        ),
        (
            -1,
            ["kernel_time_us", "ttft_ms", "latency", "peak_inference_mem_usage(mb)", "compile_time_instruction_count"],
        ),
        (
            1,
            [
                "instructions_per_cycle",
                "tok_s",
                "tokens_per_ms",
                "bytes_per_second_avg",
                "mem_bw_gbps",
                "memory_bw",
                "tokens_per_sec_per_gpu",
            ],
        ),
        (-1, ["time_per_sample", "ms_per_token", "elapsed_s"]),
        (0, ["score", "calls", "x_s"]),
    ],
)
def test_which_way_is_better(sign, names):
    assert {name: better_sign(name) for name in names} == dict.fromkeys(names, sign)


def test_a_rate_that_falls_is_slower():
    [row] = compare([run(100, metric="samples_per_s")], [run(80, metric="samples_per_s")]).changes
    assert (row.verdict, row.worsening) == ("slower", pytest.approx(0.25))


def test_unlike_hardware_is_never_averaged():
    rows = compare([run(100, device="A"), run(500, device="B")], [run(500, device="B"), run(100, device="A")]).changes
    assert [(row.match.label, row.estimate.ratio) for row in rows] == [("case on A", 1), ("case on B", 1)]


def test_one_run_a_side_with_kernels_lone_cases_and_a_hardware_warning(cli):
    run(100, kernels=[Kernel("mm", 10, 1000)]).save("a/0.json")
    run(120, device="Other", kernels=[Kernel("mm", 10, 1000), Kernel("copy", 10, 200)]).save("b/0.json")
    save("a", 5, name="gone|<b>")
    output = cli("compare a b --markdown")
    for expected in ("| slower (unconfirmed)", "1.200", "copy +20.0 us (appeared)", r"Only in the base: gone\|\<b\>"):
        assert expected in output.out
    assert "hardware differs between the sides: Card against Other" in output.err


def test_gate(cli):
    save("a", 100, 100.1, 100.2)
    save("b", 104, 104.1, 104.2)
    save("c", 100, name="other")
    Result(name="case", error="wrong output", environment=Environment(device_name="Card")).save("d.json")
    assert json.loads(cli("compare a b --fail-above 5% --json -").out)["rows"][0]["verdict"] == "slower"
    assert "4.0% slower" in cli("compare a b --fail-above 2.5%", status=1).err
    cli("compare b a --fail-above 2.5%")
    assert "case is gone" in cli("compare a c --fail-above 2.5%", status=1).err
    assert "failed to run" in cli("compare a d.json --fail-above 2.5%", status=1).err
    assert "percent sign" in cli("compare a b --fail-above 0.05", status=2).err
    assert "has no time" in cli("compare a b --metric time", status=2).err


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("v3_add_loop_inductor_dynamic_gpu", 1),
        ("v3_do_not_overwrite_runners_info", 1),
        ("v3_json-each-row", 3),
        ("pytestbench_cachew", None),
    ],
)
def test_public_files(cli, public_data, name, rows):
    path = public_data / f"results/{name}.json"
    found = json.loads(cli("compare --json -", path, path).out)["rows"]
    assert {row["ratio"] for row in found} == {1}
    if rows:
        assert len(found) == rows
    else:
        medians_s = [entry["stats"]["median"] for entry in json.loads(path.read_text())["benchmarks"]]
        assert [row["base"] / 1e6 for row in found] == pytest.approx(medians_s)


V3 = '{"benchmark": {"name": "b"}, "model": {"name": "m"}, "metric": {"name": "latency", "benchmark_values": %s}}'
OWN = '{"schema_version":%s,"environment":{},"results":[{"name":"x","metrics":{"t_us":%s},"samples":{"t_us":%s}}]}'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (OWN % (1, "NaN", "[1]"), "holds NaN"),
        (OWN % (1, 1, "[]"), "no samples"),
        (OWN % (2, 1, "[1]"), "schema version 2"),
        (V3 % "[NaN]", "holds NaN"),
        (V3 % '["nan"]', "NaN"),
        (V3 % "[]", "no samples"),
        ('{"benchmarks": [{"name": "x", "stats": {"median": 1, "data": []}}]}', "no samples"),
        ('[{}, {"repo": "a/b"}]', "no record has a `metric`"),
        ("name,time", "JSON"),
        ("", "is empty"),
        ((V3 % "[1]")[:-9], "damaged"),
    ],
)
def test_bad_file_is_named_with_its_cause(cli, content, cause):
    Path("bad.json").write_text(content)
    message = cli("compare bad.json bad.json", status=2).err
    assert ("bad.json" in message, cause in message) == (True, True), message


def test_damaged_file_in_a_folder_is_named_and_skipped(cli):
    save("a", 100, 101)
    Path("a/cut.json").write_bytes(Path("a/0.json").read_bytes()[:50])
    Path("a/.kbench-1.tmp").write_text("{")
    output = cli("compare a a")
    assert ("2 + 2" in output.out, "skipped: a/cut.json" in output.err, ".tmp" in output.err) == (True, True, False)
    assert "cut.json" in cli("compare a a --fail-above 5%", status=2).err


def test_namesakes_of_one_process_are_not_runs_of_one_case(cli):
    for name, times_us in (("a", (10, 1000)), ("b", (30, 1000))):
        results = [run(time_us, "<lambda>") for time_us in times_us]
        for result in results:
            result.environment.process = name
        kbench.write_results(f"{name}.json", results)
    rows = json.loads(cli("compare a.json b.json --json -").out)["rows"]
    assert {row["case"]: row["ratio"] for row in rows} == pytest.approx({"<lambda>": 3, "<lambda> #2": 1})
    assert [row["name"] for row in rows] == ["<lambda>"] * 2


def test_work_that_left_the_profilers_sight_is_no_speedup():
    before, after = run(100), run(1, method=Method(mostly_unseen=True))
    before.metrics["wall_time_us"] = after.metrics["wall_time_us"] = 110
    assert [(row.metric, row.estimate.ratio) for row in compare([before], [after]).changes] == [("wall_time_us", 1)]


def test_a_failure_that_matches_no_case_still_fails_the_gate():
    comparison = compare([run(1)], [run(1), Result(name="other", error="crashed")])
    assert Gate(0.1).decide(comparison).failures == ["other failed to run: crashed"]
