"""How to run the pipeline benchmark. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

MAX_REQUESTS = 1_000_000
MAX_WORKERS = 256


@dataclass(frozen=True, kw_only=True)
class PipelineSettings:
    """docs/serving.md describes each option. What is left as None depends on the device."""

    num_iters: int = 100
    num_workers: int | None = None
    concurrency: int | None = None
    rate_per_s: float | None = None
    arrivals: str = "constant"
    all_at_once: bool = False
    warmup_ms: float = 200
    use_compile: bool = False
    device: str | None = None
    threads: int = 1
    trace: Path | None = None
