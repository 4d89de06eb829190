"""Against a pretend server whose true figures are known, a figure is either near the truth or left out."""

import random

import pytest
from pytest import approx

from kbench.compare.comparison import compare
from kbench.compare.gate import Gate, Outcome
from kbench.llm.exchange import Exchange
from tests.llm.simulated import Server, simulate


@pytest.mark.parametrize("seed", range(30))
def test_whatever_is_given_is_near_the_truth(seed):
    chance = random.Random(seed)
    streams, first_s = chance.choice([4, 16, 64]), chance.choice([0.1, 0.5, 2])
    load = chance.choice([{"concurrency": streams}, {"qps": 10 * streams}]) | {"total_requests": 2 * streams}
    truth = simulate(Server(first_s, gap_s=0.05), **load).metrics
    given = simulate(Server(first_s, gap_s=0.05, stall_s=chance.choice([1e-4, 1e-3, 5e-3])), **load).metrics
    names = {"ttft_ms", "ttft_p90_ms", "tpot_ms", "latency_ms", "output_tokens_per_s"} & set(given) & set(truth)
    assert {name: given[name] for name in names} == approx({name: truth[name] for name in names}, rel=0.2)


def test_delays_that_are_small_beside_a_figure_do_not_cost_it():
    result = simulate(Server(first_s=3, gap_s=0.01, stall_s=0.002), concurrency=32, total_requests=64)
    assert result.metrics["ttft_ms"] == approx(3000, rel=0.03)
    assert "tpot_ms" in result.method.withheld
    assert " tpot_ms, chunk_gap_ms" in result.warnings[0].message


def test_goodput_goes_with_the_time_that_it_rests_on():
    load = {"qps": 1000, "total_requests": 64}
    assert "goodput_per_s" in simulate(Server(stall_s=0.002), targets_ms={"ttft_ms": 60}, **load).method.withheld


def test_no_gate_passes_on_a_withheld_figure():
    load = {"concurrency": 32, "total_requests": 64}
    quiet, busy = (simulate(Server(first_s=3, stall_s=stall_s), **load) for stall_s in (0, 0.002))
    for base, new in ((quiet, busy), (busy, quiet)):
        decision = Gate(limit=0.5).decide(compare([base], [new]))
        assert decision.outcome is Outcome.UNDECIDED
        assert "lacks tpot_ms in some runs; kbench could not keep up" in decision.gaps[0]


def test_replies_that_were_each_read_at_once_name_the_time_per_token_that_they_lack():
    result = simulate(Server(first_s=0.001, gap_s=0, stall_s=0.01), concurrency=8, total_requests=16)
    assert "tpot_ms" in result.method.withheld


@pytest.mark.parametrize(
    ("chunks", "tokens", "first_tokens"),
    [
        (["Internationalisation", *[" one two three"] * 10], 31, 1),
        ([" one two three four"] * 10, 40, 4),
        ([" one" * 30, *[" two"] * 70], 100, 30),
        (["一二三四"] * 10, 40, 4),
        (["一二三四", *["五"] * 9], 11, 1),
    ],
)
def test_the_first_chunks_tokens_follow_from_its_length(chunks, tokens, first_tokens):
    reply = Exchange(due_s=0, asked_tokens=tokens, output_tokens=tokens)
    for time_s, text in enumerate(chunks):
        reply.add_chunk(time_s, text)
    assert reply.later_tokens == tokens - first_tokens
