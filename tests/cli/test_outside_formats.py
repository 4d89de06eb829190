import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import kbench
from kbench import Result
from kbench.export import upload
from kbench.export.sources import load_results
from kbench.git import git, repository_name
from kbench.results.environment import Environment

NAME = "=a'; DROP TABLE x; -- é"
SAMPLE_QUERY = """
SELECT head_branch, head_sha, benchmark, model.name AS model, metric.name AS name,
       arrayAvg(metric.benchmark_values) AS value
FROM oss_ci_benchmark_v3
WHERE tupleElement(benchmark, 'name') = 'kbench'
  AND oss_ci_benchmark_v3.timestamp >= 1798761600 AND oss_ci_benchmark_v3.timestamp < 1798848000
"""


@pytest.fixture(autouse=True)
def saved(cli, monkeypatch):
    for name in ("REPOSITORY", "HEAD_REF", "REF", "SHA", "RUN_ID", "RUN_ATTEMPT", "EVENT_NAME"):
        monkeypatch.delenv(f"GITHUB_{name}", raising=False)
    monkeypatch.delenv("JOB_ID", raising=False)
    environment = Environment(
        device_type="cuda",
        device_name="Card 1",
        git_commit="a" * 40,
        git_branch="main",
        time="2027-01-01T00:00:09.5+00:00",
        versions={"torch": "2"},
    )
    results = [
        Result(
            name=NAME,
            params={"dims": [4, 8], "batch_size": size},
            metrics={"kernel_time_us": 2.0 * size, "warmup_ms": 0.004},
            samples={"kernel_time_us": [1.0 * size, 2.0 * size, 9.0 * size]},
            environment=environment,
        )
        for size in (1, 2)
    ]
    kbench.write_results("r.json", results)
    return results


def test_v3_records_suit_the_upload_action(cli, monkeypatch):
    first, warmup, *_ = json.loads(cli("export r.json --format oss-v3").out)
    assert not {"workflow_id", "job_id", "run_attempt", "repo"} & first.keys()
    assert (first["timestamp"], first["head_sha"], first["runners"][0]["type"]) == (1798761609, "a" * 40, "Card 1")
    assert "batch_size=1" in first["model"]["name"]
    assert (warmup["metric"]["name"], warmup["metric"]["benchmark_values"]) == ("warmup_us", [4])

    for name, value in {"REPOSITORY": "o/r", "REF": "refs/heads/main", "SHA": "a" * 40, "RUN_ID": "77"}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    in_ci = json.loads(cli("export r.json --format oss-v3 --each-row").out.splitlines()[0])
    assert (in_ci["repo"], in_ci["head_branch"], in_ci["workflow_id"], "job_id" in in_ci) == (
        "o/r",
        "refs/heads/main",
        77,
        False,
    )


@pytest.mark.parametrize(
    ("url", "name"),
    [("https://me:secret@example.com/o/r.git", "o/r"), ("git@example.com:o/r.js.git", "o/r.js"), ("/home/me/r", None)],
)
def test_repository_name_holds_no_secret_or_path(repository, url, name):
    git("remote", "add", "origin", url)
    assert repository_name() == name


@pytest.mark.parametrize("form", ["oss-v3", "oss-v3 --each-row", "pytest-benchmark"])
def test_exports_read_back_as_the_same_cases(cli, saved, form):
    cli(f"export r.json -o out.json --format {form}")
    for back, result in zip(load_results([Path("out.json")]), saved, strict=True):
        assert (back.name, back.params, back.environment.device_name) == (result.name, result.params, "Card 1")
        assert back.metrics == pytest.approx({name: result.metrics[name] for name in back.metrics})
        assert "kernel_time_us" in back.metrics


def test_pytest_benchmark_itself_reads_the_export(cli):
    pytest.importorskip("pytest_benchmark")
    cli("export r.json -o out.json --format pytest-benchmark")
    table = subprocess.check_output(
        [sys.executable, "-m", "pytest_benchmark", "compare", "out.json", "--columns=median"], text=True
    )
    assert ("time in us" in table, "4.0000" in table) == (True, True)


