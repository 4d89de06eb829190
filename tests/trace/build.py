"""Constructed Kineto events."""

import json

from kbench.trace.read import parse_trace


def event(cat, name, ts, dur, tid=1, pid=100, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def annotation(name, ts, dur, tid=1):
    return event("user_annotation", name, ts, dur, tid)


def operator(name, ts, dur, tid=1):
    return event("cpu_op", name, ts, dur, tid)


def launch(correlation, ts, name="cudaLaunchKernel", tid=1, dur=1):
    return event("cuda_runtime", name, ts, dur, tid, correlation=correlation)


def kernel(correlation, ts, dur, name="k", cat="kernel", stream=7, device=0):
    return event(cat, name, ts, dur, stream, device, correlation=correlation, device=device, stream=stream)


def trace_of(*events):
    return parse_trace(json.dumps({"traceEvents": events}).encode(), "constructed")
