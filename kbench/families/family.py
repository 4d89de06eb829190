"""What a kind of benchmark has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kbench.results.environment import Environment
from kbench.results.result import Notice, Params, Result
from kbench.timing.case import Case
from kbench.timing.session import Measured, run_cases
from kbench.timing.settings import Settings
from kbench.timing.tracing import Timed


class CandidateError(Exception):
    """A candidate is wrong or cannot run. Its row gets this message and no time, and the others are still timed."""


class Declined(Exception):
    """A candidate raises this for a shape or type that it does not support. That is no failure."""


def raising(error: Exception) -> Callable[..., Any]:
    """A function that fails when it is called, so that the failure lands in its row."""

    def fail(*_: Any) -> Any:
        raise error

    return fail


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One row of the table, before it has been built."""

    name: str
    params: Params = field(default_factory=dict)
    description: str = ""
    # Sets the candidate up and checks its output. Returns the rest of its Case: `fn`, `inputs`, `bytes` and so on.
    build: Callable[[], dict[str, Any]]
    # For one that the user did not ask for: given its failure, the warning that the other rows get instead of a row.
    if_left_out: Callable[[str], Notice] | None = None


@dataclass
class Lineup:
    """Candidates that do the same job, and are timed side by side. A subclass can add to the steps below."""

    candidates: Sequence[Candidate]
    settings: Settings
    environment: Environment | None = None  # for the rows of failed candidates

    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        measured = run_cases(cases, self.settings)
        for entry in measured:
            if not entry.result.error:
                self.annotate(entry)
        return measured

    def annotate(self, measured: Measured) -> None:
        """Add what only this family knows to `measured.result`."""


class Family(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def lineups(self) -> Iterable[Lineup]:
        """One for each point of the family's axes. A generator keeps only one point's tensors in memory at a time."""

    def lineup_done(self, results: Sequence[Result]) -> None:  # noqa: B027
        """Hears of each lineup's results before the next one starts."""

    def row_labels(self, results: Sequence[Result]) -> Sequence[str]:
        """What a trace calls each row, if the family's table has labels of its own."""
        return ()