def test_csv_keeps_text_from_becoming_a_formula(cli):
    row = next(csv.DictReader(cli("export r.json --format csv").out.splitlines()))
    assert (row["name"], row["dims"], row["kernel_time_us"]) == (f"'{NAME}", "4 8", "2.0")


def test_the_wikis_query_runs_on_results_and_on_exported_records(cli):
    pytest.importorskip("chdb")
    cli("export r.json -o v3.json --format oss-v3")
    for path in ("r.json", "v3.json"):
        rows = [json.loads(line) for line in cli("query --format json", SAMPLE_QUERY, path).out.splitlines()]
        assert sorted((row["name"], row["value"]) for row in rows) == [
            ("kernel_time_us", 2),
            ("kernel_time_us", 4),
            *[("warmup_us", 4)] * 2,
        ]
        assert rows[0]["model"].startswith(NAME)
    dashboard = "select runners[1].type t, dependencies['torch'].version v "
    dashboard += "from benchmark.oss_ci_benchmark_v3 prewhere job_id = 0 limit 1"
    assert cli("query", dashboard, "r.json").out.split() == ["t", "v", "Card", "1", "2"]
    assert "the query failed" in cli("query", "select nothing", "r.json", status=2).err
    assert cli("query", "select 1 where 0", "r.json").out == "No rows.\n"


def test_public_v3_files_load_with_all_their_fields(cli, public_data):
    pytest.importorskip("chdb")
    output = cli(
        "query --format csv",
        "select count(), max(metric.extra_info['method']) from oss_ci_benchmark_v3 where name != 'kbench'",
        public_data / "results",
    )
    assert (output.out.splitlines()[1], "v3_mock.json" in output.err) == ("5,forward", True)


def test_missing_extra_gives_one_line(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "chdb", None)
    assert cli("query", "select 1", "r.json", status=2).err.endswith("pip install '.[sql]'\n")


@pytest.fixture
def service(web_server, monkeypatch):
    """Answers as PyTorch's upload API does. `failures` are statuses to give first, after storing the file."""
    monkeypatch.setattr(upload, "_RETRY_PAUSES_S", (0, 0, 0))
    monkeypatch.setenv("UPLOADER_USERNAME", "uploader")
    monkeypatch.setenv("UPLOADER_PASSWORD", "hunter2")

    def answer(body):
        if (body["username"], body["password"]) != ("uploader", "hunter2"):
            return 403
        status = 409 if body["s3_path"] in server.files else 200
        server.files[body["s3_path"]] = body["content"]
        return server.failures.pop() if server.failures else status

    server = web_server(answer)
    server.files, server.failures, server.line = {}, [], f"upload r.json --repo o/r --url {server.url}"
    return server


def test_upload_is_complete_and_safe_to_retry(cli, service):
    assert "would send: v3/o/r/main/" in cli(f"{service.line} --dry-run").out
    assert not service.bodies
    service.failures = [502]
    assert "already there" in cli(service.line).out
    cli(service.line)
    [(path, content)] = service.files.items()
    assert path.startswith(f"v3/o/r/main/{'a' * 40}/Card_1/benchmark_results_")
    assert [json.loads(line)["workflow_id"] for line in content.splitlines()] == [1798761609] * 4


def test_large_upload_is_split(cli, service, monkeypatch):
    monkeypatch.setattr(upload, "_MOST_CONTENT_BYTES", 2000)
    cli(service.line)
    assert len(service.files) > 1
    assert sum(content.count("\n") for content in service.files.values()) == 4


@pytest.mark.parametrize(
    ("status", "cause", "tries"),
    [
        (400, "could not read", 1),
        (401, "no username", 1),
        (403, "UPLOADER_PASSWORD", 1),
        (302, "redirect", 1),
        (307, "redirect", 1),
        (500, "4 tries", 4),
    ],
)
def test_each_refusal_has_its_message_and_shows_no_secret(cli, service, status, cause, tries):
    service.failures = [status] * 9
    output = cli(service.line, status=1)
    assert (cause in output.err, len(service.bodies), "hunter2" in output.out + output.err) == (True, tries, False)


