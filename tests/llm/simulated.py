"""Runs against a pretend server on a pretend clock, where every figure has one exact right value."""

import asyncio
import contextlib
import selectors
from unittest import mock

from kbench.llm.address import parse_address
from kbench.llm.driver import LoadRun
from kbench.llm.exchange import RequestError
from kbench.llm.prompts import Prompts
from kbench.llm.settings import GenerationSettings, LlmSettings, Load
from kbench.llm.summary import summarise_run


class _Clock(selectors.DefaultSelector):
    time_s = 100.0

    def select(self, timeout=None):
        self.time_s += timeout + 1e-12
        return []


class Server:
    """`first_s` and `fails` may be functions of the request's number. Past `slots` requests, it queues."""

    model, protocol, notices, ignored = "m", "chat", (), ()
    cause, connect_s, retry_after_s = "server", 0, 0

    def __init__(self, first_s=0.05, gap_s=0.01, fails=lambda number: False, slots=10**6, stall_s=0):
        self.first_s = first_s if callable(first_s) else lambda number: first_s
        self.gap_s, self.fails, self.stall_s, self.slots = gap_s, fails, stall_s, asyncio.Semaphore(slots)
        self.clock, self.sends_s, self.in_flight, self.in_flight_at_send = _Clock(), [], 0, []

    async def generate(self, prompt, exchange):
        number = len(self.sends_s)
        if self.connect_s:
            await asyncio.sleep(self.connect_s)
        exchange.sent_s = self.clock.time_s
        self.sends_s.append(exchange.sent_s - _Clock.time_s)
        self.in_flight_at_send.append(self.in_flight)
        if self.fails(number):
            raise RequestError(self.cause, "no", self.retry_after_s)
        self.in_flight += 1
        async with self.slots:
            first_s, read_s = self.clock.time_s + self.first_s(number), 0
            for token in range(prompt.output_tokens):
                # The server keeps to its own pace, and one read takes all that has arrived.
                if (made_s := first_s + token * self.gap_s) > read_s:
                    await asyncio.sleep(made_s - self.clock.time_s)
                    read_s = self.clock.time_s
                self.clock.time_s += self.stall_s  # the client's own work
                exchange.add_chunk(read_s, "x")
        exchange.output_tokens = prompt.output_tokens
        self.in_flight -= 1


def simulate(server, tokens=11, targets_ms=None, interrupt_s=None, **load):
    settings = LlmSettings(
        name="llm",
        address=parse_address("nowhere.invalid", "openai"),
        prompts=Prompts(output_tokens=tokens),
        generation=GenerationSettings(),
        load=Load(**load),
        targets_ms=targets_ms or {},
    )

    def now_s():
        return server.clock.time_s

    with (
        contextlib.closing(asyncio.SelectorEventLoop(server.clock)) as loop,
        mock.patch("kbench.llm.driver.now_s", now_s),
        mock.patch("kbench.llm.lag.now_s", now_s),
        mock.patch("kbench.llm.lag.time", thread_time=lambda: 0),
        contextlib.suppress(TimeoutError),
    ):
        loop.time = now_s
        run = LoadRun(server, settings.load, settings.prompts)
        loop.run_until_complete(asyncio.wait_for(run.drive(), interrupt_s))
    return summarise_run(settings, run, None)
