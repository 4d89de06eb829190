"""Faults that people have reported in other load generators, one test each."""

import itertools

import pytest
from pytest import approx

from tests.llm.fixtures import codes
from tests.llm.scripted import DONE, delta, event, steady, usage
from tests.llm.simulated import Server, simulate


def test_the_wait_for_a_slot_is_part_of_latency():
    """github.com/vllm-project/vllm/issues/54101"""
    result = simulate(Server(), qps=10, concurrency=1, total_requests=5)  # each takes 150 ms, and is due every 100
    assert result.samples["send_delay_ms"] == approx([0, 50, 100, 150, 200], abs=1e-3)
    assert result.samples["ttft_ms"] == approx([50, 100, 150, 200, 250])
    assert result.samples["latency_ms"] == approx([150, 200, 250, 300, 350])
    assert [notice.code for notice in result.warnings] == ["late_sends"]


def test_slow_replies_do_not_delay_the_schedule():
    """github.com/triton-inference-server/server/issues/3113"""
    server = Server(first_s=lambda number: 5 if number % 2 else 0.01)
    simulate(server, qps=20, total_requests=50)
    assert server.sends_s == approx([number / 20 for number in range(50)], abs=1e-6)


def test_a_busy_client_gives_no_figure_that_it_distorts():
    """github.com/llm-d/llm-d-benchmark/issues/261"""
    busy = simulate(Server(stall_s=0.002), concurrency=32, total_requests=64)
    assert [notice.code for notice in busy.warnings] == ["client_bottleneck"]
    assert busy.metrics["loop_lag_p99_ms"] > 30
    assert not {"ttft_ms", "ttft_p90_ms", "tpot_ms", "latency_ms", "output_tokens_per_s"} & set(busy.metrics)
    assert simulate(Server(), concurrency=32, total_requests=64).warnings == []


@pytest.mark.parametrize("requests", [100, 1000])
def test_throughput_is_the_servers_at_any_length_of_run(requests):
    """github.com/vllm-project/guidellm/issues/470"""
    metrics = simulate(Server(), concurrency=50, total_requests=requests).metrics
    assert metrics["output_tokens_per_s"] == approx(50 * 11 / 0.15)
    assert metrics["requests_per_s"] == approx(50 / 0.15)


def test_a_character_split_across_reads(ask):
    """github.com/vllm-project/vllm/issues/38717"""
    whole = delta(content="語")
    middle = whole.index("語".encode()) + 1
    result = ask([whole[:middle], 0.03, whole[middle:], delta("stop"), DONE])
    assert result.metrics["output_tokens"] == 1
    assert result.metrics["ttft_ms"] >= 30


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_as_the_standard_allows_them(ask, newline):
    """github.com/sgl-project/genai-bench/issues/159"""
    stream = (
        b'\xef\xbb\xbfdata:{"choices":[{"delta":{"content":"a"}}]}\n\n'
        b": keep-alive\n\nretry: 10\n\n"
        b'event: message\nid: 7\ndata: {"choices":\ndata: [{"delta":{"content":"b"}}]}\n\n'
        b"data:[DONE]\n\n"
    )
    assert ask([stream.replace(b"\n", newline)]).metrics["output_tokens"] == 2


@pytest.mark.parametrize(
    "error",
    [
        event(error={"message": "out of memory", "code": 500}),
        event(error="out of memory"),
        event(object="error", message="out of memory"),
        b"event: error\ndata: out of memory\n\n",
        b'error: {"message": "out of memory"}\n\n',
    ],
)
def test_an_error_after_http_200_is_a_failure(ask, error):
    """github.com/vllm-project/vllm/pull/57519"""
    result = ask([delta(content="a"), error, DONE], status=1)
    assert result.metrics == {"requests_ok": 0, "requests_failed": 1, "requests_failed_server": 1}
    assert result.error == "every request failed: out of memory (server: 1)"


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_counts_as_tokens(ask, field):
    """github.com/vllm-project/guidellm/issues/737"""
    metrics = ask([delta(**{field: "hm"}), 0.3, delta(content="yes"), delta("stop"), DONE]).metrics
    assert metrics["output_tokens"] == 2
    assert metrics["first_answer_ms"] >= 300
    assert metrics["first_answer_ms"] - metrics["ttft_ms"] == approx(metrics["chunk_gap_ms"], abs=1e-3)
    assert metrics["chunk_gap_ms"] > 0


