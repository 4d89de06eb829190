"""Streams and events on threads. Work is queued and runs later, so a missing wait gives wrong outputs."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from kbench.serving import lanes
from kbench.timing.devices.cpu import Cpu
from kbench.torch_private import map_tensors


class SimulatedGpu(Cpu):
    runs_kernels_on_host = False
    has_streams = True

    def __init__(self, monkeypatch, copy_s=0.0):
        super().__init__()
        self.copy_s, self.is_broken = copy_s, False
        self.streams, self.log, self.recorded_on = [], [], []
        self._current = threading.local()
        monkeypatch.setattr(torch.cuda, "Stream", self._new_stream)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "stream", self._on_stream)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: self.recorded_on.append(stream))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(lanes, "copied", self._copied)

    def launch(self, kind, function, tensor, duration_s):
        """Returns at once, with a result that holds NaN until the work has run."""
        result, stream = torch.full_like(tensor, torch.nan), self._current.stream

        def work():
            start_s, value = time.perf_counter(), function(tensor)
            time.sleep(duration_s)
            result.copy_(value)
            self.log.append((kind, stream, start_s, time.perf_counter()))

        stream.submit(work)
        return result

    def utilisation_pct(self):
        return 40

    def synchronize(self):
        if self.is_broken:
            raise RuntimeError("device-side assert triggered")
        for stream in self.streams:
            stream.submit(int).result()

    def _new_stream(self, device):
        self.streams.append(Stream(1))
        return self.streams[-1]

    @contextlib.contextmanager
    def _on_stream(self, stream):
        self._current.stream = stream
        yield
        del self._current.stream

    def _copied(self, value, device):
        kind = "out" if device == "cpu" else "in"
        return map_tensors(lambda tensor: self.launch(kind, torch.clone, tensor, self.copy_s), value)


class Stream(ThreadPoolExecutor):
    def wait_event(self, event):
        self.submit(event.synchronize)


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        self.time_s = stream.submit(time.perf_counter)

    def synchronize(self):
        self.time_s.result()

    def elapsed_time(self, end):
        return (end.time_s.result(timeout=0) - self.time_s.result(timeout=0)) * 1e3  # CUDA too refuses to wait
