"""A real server on loopback, in this process, and a client for it."""

import contextlib
import http.client
import json
import threading
import time
from typing import Any, NamedTuple

from kbench.serving.config import read_config
from kbench.serving.server import http_server, listen, open_endpoints


class Reply(NamedTuple):
    status: int
    body: Any
    headers: Any


class Client:
    def __init__(self, port, endpoints=()):
        self.port, self.endpoints = port, {endpoint.name: endpoint for endpoint in endpoints}

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        return connection

    def __call__(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            content = response.read()
        if response.headers["content-type"].startswith("text/event-stream"):
            events = [event.removeprefix(b"data: ") for event in content.split(b"\n\n")[:-1]]
            return Reply(response.status, [e if e == b"[DONE]" else json.loads(e) for e in events], response.headers)
        return Reply(response.status, json.loads(content), response.headers)


def wait_until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.005)


@contextlib.contextmanager
def serving(folder, endpoints, api_key=None, device="cpu", **keys):
    path = folder / "config.yaml"
    path.write_text(json.dumps({"num_cores": 1, "endpoints": endpoints, **keys}))
    with listen("127.0.0.1", 0) as listener, open_endpoints(read_config(path), device) as opened:
        server = http_server(opened, api_key)
        thread = threading.Thread(target=server.run, args=[[listener]])
        client = Client(listener.getsockname()[1], opened)
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()
