import email.utils
import socket
import time

import pytest
from pytest import approx

from tests.llm.fixtures import codes
from tests.llm.scripted import DONE, HANG_UP, SAY_NOTHING, delta, event, steady, usage

WORD = delta(content=" word")


def test_times_agree_with_the_servers_own_log(ask, server):
    launch_s = time.perf_counter()
    result = ask(steady(0.2, 0.1), "--concurrency 8 --total-requests 16 --output-tokens 5")
    whole_s, log = time.perf_counter() - launch_s, server.requests
    true_ttfts_ms = sorted(1e3 * (request.token_times_s[0] - request.received_s) for request in log)
    true_tpots_ms = sorted(1e3 * (request.token_times_s[-1] - request.token_times_s[0]) / 4 for request in log)
    served_s = max(request.token_times_s[-1] for request in log) - log[0].received_s
    assert true_ttfts_ms[7] <= result.metrics["ttft_ms"] < true_ttfts_ms[8] + 95  # short of the second token
    assert result.metrics["tpot_ms"] == approx(true_tpots_ms[8], rel=0.19)  # short of a miscount by one
    assert 80 / whole_s < result.metrics["output_tokens_per_s"] < 80 / served_s
    assert len({request.client_port for request in log}) == 8
    assert codes(result) == set()


def test_a_request_holds_only_what_was_asked_for(ask, server):
    ask()
    ask(None, "--temperature 0 --top-k 5 --ignore-eos --extra-body", '{"top_p": 0.5, "stream_options": null}')
    plain, tuned = (request.body for request in server.requests)
    assert set(plain) == {"model", "messages", "max_tokens", "stream", "stream_options"}
    assert (server.requests[0].path, plain["stream_options"]) == ("/v1/chat/completions", {"include_usage": True})
    assert "authorization" not in server.requests[0].headers
    assert set(plain) - set(tuned) == {"stream_options"}
    assert [tuned[name] for name in ("temperature", "top_k", "ignore_eos", "top_p")] == [0, 5, True, 0.5]


def test_completions_with_usage_on_the_last_choice(ask, server):
    last = event(choices=[{"text": "", "finish_reason": "length"}], usage={"completion_tokens": 3})
    result = ask([event(choices=[{"text": "a"}]), last], "--protocol completions")
    assert (server.requests[0].path, result.metrics["output_tokens"]) == ("/v1/completions", 3)
    assert "story" in server.requests[0].body["prompt"]


@pytest.mark.parametrize(
    "script",
    [
        [WORD, delta("stop")],
        [WORD, DONE],
        [WORD, b"data: [DONE]"],
        [WORD, DONE, 100.0],
        [WORD, DONE, HANG_UP],
        [WORD, b"data:\n\n", event(choices=None, error=None), delta("stop"), usage(0), DONE],
        [WORD, delta("stop"), usage(-1, prompt_tokens=-1), DONE],
        [delta(tool_calls=[{"function": {"name": "f"}}]), delta("tool_calls")],
    ],
)
def test_whole_streams(ask, script):
    result = ask(script)
    assert (result.metrics["output_tokens"], result.method["token_source"]) == (1, "chunks")
    assert codes(result) == {"tokens_from_chunks", "short_replies"}
    assert min(result.metrics.values()) >= 0


