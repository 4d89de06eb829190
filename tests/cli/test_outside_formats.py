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
    for name in ("REPOSITORY", "HEAD_REF", "REF", "SHA", "RUN_ID", "RUN_ATTEMPT"):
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
