"""10,000 requests from 64 clients against `kbench serve`, some dropping in mid-stream. Every reply is checked.

The language model is a tiny GPT-2 with random weights, so that the server's own work is most of the load.
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

sys.path.append(str(Path(__file__).parents[2]))
from kbench.results.statistics import median
from tests.serving import models

REQUESTS, CLIENTS, PROMPTS, NEW_TOKENS, DROPPED_TOKENS = 10_000, 64, 400, 8, 64
COMPLETIONS = "/v1/completions"


async def streamed(session, prompt, expected, drops):
    body = {"prompt": prompt, "temperature": 0, "stream": True, "max_tokens": NEW_TOKENS}
    body |= {"max_tokens": DROPPED_TOKENS, "ignore_eos": True} if drops else {}
    text = ""
    async with session.post(COMPLETIONS, json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                return "right" if text == expected else "wrong"
            if line.startswith(b"data: "):
                text += json.loads(line[6:])["choices"][0]["text"]
                if drops:
                    response.close()
                    return "dropped by the client"
    return "lost"


async def one_request(session, number, texts):
    draw = random.Random(number)
    kind, (prompt, expected) = draw.random(), draw.choice(texts)
    if kind < 0.6:
        return await streamed(session, prompt, expected, drops=kind < 0.1)
    if kind < 0.8:
        path, body = "/v2/models/text/infer", {"prompt": prompt, "max_new_tokens": NEW_TOKENS}
    else:
        path, body = "/v2/models/doubler/infer", {"inputs": [[[0, number]]]}
    async with session.post(path, json=body, raise_for_status=True) as response:
        reply = await response.json()
    is_right = reply["generations"][0]["text"] == expected if kind < 0.8 else reply["outputs"] == [[[0, 2 * number]]]
    return "right" if is_right else "wrong"


async def soak(session, server, texts):
    outcomes, memory_mb, numbers = Counter(), [], iter(range(REQUESTS))

    async def client():
        for number in numbers:
            try:
                outcome = await one_request(session, number, texts)
            except (aiohttp.ClientError, TimeoutError):
                outcome = "lost"
            outcomes[outcome] += 1
            if outcomes.total() % 1000 == 0:
                memory_mb.append(server.memory_info().rss / 1e6)

    start_s = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    print(f"{REQUESTS:,} requests from {CLIENTS} clients in {time.perf_counter() - start_s:.1f} s")
    print(", ".join(f"{outcomes[name]:,} {name}" for name in ("right", "dropped by the client", "wrong", "lost")))
    print("server memory after each 1,000, in MB:", " ".join(f"{mb:.1f}" for mb in memory_mb))
    await asyncio.sleep(0.5)
    facts = [await (await session.get(f"/v2/models/{name}")).json() for name in ("text", "doubler")]
    admitted, left = (sum(own[key] for own in facts) for key in ("requests", "requests_in_progress"))
    print(f"the server counted {admitted:,} requests, with {left} still in progress")
    return not (outcomes["wrong"] or outcomes["lost"] or left) and admitted == REQUESTS


async def health_during_a_benchmark(session):
    options = {"seconds_to_run": 3, "warmup_time": 0.5, "num_streams": 8}
    running = asyncio.ensure_future(session.post("/v2/models/text/benchmark?format=kbench", json=options))
    times_ms = []
    while not running.done():
        start_s = time.perf_counter()
        await (await session.get("/v2/health/live", raise_for_status=True)).read()
        times_ms.append((time.perf_counter() - start_s) * 1e3)
        await asyncio.sleep(0.01)
    running.result().raise_for_status()
    print(f"health checks during a benchmark: median {median(times_ms):.1f} ms, longest {max(times_ms):.0f} ms")


async def drive(url, server, texts):
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(60)) as session:
        held = await soak(session, server, texts)
        await health_during_a_benchmark(session)
    return held


def main():
    with tempfile.TemporaryDirectory() as folder:
        models.save_tiny_language_model(folder)
        prompts = [f"{number} " * (1 + number % 7) for number in range(PROMPTS)]
        texts = list(zip(prompts, models.greedy_texts(folder, prompts, NEW_TOKENS), strict=True))
        print(f"{PROMPTS} prompts, with {len({text for _, text in texts})} different replies")
        endpoints = [
            {"task": "text_generation", "model": f"hf:{folder}", "name": "text", "batch_size": 16},
            {"task": "forward", "model": f"{models.__file__}:doubler", "name": "doubler", "batch_size": 16},
        ]
        config = Path(folder, "server.yaml")
        config.write_text(json.dumps({"num_cores": 2, "num_workers": 2, "endpoints": endpoints}))
        line = [sys.executable, "-m", "kbench", "serve", "--config-file", config, "--port", "0"]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
            try:
                held = asyncio.run(drive(server.stdout.readline().split()[-1], psutil.Process(server.pid), texts))
            finally:
                server.terminate()
    sys.exit(0 if held else "requests were lost or mixed up")


if __name__ == "__main__":
    main()
