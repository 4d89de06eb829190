"""Starts real servers on loopback, from the environments that `make servers` installs."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_START_S = 180


def environment(name):
    folder = ROOT / f".venv-{name}-server"
    if not (folder / ".installed").exists():
        pytest.skip("the server is not installed; run: make servers")
    return folder


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def serving(command, variables, port, ready_route, log):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), env=inherited | variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline_s = time.monotonic() + _START_S
        while not _answers(port, ready_route):
            assert process.poll() is None and time.monotonic() < deadline_s, log.read_text()
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(port, route):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.request("GET", route)
        return connection.getresponse().status == 200
    return False
