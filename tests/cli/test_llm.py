import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kbench.results.files import decode_results, read_results
from tests.llm.fixtures import ask, codes, llm, server
from tests.llm.scripted import DONE, delta, steady, usage

__all__ = ["ask", "llm", "server"]

ROOT = Path(__file__).parents[2]
KEY = "sk-0123456789abcdef"


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "prompt.txt").write_text("Say {hello}\n")
    (tmp_path / "rows.json").write_text('[{"prompt": "a", "output_len": 2}, {"prompt": "b", "output_len": 5}]')
    (tmp_path / "bare.json").write_text('["a"]')


def launch(server, line, *python_options):
    command = [sys.executable, *python_options, "-m", "kbench", "llm", "run", "--url", server.url, *line.split()]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def asked_tokens(server):
    return [request.body["max_tokens"] for request in server.requests]


def test_the_headline_command_needs_no_torch(server):
    line = "--engine openai --model m --concurrency 4 --total-requests 8 --output-tokens 10 --json -"
    process = launch(server, line, "-X", "importtime")
    out, err = process.communicate(timeout=60)
    (result,) = decode_results(out, "the output")
    assert (process.returncode, result.metrics["requests_ok"], result.metrics["output_tokens"]) == (0, 8, 80)
    imported = {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}
    assert "aiohttp" in imported and not imported & {"torch", "numba", "grpc"}


def test_the_text_says_what_ran_and_where_counts_came_from(cli, server):
    out = cli(f"llm run --url {server.url} --qps 200 --total-requests 3 --output-tokens 2").out
    assert out.startswith("llm-run  first, openai chat, 200 requests/s (constant), up to 2 tokens\n")
    assert "from the scheduled send" in out and "6 out, counted by the server; 30 in" in out


def test_markdown_keeps_a_models_name_as_text(cli, server):
    out = cli(f"llm run --url {server.url} --model <b>|x --total-requests 1 --max-ttft-ms 60000 --markdown").out
    assert r"\<b\>\|x" in out and "| time to first token " in out and "100% met every target" in out


def test_ttft(llm, server):
    result = llm(f"ttft --prompt_file prompt.txt --iterations 3 openai --api_base {server.url}/v1")
    assert asked_tokens(server) == [1] * 4  # one warms up
    assert all(request.prompt.endswith(" Say {hello}") for request in server.requests)
    assert (len(result.samples["ttft_ms"]), result.params["model"]) == (3, "first")


def test_tpot(llm, server):
    server.script = steady(gap_s=0.05)
    result = llm(f"tpot --prompt_file prompt.txt --iterations 2 --output_tokens 3 openai --api_base {server.url}/v1")
    assert (asked_tokens(server), len(result.samples["tpot_ms"])) == ([3] * 3, 2)


def test_rate_throughput_keeps_the_remainder_and_repeats(cli, server):
    test = "rate_throughput --prompt_file prompt.txt --qps 4 --t 0.04 --total_requests 5 --iterations 2"
    cli(f"llm {test} --output_tokens 2 openai --api_base {server.url}/v1 --json out.json")
    found = [(r.params["iteration"], r.params["qps"], r.metrics["output_tokens"]) for r in read_results("out.json")]
    assert found == [(1, 100, 10), (2, 100, 10)]
    assert len({request.prompt for request in server.requests}) == 10


def test_rate_sampled_throughput_goes_round_a_short_dataset(llm, server):
    result = llm(
        f"rate_sampled_throughput --dataset rows.json --qps 99 --total_requests 5 openai --api_base {server.url}"
    )
    assert sorted((r.prompt[-1], r.body["max_tokens"]) for r in server.requests) == [("a", 2)] * 3 + [("b", 5)] * 2
    assert result.metrics["output_tokens"] == 16


@pytest.mark.parametrize(("flags", "sampling"), [("", [1, None]), ("--temperature 0.5 --top_k 7", [0.5, 7])])
def test_rate_sampled_output_throughput_counts_what_was_produced(llm, server, flags, sampling):
    server.script = [delta("stop", content="a"), usage(1), DONE]
    test = f"rate_sampled_output_throughput --dataset rows.json --qps 99 --total_requests 2 {flags}"
    result = llm(f"{test} openai --api_base {server.url}/v1")
    assert (asked_tokens(server), result.metrics["output_tokens"], codes(result)) == ([2048] * 2, 2, set())
    assert [server.requests[0].body.get(name) for name in ("temperature", "top_k")] == sampling


def test_a_duration_lifts_the_default_number_of_requests(llm, server):
    result = llm(f"run --url {server.url} --qps 500 --duration 0.3 --output-tokens 1")
    assert (result.metrics["requests_ok"], result.method["stopped_by"]) == (150, "duration")


def test_the_streams_reported_are_the_streams_that_ran(llm, ask, server):
    result = llm(f"run --url {server.url} --concurrency 110 --output-tokens 1")
    assert (result.params["concurrency"], result.metrics["requests_ok"]) == (110, 110)
    assert ask(None, "--concurrency 64 --total-requests 3").params["concurrency"] == 3


