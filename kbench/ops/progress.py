"""The folder through which a worker reports to the process that started it. Imports no torch."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kbench.files import write_whole
from kbench.ops.job import OpsJob, PlannedRow
from kbench.results.files import read_results, write_results
from kbench.results.result import Result


@dataclass(frozen=True)
class WorkFolder:
    path: Path

    @property
    def heartbeat(self) -> str:
        """A socket that gets a datagram whenever a lineup starts."""
        return str(self.path / "beat")

    def write_job(self, job: OpsJob, first_lineup: int) -> None:
        write_whole(self.path / "job", pickle.dumps((job, first_lineup)))

    def job(self) -> tuple[OpsJob, int]:
        return pickle.loads((self.path / "job").read_bytes())

    def write_plan(self, rows: Sequence[PlannedRow]) -> None:
        write_whole(self.path / "plan", msgspec.json.encode(rows))

    def plan(self) -> list[PlannedRow] | None:
        file = self.path / "plan"
        return msgspec.json.decode(file.read_bytes(), type=list[PlannedRow]) if file.exists() else None

    def write_lineup(self, number: int, results: Sequence[Result]) -> None:
        write_results(self.path / f"{number}.json", results)

    def lineup(self, number: int) -> list[Result] | None:
        file = self.path / f"{number}.json"
        return read_results(file) if file.exists() else None

    def write_refusal(self, message: str) -> None:
        write_whole(self.path / "refusal", message.encode())

    def refusal(self) -> str | None:
        file = self.path / "refusal"
        return file.read_text() if file.exists() else None
