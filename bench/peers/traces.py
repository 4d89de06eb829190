"""Reading traces: `kbench trace` beside json.load, and kbench's analysis beside key_averages().

python bench/peers/traces.py TRACE.json.gz    # the trace to repeat, up to 140 MB and 1.4 GB
"""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from processes import KBENCH, PYTHON, compare_commands


def write_repeated(source, path, copies):
    """Each copy comes later, with ids of its own."""
    document = json.loads(gzip.decompress(source.read_bytes()))
    events = document.pop("traceEvents")
    with path.open("w") as file:
        file.write(json.dumps(document)[:-1] + ', "traceEvents": [')
        for copy in range(copies):
            file.write("," * bool(copy) + json.dumps(events)[1:-1])
            for event in events:
                event["ts"] = round(event["ts"] + 5e6, 3)
                if "correlation" in event.get("args", {}):
                    event["args"]["correlation"] += 10**7
        file.write("]}")


def time_commands(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        for copies, rounds in ((16, 5), (160, 1)):
            write_repeated(source, path, copies)
            print(f"\n{path.stat().st_size / 1e6:,.0f} MB")
            load = f"{PYTHON} -c \"import json; json.load(open('{path}'))\""
            compare_commands({"json.load": load, "kbench trace": f"{KBENCH} trace {path}"}, rounds)


def time_analysis():
    import torch

    from kbench.timing.tally import Tally
    from kbench.trace.attribute import cpu_calls
    from kbench.trace.read import read_trace

    model = torch.nn.Sequential(*(layer for _ in range(500) for layer in (torch.nn.Linear(16, 16), torch.nn.ReLU())))
    ours_s, theirs_s = [], []
    for _ in range(5):
        with torch.no_grad(), torch.autograd.profiler.profile(use_kineto=True) as profiler:
            for _ in range(10):
                with torch.autograd.profiler.record_function("call"):
                    model(torch.ones(1, 16))
        with tempfile.TemporaryDirectory() as folder:
            start_s = time.perf_counter()
            profiler.export_chrome_trace(f"{folder}/t.json")
            trace = read_trace(f"{folder}/t.json")
            tally = Tally(wall_us=[0.0] * 10)
            tally.add_calls(cpu_calls(trace, [event for event in trace.host_ranges if event.name == "call"]))
            kernels = tally.kernels
            ours_s.append(time.perf_counter() - start_s)
        start_s = time.perf_counter()
        profiler.key_averages()
        theirs_s.append(time.perf_counter() - start_s)
    ours, theirs = median(ours_s), median(theirs_s)
    print(f"\n{sum(kernel.count for kernel in kernels) // 10:,} operators a call, {len(trace.host_ranges):,} events")
    print(f"export and analysis {ours * 1e3:.0f} ms, key_averages() {theirs * 1e3:,.0f} ms: {ours / theirs:.3f}x")


time_commands(Path(sys.argv[1]))
time_analysis()