@pytest.mark.parametrize(
    ("script", "cause", "message"),
    [
        ([WORD, HANG_UP], "cut", "closed before"),
        ([WORD, delta("stop"), HANG_UP], "cut", "closed before"),
        ([WORD], "cut", "neither a finish reason"),
        ([200], "cut", "neither a finish reason"),
        ([WORD, WORD[:20]], "cut", "middle of an event"),
        *(([WORD, delta(reason), DONE], "server", f"'{reason}'") for reason in ("abort", "cancelled", "timeout")),
        ([b'{"error": {"message": "too long"}}'], "server", "too long"),
        ([b'{"choices": [{"message": {"content": "hi"}}]}'], "protocol", "no stream of events"),
        ([b"<html>Sign in</html>"], "protocol", "Sign in"),
        ([WORD, b"data: \xff{\n\n", DONE], "protocol", "unexpected reply"),
        ([WORD, usage(10**400), DONE], "protocol", "completion_tokens"),
        ([delta(role="assistant"), delta("stop"), usage(1), DONE], "empty", "no text"),
        ([404, b'{"error": {"message": "no model m"}}'], "http_404", "HTTP 404: no model m"),
        ([422, b'{"detail": "unexpected field"}'], "http_422", "HTTP 422: unexpected field"),
        ([503], "http_503", "Service Unavailable"),
        ([307], "http_307", "Redirect"),
    ],
)
def test_failures_have_a_cause_and_no_times(ask, script, cause, message):
    result = ask(script, "--total-requests 2", status=1)
    assert result.metrics == {"requests_ok": 0, "requests_failed": 2, f"requests_failed_{cause}": 2}
    assert message in result.error


@pytest.mark.parametrize("script", [[100.0], [WORD, 0.05] * 2000])
def test_a_timeout_covers_the_whole_request(ask, script):
    assert ask(script, "--timeout-s 0.2", status=1).metrics["requests_failed_timeout"] == 1


@pytest.mark.parametrize("target", ["--model m", "--engine triton", "--engine triton --protocol grpc"])
def test_a_server_that_is_not_listening(llm, target):
    with socket.socket() as held:  # bound, so that the port stays ours, but not listening
        held.bind(("127.0.0.1", 0))
        result = llm(f"run --url 127.0.0.1:{held.getsockname()[1]} {target} --total-requests 2", status=1)
    assert result.metrics["requests_failed_connection"] == 2
    assert "refused" in result.error and "127.0.0.1" not in result.error


def test_tls_to_a_plain_port(ask, server):
    assert "TLS failed" in ask(None, f"--url {server.url.replace('http', 'https')}", status=1).error


def test_chunks_of_many_words_are_not_counted_as_tokens(ask, word_tokenizer):
    script = [delta(content="one two"), 0.1, delta(content=" three four"), DONE]
    result = ask(script, "--output-tokens 4 --max-tpot-ms 1")
    assert not {"output_tokens", "output_tokens_per_s", "tpot_ms", "goodput_per_s"} & set(result.metrics)
    assert codes(result) == {"no_token_count", "no_goodput"}
    result = ask(script, f"--output-tokens 4 --tokenizer {word_tokenizer}/tokenizer.json")
    assert (result.metrics["output_tokens"], result.method["token_source"], codes(result)) == (4, "tokenizer", set())


def test_hidden_reasoning_tokens_were_made_before_the_first_chunk(ask):
    counts = usage(102, completion_tokens_details={"reasoning_tokens": 100})
    metrics = ask([WORD, 0.2, delta("stop", content="."), counts, DONE]).metrics
    assert metrics["tpot_ms"] == metrics["chunk_gap_ms"]


@pytest.mark.parametrize("has_running_counts", [False, True])
def test_a_late_finish_message_is_no_token_where_chunks_hold_several(ask, has_running_counts):
    counts = [{"completion_tokens": tokens} if has_running_counts else None for tokens in (4, 8)]
    first, second = (delta(content=" a b c d", usage=count) for count in counts)
    result = ask([first, 0.05, second, 0.2, delta("length"), usage(8), DONE], "--output-tokens 8")
    assert result.metrics["tpot_ms"] == approx(result.metrics["chunk_gap_ms"] / 4, abs=1e-3)


