import importlib
import json
import zipfile
from pathlib import Path

import pytest


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "bench/peers")
    return importlib.import_module("gpu_check")


@pytest.mark.parametrize(
    ("kind", "code", "share", "verdict", "status"),
    [
        ("correctness", "import carried", 1, "ok", 0),
        ("correctness", "import os; os.kill(os.getpid(), 9)", 1, "FAILED", 1),
        ("correctness", "import signal; signal.pause()", 0.002, "out of time", 1),
        ("speed", "exit(3)", 1, "missed", 3),
        ("speed", "import absent", 1, "FAILED", 1),
    ],
)
def test_the_check_goes_on_and_keeps_speed_apart(check, tmp_path, kind, code, share, verdict, status):
    with zipfile.ZipFile(tmp_path / "carried.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
    figures = tmp_path / "figures.json"
    last = check.Step("last", "speed", ["-c", f"open({str(figures)!r}, 'w').write('[7]')"], figures)
    stages = [([check.Step("first", kind, ["-c", code])], share), ([last], 1)]
    assert check.run_stages(stages, check.environment_with(tmp_path, tmp_path), 100, tmp_path, tmp_path) == status
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [(entry["verdict"], entry["figures"]) for entry in summary] == [(verdict, None), ("ok", [7])]


def test_new_test_files_and_speed_scripts_are_taken_in(check, tmp_path, monkeypatch):
    marked = "pytestmark = pytest.mark" + ".gpu"  # in two pieces, or this file would be taken in
    for name, text in {"tests/ops/test_a.py": marked, "tests/test_b.py": "", "bench/peers/gpu_speed_c.py": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(check, "ROOT", tmp_path)
    names = {step.name for steps, _ in check.stages("cuda", tmp_path, tmp_path) for step in steps}
    assert names & {"tests/ops/test_a.py", "tests/test_b.py", "gpu_speed_c.py"} == {
        "tests/ops/test_a.py",
        "gpu_speed_c.py",
    }
