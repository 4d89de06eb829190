"""Requests pass from a queue to a copy onto the device, to prediction threads, to a copy back."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.autograd.profiler import record_function

from kbench.errors import BadInputError, KbenchError, describe
from kbench.models.model import Inputs
from kbench.serving import lanes
from kbench.serving.lanes import Lane, Span, Step
from kbench.timing.devices.device import Device

COPY_IN, COMPUTE, COPY_OUT = "host_to_device", "compute", "device_to_host"
RANGE_PREFIX = "kbench "
_MAX_GPU_WORKERS = 30  # torch has 32 streams to give, and the copies take two
_CLOSE_TIMEOUT_S = 10


@dataclass(slots=True)
class PipelineJob:
    """One call of the model. `on_done` is called once, on one of the pipeline's threads, whatever happens."""

    value: Any  # the inputs, and in the end the outputs; on the host at both ends
    on_done: Callable[["PipelineJob"], object]
    sent_ns: int = field(default_factory=time.perf_counter_ns)
    done_ns: int = 0
    stages_ms: dict[str, float] = field(default_factory=dict)
    error: Exception | None = None
    spans: dict[str, Span] = field(default_factory=dict)

    @property
    def latency_ms(self) -> float:
        return (self.done_ns - self.sent_ns) / 1e6


def pipeline_depth(device: Device, num_workers: int) -> int:
    """The number of jobs that keeps every stage busy."""
    return num_workers + (2 if device.has_streams else 0)


class Pipeline:
    """On the CPU there is nothing to copy, so the workers serve the queue themselves."""

    def __init__(self, predict: Callable[..., Any], device: Device, num_workers: int) -> None:
        if device.has_streams and num_workers > _MAX_GPU_WORKERS:
            raise BadInputError(f"num_workers: a GPU has streams for at most {_MAX_GPU_WORKERS} workers")
        self.device, self.num_workers = device, num_workers
        self.depth = pipeline_depth(device, num_workers)
        self.names_ranges = False  # for a profiler
        self.is_healthy = True
        self._predict = predict
        self._is_closing = False
        self._threads: list[threading.Thread] = []
        self._waiting: queue.SimpleQueue[PipelineJob | None] = queue.SimpleQueue()
        self._ready = queue.SimpleQueue[PipelineJob | None]() if device.has_streams else self._waiting
        self._computed: queue.SimpleQueue[PipelineJob | None] = queue.SimpleQueue()
        self._room_on_device = threading.Semaphore(self.depth)
        self._lane_in, self._lane_out = lanes.new_lane(device), lanes.new_lane(device)

    def start(self, example: Callable[[], Inputs]) -> PipelineJob:
        """Warms each worker on what `example` makes, and returns the first of those jobs.

        They take turns, since compiling and autotuning are not safe while another thread runs the model.
        """
        self.device.synchronize()  # the weights were copied on the default stream, which no other stream waits for
        warmed: queue.SimpleQueue[PipelineJob] = queue.SimpleQueue()
        first = None
        for number in range(self.num_workers):
            self._spawn(f"worker {number}", self._work, lanes.new_lane(self.device), PipelineJob(example(), warmed.put))
            job = warmed.get()
            if job.error:
                raise job.error
            first = first or job
        if self.device.has_streams:
            self._spawn(COPY_IN, self._feed)
            self._spawn(COPY_OUT, self._collect)
        assert first
        return first

    def submit(self, job: PipelineJob) -> None:
        self._waiting.put(job)

    def close(self) -> None:
        """Jobs still on their way fail."""
        self._is_closing = True
        if any(thread.name == COPY_IN for thread in self._threads):
            self._waiting.put(None)
        else:
            self._dismiss_workers()
        deadline_s = time.monotonic() + _CLOSE_TIMEOUT_S
        for thread in self._threads:
            if thread.name == COPY_OUT:  # it ends last, after every worker has passed on its jobs
                self._computed.put(None)
            thread.join(max(0, deadline_s - time.monotonic()))

    def _dismiss_workers(self) -> None:
        for _ in range(self.num_workers):
            self._ready.put(None)

    def _spawn(self, name: str, loop: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            torch.init_num_threads()  # like grad mode, OpenMP's thread count is each thread's own
            with torch.no_grad():
                loop(*arguments)

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _feed(self) -> None:
        while job := self._waiting.get():
            self._room_on_device.acquire()
            self._copy_in(job)
            self._ready.put(job)
        self._dismiss_workers()

    def _work(self, lane: Lane, job: PipelineJob | None) -> None:
        assert job
        self._copy_in(job)
        self._compute(job, lane)
        self._finish(job)
        hand_over = self._computed.put if self.device.has_streams else self._finish
        while job := self._ready.get():
            self._compute(job, lane)
            hand_over(job)

    def _collect(self) -> None:
        while job := self._computed.get():
            self._finish(job)
            self._room_on_device.release()

    def _copy_in(self, job: PipelineJob) -> None:
        if self.device.has_streams:
            self._run(job, COPY_IN, self._lane_in, lambda v: lanes.copied(lanes.pinned(v), self.device.torch_device))

    def _compute(self, job: PipelineJob, lane: Lane) -> None:
        self._run(job, COMPUTE, lane, lambda inputs: self._predict(*inputs))

    def _finish(self, job: PipelineJob) -> None:
        if self.device.has_streams:
            self._run(job, COPY_OUT, self._lane_out, lambda outputs: lanes.copied(outputs, "cpu"))
        job.done_ns = time.perf_counter_ns()
        job.on_done(job)

    def _run(self, job: PipelineJob, stage: str, lane: Lane, step: Step) -> None:
        """One stage of a job, unless an earlier one failed. Raises nothing."""
        if self._is_closing:
            job.error = job.error or KbenchError("the pipeline was closed")
        if job.error:
            return
        try:
            with record_function(RANGE_PREFIX + stage) if self.names_ranges else contextlib.nullcontext():
                job.value, span = lane.run(step, job.value, next(reversed(job.spans.values()), None))
            job.spans[stage] = span
            # A worker that ran ahead of its stream would take jobs from idle ones, and delay their copies to the host.
            if stage != COPY_IN:
                span.wait()
            if stage == (COPY_OUT if self.device.has_streams else COMPUTE):
                job.stages_ms = {name: span.duration_ms() for name, span in job.spans.items()}
        except BaseException as error:  # even sys.exit() in a model must not leave a caller waiting
            job.value = None
            # A future refuses StopIteration, and would never finish.
            is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            job.error = cast(Exception, error) if is_plain else KbenchError(f"the model raised {describe(error)}")
            self._check_device()

    def _check_device(self) -> None:
        """Some GPU errors, such as a failed assertion in a kernel, last until the process ends."""
        try:
            self.device.synchronize()
        except RuntimeError:
            self.is_healthy = False
