"""Every file that a released version wrote opens whole. tests/released holds them, by commit."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import pytest

import kbench
from kbench.serving import csv_log

RELEASES = sorted((Path(__file__).parents[1] / "released").iterdir())
RESULT_FILES = [path for release in RELEASES for path in sorted(release.rglob("*.json"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_holds(written, stored, place="$"):
    """Every stored value is there, unchanged. New fields may have joined them."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in written, f"{place}.{key}"
            assert_holds(written[key], value, f"{place}.{key}")
    elif isinstance(stored, list):
        for number, pair in enumerate(zip(written, stored, strict=True)):
            assert_holds(*pair, f"{place}[{number}]")
    else:
        assert written == stored, place


@pytest.mark.parametrize("path", RESULT_FILES, ids=lambda path: "/".join(path.parts[-2:]))
def test_a_result_file_loses_nothing(path, tmp_path):
    kbench.write_results(tmp_path / "again.json", kbench.read_results(path))
    assert_holds(json.loads((tmp_path / "again.json").read_bytes()), json.loads(path.read_bytes()))


@each_release
@pytest.mark.parametrize("name", ["store", "sweep", "embeddings.json", "measure.json", "model.json", "pipeline.json"])
def test_commands_read_every_result(cli, release, name):
    path = release / name
    files = path.glob("*.json") if path.is_dir() else [path]
    stored = [result for file in files for result in json.loads(file.read_bytes())["results"]]
    rows = list(csv.DictReader(cli("export --format csv", path).out.splitlines()))
    assert sorted(row["name"] for row in rows) == sorted(result["name"] for result in stored)
    assert "only in" not in cli("compare", path, path).out.lower()


@each_release
def test_a_trace_gives_the_times_in_its_metadata(cli, release):
    path = release / "trace.json.gz"
    stored = json.loads(gzip.decompress(path.read_bytes()))["metadata"]["kbench"]
    Path("metadata.json").write_text(json.dumps(stored))
    expected_us = [result.metrics["kernel_time_raw_us"] for result in kbench.read_results("metadata.json")]
    surveyed = json.loads(cli("trace --json -", path).out)["results"]
    assert [result["metrics"]["kernel_time_us"] for result in surveyed] == pytest.approx(expected_us)


@each_release
def test_a_pipeline_log_takes_more_rows(release, tmp_path):
    log = Path(shutil.copyfile(release / "pipeline.csv", tmp_path / "log.csv"))
    csv_log.append_row(log, kbench.read_results(release / "pipeline.json")[0])
    old, new = csv.DictReader(log.read_text().splitlines())
    assert new == old
