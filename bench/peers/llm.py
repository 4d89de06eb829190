"""What a load generator costs, and how far it misreads a server with known timing: kbench, guidellm and aiperf.

    python bench/peers/llm.py --guidellm VENV/bin/guidellm --aiperf VENV/bin/aiperf --tokenizer FOLDER

The peers are optional, and need a folder that holds any Hugging Face tokenizer. An error
is the client's mean less the mean of the server's own log. CPU and memory (summed PSS) cover all of a client's
processes. "Streaming" is from the first request to the last token.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import psutil

from kbench.tables import table

TOKENS = 100
QUIET = ("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
CPU_PERIOD_S, MEMORY_PERIOD_S = 0.1, 1


def kbench(options, url, folder):
    line = f"llm run --url {url} --engine openai --model m --concurrency {options.streams} "
    line += f"--total-requests {options.requests} --output-tokens {TOKENS} --json out.json"
    yield [sys.executable, "-m", "kbench", *line.split()]
    samples = json.loads((folder / "out.json").read_text())["results"][0]["samples"]
    yield samples["ttft_ms"], samples["tpot_ms"]


def guidellm(options, url, folder):
    line = f"run --backend kind=openai_http,target={url},model=m --profile kind=concurrent,streams={options.streams} "
    line += f"--constraint kind=max_requests,count={options.requests} --disable-progress "
    line += f"--data kind=synthetic_text,prompt_tokens=32,output_tokens={TOKENS}"
    yield [options.guidellm, *line.split(), "--tokenizer", f"kind=hf_auto,model={options.tokenizer}"]
    requests = json.loads((folder / "benchmarks.json").read_text())["benchmarks"][0]["requests"]["successful"]
    # What kbench calls time per output token, both peers call inter-token latency.
    yield [[request[name] for request in requests] for name in ("time_to_first_token_ms", "inter_token_latency_ms")]


def aiperf(options, url, folder):
    line = f"profile --model m --url {url} --endpoint-type chat --streaming --concurrency {options.streams} "
    line += f"--request-count {options.requests} --isl 32 --osl {TOKENS} --ui none --no-gpu-telemetry "
    line += "--no-server-metrics --request-timeout-seconds 20 --artifact-dir out"
    yield [options.aiperf, *line.split(), "--tokenizer", options.tokenizer]
    records = [json.loads(row)["metrics"] for row in (folder / "out/profile_export.jsonl").read_text().splitlines()]
    yield [[record[name]["value"] for record in records] for name in ("time_to_first_token", "inter_token_latency")]


def watch(command, folder):
    """Runs a client. Gives its launch time, its CPU seconds over time, and its peak memory in MB."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    variables |= dict.fromkeys(QUIET, "1")
    launch_s, next_memory_s, peak_bytes, cpu_by_process = time.monotonic(), 0, 0, {}
    cpu_curve = [(launch_s, 0)]
    with (folder / "log").open("wb") as log:
        client = psutil.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
    while not (ending := os.wait4(client.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.Error):
            family = [client, *client.children(recursive=True)]
            cpu_by_process |= {process.pid: sum(process.cpu_times()[:2]) for process in family}
            cpu_curve.append((time.monotonic(), sum(cpu_by_process.values())))
            if time.monotonic() > next_memory_s:
                next_memory_s = time.monotonic() + MEMORY_PERIOD_S
                peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in family))
        time.sleep(CPU_PERIOD_S)
    _, status, usage = ending
    if status:
        raise SystemExit(f"{command[0]} failed:\n{(folder / 'log').read_text()}")
    cpu_curve.append((time.monotonic(), max(cpu_curve[-1][1], usage.ru_utime + usage.ru_stime)))
    # Sampling misses a short peak; the kernel's figure for the largest single process does not.
    return launch_s, np.array(cpu_curve), max(peak_bytes, usage.ru_maxrss * 1024) / 1e6


def measure(client, options):
    serve = [sys.executable, Path(__file__).with_name("llm_server.py")]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
    ):
        steps = client(options, f"http://127.0.0.1:{int(server.stdout.readline())}", Path(folder))
        launch_s, cpu_curve, memory_mb = watch(next(steps), Path(folder))
        ttfts_ms, tpots_ms = next(steps)
        log = json.loads(server.communicate()[0])
    if not len(log) == len(ttfts_ms) == options.requests:
        raise SystemExit(f"{client.__name__} reported {len(ttfts_ms)} requests, and the server {len(log)}")
    first_s, last_s = min(entry["received_s"] for entry in log), max(entry["last_s"] for entry in log)
    thousands = sum(entry["tokens"] for entry in log) / 1000
    true_ttft_ms = mean(1e3 * (entry["first_s"] - entry["received_s"]) for entry in log)
    true_tpot_ms = mean(1e3 * (entry["last_s"] - entry["first_s"]) / (entry["tokens"] - 1) for entry in log)
    (streaming_cpu_s,) = np.diff(np.interp([first_s, last_s], *cpu_curve.T))
    return {
        "client": client.__name__,
        "CPU s per 1,000 tokens": f"{cpu_curve[-1, 1] / thousands:.3f}",
        "the same, streaming": f"{streaming_cpu_s / thousands:.3f}",
        "memory": f"{memory_mb:,.0f} MB",
        "first request": f"{first_s - launch_s:.2f} s",
        "TTFT error": f"{mean(ttfts_ms) - true_ttft_ms:+.2f} ms",
        "TPOT error": f"{mean(tpots_ms) / true_tpot_ms - 1:+.2%}",
        "tokens/s drawn": f"{1000 * thousands / (last_s - first_s):,.0f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--guidellm", "--aiperf", "--tokenizer"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--requests", type=int, default=640)
    options = parser.parse_args()
    peers = [peer for peer in (guidellm, aiperf) if getattr(options, peer.__name__)]
    if peers and not options.tokenizer:
        parser.error("the peers need --tokenizer")
    print(table([measure(client, options) for client in (kbench, *peers)], markdown=True))


if __name__ == "__main__":
    main()
