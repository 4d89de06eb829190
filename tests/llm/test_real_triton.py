"""Triton Inference Server itself, from the nvidia-pytriton wheel."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from pytest import approx

from tests.llm.fixtures import codes, undisturbed
from tests.llm.real_servers import environment, free_ports, serving

# By model: whether it is decoupled, its batch size, and its inputs beside text_input. "ensemble" has llmperf's.
MODELS = {
    "ensemble": (
        True,
        8,
        "max_tokens:UINT32 bad_words:STRING stop_words:STRING stream:BOOL beam_width:UINT32 top_k?:UINT32 "
        "temperature?:FP32 end_id?:UINT32",
    ),
    "counts": (True, 0, "max_tokens:INT64 return_num_output_tokens:BOOL"),
    "llm_api": (
        True,
        0,
        "streaming?:BOOL sampling_param_max_tokens?:INT32 sampling_param_top_k?:INT32 sampling_param_temperature?:FP32",
    ),
    "whole": (False, 0, "max_tokens:INT32"),
}
STUB = "triton_python_backend_stub"
STREAMING = pytest.mark.parametrize("protocol", ["generate-stream", "grpc"])
EVERY_PROTOCOL = pytest.mark.parametrize("protocol", ["generate", "generate-stream", "grpc"])


def write_model(folder, decoupled, batch_size, inputs):
    (folder / "1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("triton_backend.py"), folder / "1/model.py")
    tensors = [entry.split(":") for entry in f"text_input:STRING {inputs}".split()]
    (folder / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: {batch_size} model_transaction_policy {{ decoupled: {decoupled} }}\n'
        'output { name: "text_output" data_type: TYPE_STRING dims: -1 }\n'
        'output { name: "num_output_tokens" data_type: TYPE_UINT32 dims: -1 }\n'
        "instance_group { kind: KIND_CPU }\n"
        + "".join(
            f'input {{ name: "{name.rstrip("?")}" data_type: TYPE_{kind} dims: 1 optional: {"?" in name} }}\n'
            for name, kind in tensors
        )
    )


@contextlib.contextmanager
def start_triton(folder, models):
    venv = environment("triton")
    (packages,) = venv.glob("lib/python3.*/site-packages")
    home, version = packages / "pytriton/tritonserver", packages.parent.name.removeprefix("python")
    for name in models:
        write_model(folder / "models" / name, *MODELS[name])
    if not (home / "backends/python" / STUB).exists():
        shutil.copy(home / "python_backend_stubs" / version / STUB, home / "backends/python")
    http_port, grpc_port = free_ports(2)
    command = [home / "bin/tritonserver", "--model-repository", folder / "models"]
    command += ["--backend-directory", home / "backends", "--allow-metrics=false", "--exit-timeout-secs=3"]
    command += ["--http-address=127.0.0.1", "--http-port", http_port]
    command += ["--grpc-address=127.0.0.1", "--grpc-port", grpc_port]
    command += ["--backend-config", f"python,shm-region-prefix-name=kbench_test_{http_port}_"]
    ask_for_libraries = [venv / "bin/python", "-c", "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"]
    python_libraries = subprocess.check_output(ask_for_libraries, text=True).strip()
    variables = {
        "LD_LIBRARY_PATH": f"{python_libraries}:{packages / 'nvidia_pytriton.libs'}",
        "PYTHONPATH": str(packages),
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
    }
    with serving(command, variables, http_port, "/v2/health/ready", folder / "log"):
        yield SimpleNamespace(http=f"http://127.0.0.1:{http_port}", grpc=f"127.0.0.1:{grpc_port}")
    for left_behind in Path("/dev/shm").glob(f"kbench_test_{http_port}_*"):
        left_behind.unlink()


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with start_triton(tmp_path_factory.mktemp("triton"), MODELS) as addresses:
        yield addresses


@pytest.fixture
def ask(llm, triton, tmp_path):
    def run(protocol, line="", wish="please", status=0, server=triton):
        (tmp_path / "prompt.txt").write_text(f"Écris, {wish}")
        target = f"--engine triton --protocol {protocol} --url {server.grpc if protocol == 'grpc' else server.http}"
        defaults = "--prompt-file prompt.txt --total-requests 2 --output-tokens 10 --timeout-s 30"
        return undisturbed(lambda: llm(f"run {target} {defaults} {line}", status=status))

    return run


@STREAMING
def test_times_and_tokens(ask, protocol):
    result = ask(protocol, "--total-requests 3 --output-tokens 20")
    metrics = result.metrics
    assert (metrics["output_tokens"], result.method["token_source"], codes(result)) == (60, "chunks", set())
    assert min(result.samples["ttft_ms"]) >= 50 and min(result.samples["latency_ms"]) >= 240
    assert 7 < metrics["tpot_ms"] <= (metrics["latency_ms"] - 50) / 19


@STREAMING
def test_requests_are_truly_concurrent(ask, protocol):
    # The model answers none of them until all four have arrived.
    assert ask(protocol, "--concurrency 4 --total-requests 4", wish="meet").metrics["requests_ok"] == 4


@STREAMING
def test_a_model_that_counts_its_tokens(ask, protocol):
    result = ask(protocol, "--model counts --total-requests 1")
    assert (result.metrics["output_tokens"], result.method["token_source"], codes(result)) == (10, "server", set())
    assert result.metrics["tpot_ms"] == approx(sum(result.samples["chunk_gap_ms"]) / 8, abs=1e-3)


@STREAMING
def test_the_llm_api_backends_names_and_its_growing_text(ask, protocol, word_tokenizer):
    result = ask(protocol, "--model llm_api --ignore-eos")
    assert (result.metrics["output_tokens"], codes(result)) == (20, {"ignored_settings"})
    assert "ignore_eos" not in result.params
    assert ask(protocol, f"--model llm_api --tokenizer {word_tokenizer}").metrics["output_tokens"] == 20
    settings = "--model llm_api --top-k 7 --temperature 0.5"
    assert "top_k=7 temperature=0.5" in ask(protocol, settings, "tell", status=1).error


@EVERY_PROTOCOL
def test_a_model_that_does_not_stream(ask, protocol, word_tokenizer):
    result = ask(protocol, "--model whole")
    assert not {"ttft_ms", "tpot_ms", "output_tokens_per_s"} & set(result.metrics)
    assert (result.metrics["latency_ms"] >= 50, codes(result)) == (True, {"no_token_count"})
    assert ask(protocol, f"--model whole --tokenizer {word_tokenizer}").metrics["output_tokens"] == 20
    assert ask(protocol, "--model whole --output-tokens 1").metrics["ttft_ms"] >= 50


@EVERY_PROTOCOL
def test_an_unknown_model(ask, protocol):
    result = ask(protocol, "--model missing", status=1)
    assert (result.metrics["requests_ok"], result.metrics["requests_failed"]) == (0, 2)
    assert "unknown model: 'missing'" in result.error


@STREAMING
def test_an_error_in_the_stream(ask, protocol):
    assert "out of memory (server: 2)" in ask(protocol, wish="fail", status=1).error


def test_generate_on_a_model_that_streams_is_an_error_with_http_200(ask):
    assert ask("generate", status=1).metrics["requests_failed_server"] == 2


@STREAMING
def test_a_timeout(ask, protocol):
    assert ask(protocol, "--timeout-s 0.5 --concurrency 2", "dawdle", status=1).metrics["requests_failed_timeout"] == 2


@STREAMING
def test_settings_reach_the_model_or_get_a_warning(ask, protocol):
    assert "top_k=7 temperature=0.5" in ask(protocol, "--top-k 7 --temperature 0.5", "tell", status=1).error
    assert codes(ask(protocol, "--model counts --top-k 7")) == {"not_an_input"}


@pytest.mark.parametrize("setting", ["--top-k -1", '--extra-body {"end_id":1.5}', '--extra-body {"other":[1]}'])
def test_a_setting_that_grpc_cannot_carry(cli, triton, setting):
    assert "cannot take" in cli(f"llm run --engine triton --url grpc://{triton.grpc} {setting}", status=2).err


def test_a_grpc_port_given_as_http(llm, triton):
    assert llm(f"run --engine triton --url {triton.grpc} --total-requests 1", status=1).metrics["requests_ok"] == 0


def test_a_server_that_dies_in_mid_stream(ask, tmp_path):
    with start_triton(tmp_path, ["ensemble"]) as doomed:
        assert ask("grpc", "--total-requests 1", "die", status=1, server=doomed).metrics["requests_failed_cut"] == 1


@pytest.mark.parametrize(
    ("test", "protocol", "tokens"),
    [
        ("ttft --iterations 2", "generate-stream", 2),
        ("tpot --iterations 2 --output_tokens 5", "grpc", 10),
        ("rate_throughput --output_tokens 5 --qps 50 --total_requests 3", "generate-stream", 15),
        ("rate_sampled_throughput --dataset rows.json --qps 50 --total_requests 3", "generate-stream", 12),
        ("rate_sampled_output_throughput --dataset rows.json --qps 50 --total_requests 3", "grpc", 60),
    ],
)
def test_llmperfs_command_lines(llm, triton, tmp_path, test, protocol, tokens):
    (tmp_path / "rows.json").write_text('[{"prompt": "Hello", "output_len": 4}]')
    result = llm(f"{test} triton --model ensemble --http_server {triton.http} --grpc_server {triton.grpc}")
    assert (result.params["protocol"], result.metrics["output_tokens"]) == (protocol, tokens)


def test_a_preset_follows_the_one_address_given_and_the_model(llm, triton):
    quick = "--iterations 1 --output_tokens 1 triton"
    assert llm(f"ttft {quick} --grpc_server {triton.grpc}").params["protocol"] == "grpc"
    assert llm(f"tpot {quick} --http_server {triton.http}").params["protocol"] == "generate-stream"
    assert llm(f"ttft {quick} --http_server {triton.http} --model whole").params["protocol"] == "generate"
