import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

from kbench.serving.config import read_config
from tests.conftest import ROOT
from tests.serving.client import Client

MLP = "endpoints:\n  - task: forward\n    model: mlp\n"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("KBENCH_API_KEY", raising=False)


def test_it_serves_until_interrupted(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(MLP)
    monkeypatch.setenv("KBENCH_API_KEY", "secret\n")  # as read from a file
    line = [sys.executable, ROOT / "bench/serving.py", "serve", "--config_file", "config.yaml", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=tmp_path, **pipes) as process:
        try:
            call = Client(int(re.fullmatch(r"serving on http://127.0.0.1:(\d+)\n", process.stdout.readline())[1]))
            path, body = "/v2/models/forward-0/benchmark?format=kbench", {"seconds_to_run": 0.01, "warmup_time": 0}
            assert call(path, body).status == 401
            assert call(path, body, {"Authorization": "Bearer secret"}).body["results"][0]["kernels"]
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
            assert errors.strip() in ("", "error: interrupted")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MLP + "num_worker: 2", "line 4: num_worker: unknown key; did you mean num_workers?"),
        (MLP + "    bucketing: {}", "line 4: endpoints[0].bucketing: unknown key; the keys here are task, model"),
        (MLP + "    kwargs:\n      dtyp: bf16", "line 5: endpoints[0].kwargs.dtyp: unknown key; did you mean dtype?"),
        (MLP + "    model: dlrm", "line 4: endpoints[0].model: given twice"),
        (MLP + "    batch_size: 0", "line 4: endpoints[0].batch_size: expected `int` >= 1"),
        (MLP + "    middlewares: [Other]", "line 4: endpoints[0].middlewares[0]: invalid enum value 'Other'; the only"),
        (MLP + "    name: a/b", "line 4: endpoints[0].name: a name is part of a URL"),
        (MLP + "    kwargs: {sequence_length: 3}", "line 4: endpoints[0].kwargs: mlp takes no sequence_length"),
        (MLP + "  - task: forward", "line 4: endpoints[1]: object missing required field `model`"),
        (MLP + "  - {task: forward, model: mlp, name: forward-0}", "line 4: endpoints[1].name: an earlier endpoint"),
        (MLP.replace("forward", "ner"), "line 2: endpoints[0].task: 'ner' is none of"),
        (MLP.replace("mlp", "zoo:opt"), "line 3: endpoints[0].model: kbench runs PyTorch models"),
        (MLP.replace("forward", "text_generation"), "line 3: endpoints[0].model: text_generation needs hf:"),
        (MLP.replace("forward", "image_classification"), "endpoints[0]: model: mlp takes no batch of RGB images"),
        (MLP.replace("    model", "\tmodel"), "line 3: not valid YAML"),
        ("endpoints: !!python/name:os.getcwd", "line 1: not valid YAML"),
        (MLP + "    name: 2027-13-45", "not valid YAML"),
        ("- a", "line 1: the top level: expected `object`"),
        ("# nothing", "is empty"),
    ],
)
def test_a_mistake_in_the_config_is_named_with_its_place(cli, content, message):
    Path("config.yaml").write_text(content)
    assert message in cli("serve --config_file config.yaml --port 0 --device cpu", status=2).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    example = ROOT / "examples/server.yaml"
    (tmp_path / "config.yaml").write_text(example.read_text(), encoding, newline="\r\n")
    assert read_config(tmp_path / "config.yaml") == read_config(example)
    assert [endpoint.name for endpoint in read_config(example).endpoints] == ["text_generation-0", "images", "mlp"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "host.invalid"])
def test_beyond_loopback_it_needs_a_key(cli, host):
    """The config file does not exist, so nothing could listen even if the check were gone."""
    assert "set KBENCH_API_KEY" in cli("serve --config-file none.yaml --host", host, status=2).err
    assert "--api-key is empty" in cli("serve --config-file none.yaml --host", host, "--api-key", " ", status=2).err


def test_a_port_in_use(cli):
    Path("config.yaml").write_text(MLP)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another" in cli("serve --config-file config.yaml --port", taken.getsockname()[1], status=1).err
