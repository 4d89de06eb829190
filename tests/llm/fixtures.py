"""Fixtures that tests/llm and tests/cli share."""

import json

import pytest

from kbench.results.files import decode_results
from tests.llm.scripted import ScriptedServer


@pytest.fixture
def server():
    pytest.importorskip("aiohttp")
    with ScriptedServer() as started:
        yield started


@pytest.fixture
def llm(cli):
    """Runs `kbench llm LINE`, and gives its last result."""
    pytest.importorskip("aiohttp")
    return lambda line, *more, status=0: decode_results(
        cli(f"llm {line}", *more, "--json", "-", status=status).out.encode(), "the output"
    )[-1]


@pytest.fixture
def ask(llm, server):
    """Runs `kbench llm run` against the scripted server, by default for one request."""

    def run(script=None, line="", *more, status=0):
        server.script = script or server.script
        defaults = f"--url {server.url} --model m --total-requests 1 --output-tokens 3 --timeout-s 30"
        earlier = len(server.requests)

        def afresh():
            del server.requests[earlier:]
            return llm(f"run {defaults} {line}", *more, status=status)

        return undisturbed(afresh)

    return run


def undisturbed(run):
    """On a busy machine kbench withholds the figures that a stall has moved. Then it is run again, as a user would."""
    for _ in range(5):
        result = run()
        if not result.method.withheld:
            break
    return result


@pytest.fixture
def word_tokenizer(tmp_path):
    """A token is a word."""
    pytest.importorskip("tokenizers")
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
    return tmp_path


def codes(result):
    """But for the warnings that a busy machine can raise."""
    return {notice.code for notice in result.warnings} - {"client_bottleneck", "late_sends", "bunched_chunks"}
