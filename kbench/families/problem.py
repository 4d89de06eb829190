"""One job, and the functions that claim to do it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from kbench.errors import BadInputError
from kbench.timing.settings import check_number


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What a benchmark's function returns for one point of its axes.

    inputs:  returns fresh random arguments each time that it is called
    reference:  gives the right answer, and the time that speedups are over
    candidates:  functions by name, which take the same arguments
    bytes, flops, backward_bytes, backward_flops:  the least that one call moves and computes
    tolerance:  the largest error allowed, relative to the output's scale; by default it follows from the type
    vary_inputs:  False if the candidates rely on more than the inputs' shapes, such as their sign or range
    is_convolution:  the roofline then uses the device's peak for convolutions, which may use TF32
    """

    inputs: Callable[[], Any]
    reference: Callable[..., Any]
    candidates: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    bytes: float | None = None
    flops: float | None = None
    backward_bytes: float | None = None
    backward_flops: float | None = None
    tolerance: float | None = None
    vary_inputs: bool = True
    is_convolution: bool = False

    def __post_init__(self) -> None:
        if not callable(self.inputs):
            raise BadInputError("inputs must be a function that returns fresh random arguments, not the arguments")
        if not isinstance(self.candidates, Mapping) or not all(isinstance(key, str) and key for key in self.candidates):
            raise BadInputError('candidates needs functions by name, such as {"fused": fused}')
        for name, fn in [("reference", self.reference), *self.candidates.items()]:
            if not callable(fn):
                raise BadInputError(f"{name}: cannot call a {type(fn).__name__}; pass the function, not its result")
        for name in ("bytes", "flops", "backward_bytes", "backward_flops", "tolerance"):
            check_number(name, getattr(self, name), Real, least=0)

    def draw(self) -> tuple[Any, ...]:
        arguments = self.inputs()
        return tuple(arguments) if isinstance(arguments, tuple | list) else (arguments,)