def test_upload_needs_credentials_a_repository_and_a_private_channel(cli, service, monkeypatch):
    assert "--repo" in cli(f"upload r.json --url {service.url}", status=2).err
    for url in (
        "http://example.invalid/",
        "http://127.0.0.1.example.invalid/",
        "https://a:b@example.invalid/",
        "nonsense",
    ):
        assert "--url" in cli(f"upload r.json --repo o/r --dry-run --url {url}", status=2).err
    monkeypatch.delenv("UPLOADER_PASSWORD")
    assert "set UPLOADER_PASSWORD" in cli(service.line, status=2).err


def test_runs_on_uncommitted_changes_are_not_uploaded(cli, service, saved):
    saved[0].environment.git_dirty = True
    kbench.write_results("r.json", saved)
    assert ("uncommitted" in cli(service.line, status=2).err, service.bodies) == (True, [])


def test_a_query_with_a_format_of_its_own_is_printed_as_it_comes(cli):
    pytest.importorskip("chdb")
    assert cli("query", "select [1, 2] a format TSV;", "r.json").out == "[1,2]\n"


# In the manner of the dashboards' queries.
RUNS_QUERY = """--- Lists the runs. A {comment: UInt8} sets nothing, and nor does: format CSV
SELECT workflow_id, replaceOne(head_branch, 'refs/heads/', '') AS branch, device, arch, count() AS n, '{a: b}' AS t
FROM benchmark.oss_ci_benchmark_metadata
PREWHERE timestamp >= toUnixTimestamp({startTime: DateTime64(3) })
WHERE (has({models: Array(String) }, model_name) OR empty({models: Array(String) }))
    AND (benchmark_mode = {mode: String } OR {mode: String } = '')
GROUP BY ALL; -- format TSV
"""


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_a_dashboards_query(cli, saved, encoding):
    pytest.importorskip("chdb")
    Path("runs.sql").write_text(RUNS_QUERY, encoding=encoding, newline="\r\n")
    sql = "runs.sql" if encoding else RUNS_QUERY
    output = cli("query --format csv", sql, "r.json", "--param", "startTime=2027-01-01T01:00:00+01:00")
    assert output.out.splitlines()[1:] == ["1798761609,main,cuda,Card 1,4,{a: b}"]
    assert "empty: models, mode" in output.err
    assert cli("query", sql, "r.json", "--param", "startTime=2027-01-01T00:00:10").out == "No rows.\n"


# The dashboards reach into tuples in three ways, and read map keys that a record may lack.
NESTED_QUERY = """
WITH runs AS (
    SELECT r.model.'origins'[1] AS origin, r.dependencies['torch'].version AS torch, r.dependencies['x'].sha AS sha,
        tupleElement(r.benchmark, 'extra_info') [ 'compile' ] != 'false' AS compiled, r.timestamp AS timestamp
    FROM benchmark.oss_ci_benchmark_v3 r
    WHERE r.repo = {repo: String } AND mapContains(r.dependencies, 'torch') AND r.timestamp >= {since: DateTime64(3)}
        AND (r.metric.'name' IN {metrics: Array(String) } OR empty({metrics: Array(String) }))
)
SELECT DISTINCT origin, torch, sha, compiled, DATE_TRUNC({unit: String }, fromUnixTimestamp(runs.timestamp)) FROM runs
"""


@pytest.mark.parametrize("file", ["r.json", "v3.json"])
def test_a_dashboards_query_finds_the_repository_and_sees_eager_runs_as_eager(cli, monkeypatch, file):
    pytest.importorskip("chdb")
    monkeypatch.setenv("GITHUB_REPOSITORY", "o/r")
    cli("export r.json --format oss-v3 -o v3.json")
    line = "query --format csv --param since=2027-01-01 --param unit=day"
    assert cli(line, NESTED_QUERY, file).out.splitlines()[1:] == ["kbench,2,,0,2027-01-01 00:00:00"]
    assert cli(f"{line} --param repo=other", NESTED_QUERY, file).out.splitlines()[1:] == []


