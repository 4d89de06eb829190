"""Joins waiting requests into batches, and feeds them to a pipeline. It lives on the event loop."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from kbench.serving.pipeline import Pipeline, PipelineJob
from kbench.serving.tasks.task import Task, Work


class BatchShare(NamedTuple):
    """One request's outputs, with the times of its whole batch, since it waited for all of that."""

    outputs: Any
    stages_ms: dict[str, float]
    collate_ms: float


class Batcher:
    """Never delays a request to fill a batch. A batch is whatever is waiting when the pipeline has room."""

    def __init__(self, task: Task, pipeline: Pipeline, batch_size: int) -> None:
        self._task, self._pipeline, self._batch_size = task, pipeline, batch_size
        self._waiting: dict[Work, asyncio.Future[BatchShare]] = {}
        self._suspects: set[Work] = set()
        self._running = 0
        self._is_paused = False
        self._idle = asyncio.Event()
        self._idle.set()

    async def run(self, work: Work) -> BatchShare:
        future = self._waiting[work] = asyncio.get_running_loop().create_future()
        self._dispatch()
        try:
            return await future
        except asyncio.CancelledError:
            work.is_abandoned = True
            self._waiting.pop(work, None)
            raise
        finally:
            self._suspects.discard(work)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Inside, the pipeline is empty, and requests wait."""
        self._is_paused = True
        try:
            await self._idle.wait()
            yield
        finally:
            self._is_paused = False
            self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and self._running < self._pipeline.depth and not self._is_paused:
            batch = {work: self._waiting.pop(work) for work in self._next_batch()}
            start_ns = time.perf_counter_ns()
            try:
                inputs = self._task.collate(list(batch))
            except Exception as error:
                self._fail(batch, error)
                continue
            finish = functools.partial(self._finish, batch, (time.perf_counter_ns() - start_ns) / 1e6)
            self._running += 1
            self._idle.clear()
            self._pipeline.submit(PipelineJob(inputs, functools.partial(post_to, asyncio.get_running_loop(), finish)))

    def _next_batch(self) -> list[Work]:
        """The oldest request, and the later ones that fit beside it."""
        others = iter(self._waiting)
        batch = [first := next(others)]
        room = 0 if first in self._suspects else self._batch_size - first.rows
        while room > 0 and (work := next(others, None)):
            if work.batch_key == first.batch_key and work.rows <= room and work not in self._suspects:
                batch.append(work)
                room -= work.rows
        return batch

    def _finish(self, batch: dict[Work, asyncio.Future[BatchShare]], collate_ms: float, job: PipelineJob) -> None:
        self._running -= 1
        if not self._running:
            self._idle.set()
        try:
            parts = [] if job.error else self._task.split(job.value, list(batch))
        except Exception as error:
            job.error = error
        if job.error:
            self._fail(batch, job.error)
        else:
            for future, outputs in zip(batch.values(), parts, strict=True):
                if not future.done():
                    future.set_result(BatchShare(outputs, job.stages_ms, collate_ms))
        self._dispatch()

    def _fail(self, batch: dict[Work, asyncio.Future[BatchShare]], error: Exception) -> None:
        """One request may have broken the batch, so each gets a turn alone."""
        waiting = {work: future for work, future in batch.items() if not future.done()}
        again = {work: future for work, future in waiting.items() if len(batch) > 1 and work.can_run_again}
        self._suspects.update(again)
        self._waiting = again | self._waiting
        for work in waiting.keys() - again.keys():
            waiting[work].set_exception(error)


def post_to(loop: asyncio.AbstractEventLoop, callback: Any, value: Any) -> None:
    """Hand a call from a worker's thread to the event loop. It is dropped if the server has stopped."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, value)