@pytest.mark.parametrize("words_per_chunk", [1, 25])
def test_counted_reasoning_that_comes_as_content_was_not_hidden(ask, words_per_chunk):
    pieces = [delta(content=" word" * words_per_chunk)] * (100 // words_per_chunk)
    counts = usage(100, completion_tokens_details={"reasoning_tokens": 90})
    result = ask([pieces[0], 0.05, *pieces[1:], counts, DONE], "--output-tokens 100")
    assert result.metrics["tpot_ms"] == approx(sum(result.samples["chunk_gap_ms"]) / (100 - words_per_chunk), abs=1e-3)


THOUGHTS = [
    [[{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}, {"type": "reference", "reference_ids": [1]}]}]],
    [[{"type": "thinking", "thinking": "hm"}]],
    [[{"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}]],
    ["<think>", "hm", "</th", "ink>", "\n\n"],
]


@pytest.mark.parametrize("thoughts", THOUGHTS)
@pytest.mark.parametrize("answer", ["yes", [{"type": "text", "text": "yes"}], ["yes"]])
def test_reasoning_within_content(ask, thoughts, answer):
    no_text = [delta(content=[]), delta(content=[{"type": "image_url", "image_url": {"url": "x"}}])]
    result = ask([*no_text, *(delta(content=part) for part in thoughts), 0.01, delta("stop", content=answer)])
    assert result.metrics["output_tokens"] == len(thoughts) + 1
    thinking_ms = result.metrics["first_answer_ms"] - result.metrics["ttft_ms"]
    assert thinking_ms == approx(sum(result.samples["chunk_gap_ms"]), abs=1e-2)


@pytest.mark.parametrize("load", ["", "--qps 2"])
def test_a_kept_connection_that_the_server_closed_costs_neither_a_request_nor_time(ask, server, load):
    def script(request):
        if request.number == 1:
            time.sleep(0.4)
            return [SAY_NOTHING]
        return [WORD, DONE]

    result = ask(script, f"--total-requests 2 {load}")
    assert (result.metrics["requests_ok"], result.metrics["requests_failed"], len(server.requests)) == (2, 0, 3)
    assert result.samples["send_delay_ms"][1] >= 400
    assert result.samples["ttft_ms"][1] <= result.metrics["duration_ms"] - 400 - (500 if load else 0)


def test_other_hang_ups_are_not_sent_again(ask, server, monkeypatch):
    assert ask([SAY_NOTHING], status=1).metrics["requests_failed_cut"] == len(server.requests) == 1
    monkeypatch.setattr("kbench.llm.engines.http._STALE_WITHIN_S", 0)  # so the server had been working on it
    result = ask(lambda request: [WORD, DONE] if request.number == 1 else [SAY_NOTHING], "--total-requests 2")
    assert (result.metrics["requests_failed_cut"], len(server.requests)) == (1, 3)


@pytest.mark.parametrize(("header", "least_s"), [("0.4", 0.4), ("soon", 0.05), ("-1", 0.05), ("date", 0.4)])
def test_retry_after(ask, server, header, least_s):
    def script(request):
        date = email.utils.formatdate(time.time() + 1.5, usegmt=True)
        server.reply_headers = {"Retry-After": date if header == "date" else header}
        return [429] if request.number == 1 else [WORD, DONE]

    result = ask(script, "--total-requests 2 --output-tokens 1")
    assert (result.metrics["requests_ok"], result.metrics["requests_failed_http_429"]) == (2, 1)
    assert server.requests[2].received_s - server.requests[1].received_s >= least_s
    assert codes(result) == {"failed_requests", "refused"}


def test_settings_that_the_replies_show_to_be_ignored(ask):
    result = ask([WORD, delta("stop"), usage(1), DONE], "--ignore-eos")
    assert "ignore_eos" not in result.params and codes(result) == {"ignored_settings", "short_replies"}
    assert not any("--ignore-eos" in notice.message for notice in result.warnings)
    assert ask([WORD, delta("length"), usage(1), DONE], "--ignore-eos").params["ignore_eos"]
    assert "long_replies" in codes(ask([*[WORD] * 9, usage(9), DONE]))