def test_parameters_stay_text(cli):
    pytest.importorskip("chdb")
    sql = "select {s: String} s, {a: Array(String)} a, {b: Array(String)} b, {c: Array(String)} c, {n: Array(Int8)} n"
    hard = "it's\ta \\N,\n') or 1 -- 名"
    values = [f"s={hard}", f"a={json.dumps([hard])}", "b=x, y'z", "c=['x']", "n=1,2"]
    row = json.loads(cli("query --format json", sql, "r.json", *(f"--param={value}" for value in values)).out)
    assert row == {"s": hard, "a": [hard], "b": ["x", "y'z"], "c": ["x"], "n": [1, 2]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([RUNS_QUERY], "needs --param NAME=VALUE for startTime (DateTime64(3))"),
        ([RUNS_QUERY, "--param", "start=1"], "its parameters are: startTime, models, mode"),
        ([RUNS_QUERY, "--param", "startTime=today"], "give a time such as"),
        ([RUNS_QUERY, "--param", "startTime"], "NAME=VALUE"),
        (["--fromat=csv"], "No such option"),
        (["-- only a comment"], "the query is empty"),
        (["missing.sql"], "cannot read the query in missing.sql"),
    ],
)
def test_a_query_that_cannot_run(cli, arguments, message):
    pytest.importorskip("chdb")
    assert message in cli("query", *arguments, "r.json", status=2).err


def test_every_selected_column_is_shown(cli):
    pytest.importorskip("chdb")
    output = cli("query", "select repo, job_id, job_id, null as n from oss_ci_benchmark_v3 limit 1", "r.json").out
    assert output.split() == ["repo", "job_id", "job_id", "#2", "n", "0", "0", "NULL"]


@pytest.mark.parametrize(
    ("event", "checked_out", "filed_under"),
    [
        ("pull_request", "a", ("topic", "b")),
        ("pull_request", "c", ("main", "a")),  # the results are of another commit, such as the base
        ("pull_request_target", "a", ("refs/heads/main", "a")),
    ],
)
def test_a_pull_request_is_filed_under_its_head(cli, monkeypatch, event, checked_out, filed_under):
    Path("event.json").write_text(json.dumps({"pull_request": {"head": {"ref": "topic", "sha": "b" * 40}}}))
    variables = {"EVENT_NAME": event, "EVENT_PATH": "event.json", "SHA": checked_out * 40}
    for name, value in (variables | {"HEAD_REF": "topic", "REF": "refs/heads/main"}).items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    first, *_ = json.loads(cli("export r.json --format oss-v3").out)
    assert (first["head_branch"], first["head_sha"][0]) == filed_under


def test_outside_ci_a_commits_results_are_one_run(cli, saved, service):
    times = {"a": ["2027-01-01T00:00:09Z", "2027-01-01T00:05:00Z"], "b": ["2027-01-01T00:10:00Z"]}
    environments = [Environment(git_commit=c * 40, git_branch="main", time=time) for c in times for time in times[c]]
    kbench.write_results("r.json", [Result(name=e.time, metrics={"calls": 1}, environment=e) for e in environments])

    def ids():
        records = [json.loads(line) for content in service.files.values() for line in content.splitlines()]
        service.files.clear()
        return [(record["workflow_id"], record["job_id"]) for record in records]

    cli(service.line)
    assert ids() == [(1798761609, 1798761609)] * 2 + [(1798762200, 1798762200)]
    cli(f"{service.line} --workflow-id 7")
    assert ids() == [(7, 7)] * 3


def test_a_query_for_milliseconds_is_told_the_name(cli):
    pytest.importorskip("chdb")
    select = "select metric.name as name_ms from oss_ci_benchmark_v3 where metric.name = "
    assert "warmup_ms is warmup_us" in cli("query", select + "'warmup_ms'", "r.json").err
    assert "warmup_ms is warmup_us" in cli("query", select + "{m: String}", "r.json", "--param", "m=warmup_ms").err
    assert not cli("query", select + "'warmup_us'", "r.json").err


def test_an_export_names_the_results_that_its_format_cannot_hold(cli):
    timed = Result(name="timed", metrics={"kernel_time_us": 5}, samples={"kernel_time_us": [5]})
    kbench.write_results("both.json", [timed, Result(name="served", metrics={"latency_ms": 5})])
    shown = cli("export both.json --format pytest-benchmark")
    assert [row["name"] for row in json.loads(shown.out)["benchmarks"]] == ["timed"]
    assert "skipped: served has no samples" in shown.err
