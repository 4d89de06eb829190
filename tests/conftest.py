import http.server
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent

os.environ.setdefault("KBENCH_CACHE_DIR", str(ROOT / ".kbench_cache"))
os.environ.setdefault("KBENCH_TUNE", "0")  # or a GPU would spend seconds on each new table; tuning has its own tests
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

# A shell starts a background job with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("fbgemm") and not importlib.util.find_spec("fbgemm_gpu"):
        pytest.skip("needs FBGEMM; run: make test-fbgemm")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def only_declared_metrics(monkeypatch):
    """Whatever a command measures in any test must be in the table of metrics, or its direction would be a guess."""
    from kbench.cli import output
    from kbench.results.metrics import declared_metric

    def check(results, hand_on=output.hand_to_collector):
        measured = [result for result in results if result.method.timer or result.method.stopped_by]
        assert [name for result in measured for name in result.metrics if not declared_metric(name)] == []
        hand_on(results)

    monkeypatch.setattr(output, "hand_to_collector", check)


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


@pytest.fixture
def results(cli):
    return lambda *line, **options: json.loads(cli(*line, "--json", "-", **options).out)["results"]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A git repository in the working folder."""
    from kbench.git import git

    monkeypatch.chdir(tmp_path)
    git("init", "--quiet")

    def commit(files, message="change"):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)
        git("add", *files)
        git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet", "-m", message)
        return git("rev-parse", "HEAD")

    return types.SimpleNamespace(commit=commit)


@pytest.fixture
def web_server():
    """Starts a server on loopback that keeps each JSON body, and answers with the status that a function gives."""
    servers = []

    def start(status_for):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(status_for(server.bodies[-1]))
                self.send_header("Location", f"{server.url}/elsewhere")
                self.end_headers()

            def do_GET(self):
                server.bodies.append("followed a redirect")
                self.send_error(404)

            def log_message(self, *_):
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
