import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent

os.environ.setdefault("KBENCH_CACHE_DIR", str(ROOT / ".kbench_cache"))
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def kernel_time_despite_noise(request, monkeypatch):
    """A few calls on a busy machine can read above wall time, for which kbench rightly withholds kernel time."""
    if not request.node.get_closest_marker("withholding"):
        monkeypatch.setattr("kbench.timing.tally._ABOVE_WALL_MARGIN", float("inf"))


@pytest.fixture(scope="session")
def public_data():
    if "KBENCH_TEST_DATA" not in os.environ:
        pytest.skip("KBENCH_TEST_DATA is not set")
    return Path(os.environ["KBENCH_TEST_DATA"]).resolve()


@pytest.fixture
def perfetto_sql(public_data):
    def query(trace, sql):
        command = [public_data / "tools/perfetto-sql", trace, sql]
        rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return [json.loads(row) for row in rows.splitlines()]

    return query


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs `kbench` in this process, in an empty folder."""
    from kbench.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        words = arguments[0].split() + [str(argument) for argument in arguments[1:]]
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(arguments=words)
        captured = capfd.readouterr()
        assert stop.value.code == status, captured.out + captured.err
        return captured

    return run