def test_the_servers_token_count_wins(ask, word_tokenizer):
    """github.com/kubernetes-sigs/inference-perf/issues/580"""
    result = ask([delta(content="one two"), delta("stop"), usage(7), DONE], f"--tokenizer {word_tokenizer}")
    assert (result.metrics["output_tokens"], result.method["token_source"]) == (7, "server")


def test_several_tokens_in_the_first_chunk(ask, word_tokenizer):
    """github.com/ai-dynamo/aiperf/pull/1279"""

    def tokens_after_the_first_chunk(first_usage, line=""):
        first = delta(content="a b c d", usage=first_usage)
        result = ask([first, 0.2, delta("length", content=" e f"), usage(6), DONE], f"--output-tokens 6 {line}")
        return round(result.metrics["chunk_gap_ms"] / result.metrics["tpot_ms"], 2), codes(result)

    assert tokens_after_the_first_chunk({"completion_tokens": 4}) == (2, set())
    assert tokens_after_the_first_chunk(None, f"--tokenizer {word_tokenizer}") == (2, set())
    assert tokens_after_the_first_chunk(None) == (2, {"several_tokens_a_chunk"})


@pytest.mark.parametrize("prompts", ["", "--prompt-file prompt.txt", "--dataset rows.jsonl"])
def test_no_run_warms_the_prefix_cache_for_the_next(ask, server, tmp_path, prompts):
    """github.com/vllm-project/vllm/issues/54227"""
    (tmp_path / "prompt.txt").write_text("Hello")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}')
    for _ in range(2):
        ask(steady(), f"--seed 1 --warmup-requests 2 --total-requests 5 {prompts}")
    assert len({request.prompt.split()[0] for request in server.requests}) == 14

    cached = ask([delta("length", content="a"), usage(3, prompt_tokens_details={"cached_tokens": 9}), DONE])
    assert (cached.metrics["cached_input_pct"], codes(cached)) == (90, {"prefix_cache"})


def test_requests_that_straddle_the_end_of_warmup():
    """github.com/vllm-project/guidellm/issues/1078"""
    # A request a second, each with tokens at 0.25, 0.75 ... 4.75 s: 10 tokens a second once the server has filled up.
    server = Server(first_s=0.25, gap_s=0.5)
    result = simulate(server, tokens=10, qps=1, warmup_s=5.5, duration_s=3)
    assert result.method["warmup_requests"] == 6
    assert len(result.samples["ttft_ms"]) == result.metrics["requests_ok"] == 3
    assert result.metrics["output_tokens_per_s"] == approx(10)
    assert result.metrics["requests_per_s"] == approx(1)


def test_warmup_hands_over_without_draining():
    """github.com/modelscope/evalscope/pull/1641"""
    server = Server(first_s=lambda number: 0.05 + 0.03 * number if number < 4 else 0.05)
    result = simulate(server, concurrency=4, warmup_requests=4, total_requests=12)
    assert server.in_flight_at_send[4:] == [3] * 12
    assert min(later - earlier for earlier, later in itertools.pairwise(server.sends_s[4:])) == approx(0.03)
    assert result.samples["ttft_ms"] == approx([50] * 12)


def test_an_event_of_any_length(ask):
    """github.com/vllm-project/vllm/pull/24373"""
    assert ask([delta(content="x" * 20_000_000), delta("stop"), usage(3), DONE]).metrics["requests_ok"] == 1
