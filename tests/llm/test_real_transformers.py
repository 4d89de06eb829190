"""`transformers serve` with a real model. It sends a role-only chunk at once, and no [DONE]."""

import pytest

from tests.llm.fixtures import undisturbed
from tests.llm.real_servers import environment, free_ports, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFLINE = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "DO_NOT_TRACK")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    venv, (port,) = environment("transformers"), free_ports(1)
    command = [venv / "bin/transformers", "serve", MODEL, "--host", "127.0.0.1", "--port", port]
    command += ["--device", "cpu", "--dtype", "float32"]
    variables = {**dict.fromkeys(OFFLINE, "1"), "OMP_NUM_THREADS": "1", "HF_HUB_CACHE": str(venv / "models")}
    with serving(command, variables, port, "/health", tmp_path_factory.mktemp("transformers") / "log"):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("protocol", ["chat", "completions"])
def test_a_run(llm, url, protocol):
    load = "--concurrency 2 --total-requests 2 --output-tokens 6 --temperature 0"
    result = llm(f"run --url {url} --model {MODEL} --protocol {protocol} {load}")
    assert (result.metrics["requests_ok"], result.method["token_source"]) == (2, "server")
    assert result.metrics["output_tokens"] == 12 and result.metrics["input_tokens"] > 64


def test_the_first_token_is_not_the_role_chunk(llm, url):
    line = f"tpot --iterations 2 --output_tokens 6 --prompt-words 100 --temperature 0 openai --api_base {url}/v1"
    result = undisturbed(lambda: llm(line))
    assert (result.params["model"], result.metrics["output_tokens"]) == (MODEL, 12)
    assert result.metrics["ttft_ms"] > result.metrics["tpot_ms"] > 1  # reading 100 words takes longer than one step


def test_a_model_that_stops_by_itself(llm, url, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "What is the capital of France?"}')
    test = "rate_sampled_output_throughput --dataset rows.jsonl --total_requests 1 --temperature 0 --exact-prompts"
    result = llm(f"{test} openai --api_base {url}/v1")
    assert 1 < result.metrics["output_tokens"] < 100


@pytest.mark.parametrize(
    ("line", "message"), [(f"--model {MODEL} --ignore-eos", "ignore_eos"), ("--model no/such-model", "no/such-model")]
)
def test_refusals_carry_the_servers_message(llm, url, line, message):
    assert message in llm(f"run --url {url} --total-requests 1 --output-tokens 2 {line}", status=1).error