def test_a_seed_names_a_case_only_where_it_is_used(ask):
    assert "seed" not in ask(None, "--seed 3").params | ask(None, "--seed 3 --qps 99").params
    assert ask(None, "--seed 3 --qps 99 --arrivals poisson").params["seed"] == 3


def test_exact_prompts(ask, server):
    ask(None, "--prompt-file prompt.txt --exact-prompts")
    assert server.requests[0].prompt == "Say {hello}"


def test_when_every_request_fails(cli, server):
    # This escape sets a terminal's title. click itself strips the commoner kind, which would hide a fault here.
    server.script = [404, b'{"error": {"message": "The model `x` does not exist.\\u001b]0;title\\u0007"}}']
    shown = cli(f"llm run --url {server.url} --model x --total-requests 3", status=1)
    assert "error: every request failed: HTTP 404: The model `x` does not exist." in shown.err
    assert "0 ok, 3 failed (http_404: 3)" in shown.out and "\x1b" not in shown.err


def test_a_server_that_lists_no_models(cli, server):
    server.pages.clear()
    assert "HTTP 404: Not Found); check the URL, or pass --model" in cli(f"llm run --url {server.url}", status=1).err


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("way", ["flag", "environment"])
def test_no_secret_address_or_path_is_printed_or_stored(cli, server, monkeypatch, tmp_path, status, way):
    def script(request):
        # The address comes before the point where kbench cuts a message, and the key lies across it.
        start = f"at {request.headers['host']} ".ljust(380, "x")
        message = f"{start} {request.headers['authorization']} is unknown"
        return [401, json.dumps({"error": message}).encode()] if status or request.number else steady()(request)

    server.script = script
    monkeypatch.setenv("KBENCH_API_KEY", KEY + "\n" if way == "environment" else "")
    line = f"--model /home/someone/llama --dataset {tmp_path}/rows.json --total-requests 2 --json out.json"
    flag = f"--api_key {KEY}" if way == "flag" else ""
    shown = cli(f"llm run --url {server.url} {line} {flag} --extra-body", '{"user": "someone"}', status=status)
    everything = shown.out + shown.err + Path("out.json").read_text()
    assert KEY not in cli("llm run --help").out
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert "HTTP 401" in shown.err
    assert not [text for text in (KEY[:3], "127.0.0.1", "someone", str(tmp_path)) if text in everything]


def test_openais_own_key_goes_to_no_other_server(ask, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    ask()
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("finished", [0, 3])
def test_ctrl_c_reports_what_finished(server, finished):
    stuck = threading.Event()

    def script(request):
        if request.number < finished:
            return steady()(request)
        stuck.set()
        return [100.0]

    server.script = script
    process = launch(server, "--total-requests 1000 --output-tokens 2 --json -")
    assert stuck.wait(60)
    os.kill(process.pid, signal.SIGINT)
    out, err = process.communicate(timeout=60)
    metrics = decode_results(out, "the output")[0].metrics
    assert (process.returncode, b"Traceback" in err) == (130, False)
    assert [metrics[f"requests_{kind}"] for kind in ("ok", "failed", "abandoned")] == [finished, 0, 1]


def test_a_client_that_is_held_up_says_so(server):
    def script(request):
        if request.number == 5:
            process.send_signal(signal.SIGSTOP)
            yield 1.0
            process.send_signal(signal.SIGCONT)
        yield from steady(0.02)(request)

    server.script = script
    process = launch(server, "--total-requests 10 --output-tokens 1 --json -")
    out, err = process.communicate(timeout=60)
    assert b"warning [client_bottleneck]" in err
    assert "requests_per_s" in decode_results(out, "the output")[0].method.withheld


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --url URL --qps 0", "--qps"),
        ("run --url URL --qps nan", "--qps"),
        ("run --url URL --model caf\udce9", "--model holds"),
        ("run --url URL --concurrency 1000000", "--concurrency"),
        ("run --url URL --arrivals poisson", "needs --qps"),
        ("run --url URL --protocol grpc", "the openai engine speaks chat, completions"),
        ("run --url URL/v1/completions --protocol chat", "the URL is one for completions"),
        ("run --url URL --dataset rows.json --prompt-file prompt.txt", "give one"),
        ("run --url URL --dataset missing.json", "--dataset: cannot read missing.json"),
        ("run --url URL --dataset bare.json", 'row 1 has no "output_len"'),
        ("run --url URL --exact-prompts", "needs --prompt-file"),
        ("run --url URL --extra-body [1]", "not a JSON object"),
        ('run --url URL --extra-body {"n":2}', "depends on n"),
        ("run --url URL --tokenizer .", "give a tokenizer.json"),
        ("run --url URL --api-key sk-“quoted”", "copy it again"),
        ("run --url URL --json .", "is a folder"),
        ("ttft vllm --api_base URL", "'openai', 'triton'"),
        ("ttft openai --api_base URL --http_server URL", "--http-server is for the triton engine"),
        ("tpot triton --http_server URL --protocol grpc", "needs --grpc-server"),
        ("rate_sampled_throughput openai --api_base URL", "--dataset"),
    ],
)
def test_mistakes_are_refused_before_any_request(cli, server, line, message):
    assert message in cli("llm " + line.replace("URL", server.url), status=2).err
    assert server.requests == []
