"""One served model: its task, its queue and its pipeline."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from kbench.models.choose import reporting_failure
from kbench.serving.batcher import Batcher
from kbench.serving.config import EndpointConfig
from kbench.serving.pipeline import Pipeline
from kbench.serving.schemas import HttpError, decode_body
from kbench.serving.tasks import load_task
from kbench.serving.tasks.task import Work
from kbench.serving.timings import with_queue
from kbench.timing.devices.device import Device

PRE_PROCESS, POST_PROCESS = "pre_process", "post_process"


@dataclass
class Served:
    reply: dict[str, Any]
    work: Work
    sent_ns: int
    done_ns: int
    times_ms: dict[str, float]


class Endpoint:
    def __init__(self, config: EndpointConfig, device: Device, num_workers: int, max_queue_size: int) -> None:
        self.config, self.name, self.max_queue_size = config, config.name or "", max_queue_size
        self.admitted = self.in_progress = 0
        with reporting_failure(f"loading {config.model}"):
            self.task = load_task(config, device)
        self.pipeline = Pipeline(self.task.predict, device, num_workers)
        self.batcher = Batcher(self.task, self.pipeline, config.batch_size)
        # Off the event loop, which must go on answering. Replies have their own thread, so that they never
        # wait behind new requests.
        self._preparing, self._replying = (
            ThreadPoolExecutor(1, f"{self.name} {stage}", torch.init_num_threads)
            for stage in (PRE_PROCESS, POST_PROCESS)
        )

    def start(self) -> None:
        with reporting_failure(f"running {self.config.model}"):
            self.pipeline.start(lambda: self.task.collate([self.task.example()]))

    def close(self) -> None:
        self.pipeline.close()
        self._preparing.shutdown(cancel_futures=True)
        self._replying.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        """Holds one place in the queue."""
        if self.in_progress >= self.max_queue_size:
            raise HttpError(503, f"the queue of {self.name} is full, with {self.max_queue_size:,} requests; try again")
        self.admitted += 1
        self.in_progress += 1
        try:
            yield
        finally:
            self.in_progress -= 1

    async def serve(self, request: Any) -> Served:
        """`request` is of the task's type, or JSON for one."""
        sent_ns = time.perf_counter_ns()
        work, pre_process_ms = await self.aside(self._prepare, request)
        outcome = await self.batcher.run(work)
        reply, post_process_ms = await _timed_on(self._replying, self.task.reply, work, outcome.outputs)
        done_ns = time.perf_counter_ns()
        stages_ms = {
            PRE_PROCESS: pre_process_ms + outcome.collate_ms,
            **outcome.stages_ms,
            POST_PROCESS: post_process_ms,
        }
        return Served(reply, work, sent_ns, done_ns, with_queue((done_ns - sent_ns) / 1e6, stages_ms))

    async def aside(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        """The result of `function` on the thread that prepares requests, and its milliseconds."""
        return await _timed_on(self._preparing, function, *arguments)

    def _prepare(self, request: Any) -> Work:
        return self.task.prepare(
            decode_body(request, self.task.request_type) if isinstance(request, bytes) else request
        )


async def _timed_on(thread: ThreadPoolExecutor, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    def timed() -> tuple[Any, float]:
        start_ns = time.perf_counter_ns()
        return function(*arguments), (time.perf_counter_ns() - start_ns) / 1e6

    return await asyncio.get_running_loop().run_in_executor(thread, timed)
