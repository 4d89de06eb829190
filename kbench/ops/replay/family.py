"""Times a trace's costliest operators on this device."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kbench.errors import describe
from kbench.families.family import Candidate, Declined, Family, Lineup, raising
from kbench.ops.random_tensor import RandomTensor, made
from kbench.ops.replay.rebuild import DEVICE, ListTypes, RebuiltCall, rebuild
from kbench.ops.replay.recorded import RecordedTensor, recorded_arguments
from kbench.results.result import Params, Result
from kbench.timing.case import Case
from kbench.timing.devices.device import Device
from kbench.timing.settings import Settings
from kbench.timing.tracing import NOT_RUN, Timed
from kbench.torch_private import leaves_of, schema_of, tensors_in
from kbench.trace.costs import cost_of
from kbench.trace.operators import OperatorGroup
from kbench.units import bytes_text

_COPIES = 3  # an operator needs room for its work, and one that overwrites an input for a backup


def params_of(group: OperatorGroup, settings: Settings) -> Params:
    return {"arguments": arguments_text(group), **settings.params()}


class _Row(Lineup):
    """Keeps what a trace of it needs."""

    timed: Timed | None = None

    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        [entry] = super().measure(cases)
        self.timed = Timed(entry.result, entry.warmup_unix_ns, entry.captured)
        return [self.timed]


class ReplayFamily(Family):
    """Hands each row over before the next one starts. One that cannot be rebuilt is declined, with the reason."""

    def __init__(
        self,
        groups: Sequence[OperatorGroup],
        list_types: ListTypes,
        device: Device,
        settings: Settings,
        hand_over: Callable[[Timed], None],
    ) -> None:
        self._groups, self._list_types, self._device, self._hand_over = groups, list_types, device, hand_over
        self._row_settings = settings.on(device.torch_device)
        super().__init__(replace(self._row_settings, trace=None))  # whoever gets the rows writes the trace

    def lineups(self) -> Iterator[Lineup]:
        with torch.no_grad():
            for group in self._groups:
                self._device.synchronize()  # raises if the last row left a GPU unusable
                self._row = _Row([self._candidate(group)], self._row_settings)
                yield self._row

    def lineup_done(self, results: Sequence[Result]) -> None:
        self._hand_over(self._row.timed or Timed(results[0], NOT_RUN, []))

    def _candidate(self, group: OperatorGroup) -> Candidate:
        params = params_of(group, self.settings)
        try:
            call = working_call(group, self._list_types, self._device)
        except Declined as reason:
            return Candidate(name=group.name, params=params, build=raising(reason))
        device, cost = self._device.torch_device, cost_of(group.name, group.args)

        def build() -> dict[str, Any]:
            return {
                "fn": _function_of(call, device),
                "inputs": [_inputs_of(call, device)],
                "may_overwrite_inputs": schema_of(call.operator).is_mutable,
                "bytes": cost and cost.bytes,
                "flops": (cost and cost.flops) or None,
            }

        description = f"assumes {', '.join(call.guesses)}" if call.guesses else ""
        return Candidate(name=group.name, params=params, description=description, build=build)


def working_call(group: OperatorGroup, list_types: ListTypes, device: Device) -> RebuiltCall:
    """One that has run on `device`. Raises Declined, with the reason, if there is none."""
    call = rebuild(group, list_types)
    _check_fits(call, device)
    try:
        _function_of(call, device.torch_device)(*_inputs_of(call, device.torch_device))
        device.synchronize()
    except Exception as error:  # torch raises many kinds for arguments that do not suit an operator
        raise Declined(f"it does not run on {device.torch_device}: {describe(error)[:200]}") from error
    return call


def _function_of(call: RebuiltCall, device: torch.device) -> Callable[..., Any]:
    """It takes the tensors alone."""
    names = list(call.tensors)
    others = {name: device if value is DEVICE else value for name, value in call.arguments.items() if name not in names}
    return lambda *tensors: call.operator(**dict(zip(names, tensors, strict=True)), **others)


def _inputs_of(call: RebuiltCall, device: torch.device) -> tuple[Any, ...]:
    return tuple(made(list(call.tensors.values()), device))


def _check_fits(call: RebuiltCall, device: Device) -> None:
    inputs: list[RandomTensor] = leaves_of(call.tensors)
    size_bytes = sum(tensor.stored_values * tensor.dtype.itemsize for tensor in inputs)
    with contextlib.suppress(Exception):  # not every operator can tell its output's shape without running
        outputs = _function_of(call, DEVICE)(*_inputs_of(call, DEVICE))
        size_bytes += sum(output.nbytes for output in tensors_in(outputs))
    if _COPIES * size_bytes > (free_bytes := device.free_memory_bytes()):
        raise Declined(f"its {bytes_text(size_bytes)} of tensors need more than the {bytes_text(free_bytes)} free here")


def likeliest_types(groups: Sequence[OperatorGroup]) -> ListTypes:
    """The types in a list of tensors are not recorded. Other tensors of the same shape, or else all, stand in."""
    by_shape: defaultdict[tuple[int, ...], Counter[torch.dtype]] = defaultdict(Counter)
    floats = Counter({torch.float32: 0})
    for group in groups:
        for tensor in _recorded_tensors(group):
            if tensor.dtype and tensor.shape:
                by_shape[tensor.shape][tensor.dtype] += group.calls
                floats[tensor.dtype] += group.calls if tensor.dtype.is_floating_point else 0
    return functools.cache(lambda shape: (by_shape.get(shape) or floats).most_common(1)[0][0])


def _recorded_tensors(group: OperatorGroup) -> list[RecordedTensor]:
    with contextlib.suppress(Declined):
        return [leaf for leaf in leaves_of(recorded_arguments(group.args)) if isinstance(leaf, RecordedTensor)]
    return []


def arguments_text(group: OperatorGroup) -> str:
    """All that was recorded, since it is what tells one case from another."""

    def text(value: Any) -> str:
        if isinstance(value, RecordedTensor):
            strides = f" strides {list(value.strides)}" if value.strides else ""
            return f"{str(value.dtype or '').removeprefix('torch.')}{list(value.shape)}{strides}"
        if isinstance(value, list | tuple):
            return f"({', '.join(map(text, value))})"
        return repr(value) if isinstance(value, int | float) else "_"

    with contextlib.suppress(Declined):
        return ", ".join(map(text, recorded_arguments(group.args)))
    return ""
