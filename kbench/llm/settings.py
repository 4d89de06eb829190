"""What an LLM benchmark sends, where to, and how fast."""

from dataclasses import dataclass, field
from typing import Any

from kbench.llm.address import ServerAddress
from kbench.llm.prompts import Prompts

MAX_IN_FLIGHT = 20_000  # each request needs a connection, and a machine has about 28,000 ports for those


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """What every request asks for, beside its prompt and length."""

    model: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    ignore_eos: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict)

    def sampling(self) -> dict[str, Any]:
        """Only what was asked for: strict servers refuse a field that they do not know."""
        fields = {"temperature": self.temperature, "top_k": self.top_k, "ignore_eos": self.ignore_eos or None}
        return without_nulls(fields)


@dataclass(frozen=True, kw_only=True)
class Load:
    """With `qps`, requests follow a schedule and `concurrency` caps them. Without it, each reply starts the next."""

    concurrency: int | None = None
    qps: float | None = None
    arrivals: str = "constant"
    seed: int = 0
    total_requests: int | None = None
    duration_s: float | None = None
    warmup_requests: int = 0
    warmup_s: float = 0
    timeout_s: float = 600


@dataclass(frozen=True, kw_only=True)
class LlmSettings:
    name: str
    address: ServerAddress
    prompts: Prompts
    generation: GenerationSettings
    load: Load
    targets_ms: dict[str, float] = field(default_factory=dict)  # by metric: ttft_ms, tpot_ms or latency_ms
    tokenizer: str | None = None
    expects_full_length: bool = True  # whether replies that end early deserve a warning
    repeats: int = 1


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
