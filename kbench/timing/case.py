"""What to measure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

from kbench.errors import BadInputError
from kbench.results.result import Params
from kbench.timing.settings import check_number

Arguments = tuple[Any, ...]


class Referee(Protocol):
    """Gives a case's timed calls new values, and checks what they return. None of its steps is timed."""

    cost_us: float  # roughly what it adds to each call

    def renew_inputs(self) -> None:
        """Put new values in every argument tuple."""

    def before_call(self, number: int, calls_left: int) -> bool:
        """Returns whether it wants the output of this call. `calls_left` in the block includes this one."""

    def after_call(self, output: Any, wall_us: float | None) -> None:
        """`wall_us` is None for a profiled call."""

    def after_untimed_calls(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    fn: Callable[..., Any]
    inputs: Sequence[Arguments] = ((),)
    setup: Callable[[], object] | None = None
    referee: Referee | None = None
    bytes: float | None = None
    flops: float | None = None
    params: Params = field(default_factory=dict)
    description: str = ""
    may_overwrite_inputs: bool = True  # False spares the copies that would find out

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise BadInputError(
                f"{self.name}: cannot call a {type(self.fn).__name__}; pass the function, not its result"
            )
        if self.setup is not None and not callable(self.setup):
            raise BadInputError("setup must be a function of no arguments")
        if not self.inputs or not all(isinstance(arguments, tuple) for arguments in self.inputs):
            raise BadInputError("inputs must be a list of argument tuples, such as [(a0, b0), (a1, b1)] or [(x,)]")
        check_number("bytes", self.bytes, Real, least=0)
        check_number("flops", self.flops, Real, least=0)
