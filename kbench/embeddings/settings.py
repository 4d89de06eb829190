"""What an embedding command is asked to run. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbench.embeddings.workload import Workload
from kbench.timing.settings import Settings

if TYPE_CHECKING:
    from kbench.embeddings.requests import Request


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings:
    name: str
    workload: Workload
    timing: Settings
    backends: Sequence[str] = ()  # by default kbench, and FBGEMM or else torch
    more_backends: Sequence[str] = ()
    requests: "Sequence[Request] | None" = None  # replayed; by default they are drawn
    start_script: str | None = None
    end_script: str | None = None
