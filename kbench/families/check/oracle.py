"""The reference: what it does with its inputs, and what it gives for them."""

import math
from collections.abc import Callable

import torch

from kbench.errors import BadInputError
from kbench.families.check.distance import Distance, distance, is_exact, scale_of
from kbench.families.check.precise import InFloat64
from kbench.families.check.steps import Step
from kbench.families.check.tolerance import FEW_ELEMENTS, ErrorLimits, PreciseOutput
from kbench.families.check.values import (
    Named,
    copy_of,
    input_tensors,
    is_dense,
    is_identical,
    is_writable,
    private_random,
    readable,
    reseed,
    subclass_of,
)
from kbench.timing.case import Arguments
from kbench.torch_private import map_leaves, map_tensors, write_count

_SCALE_DRAWS = 4
_REDUCTION_RATIO = 16
_RUNS_TO_SEE_CHANCE = 8
_NUDGE_OF_16_BITS, _NUDGE_OF_WIDER = 0.25, 8  # in rounding steps; wide types gather error over their sums


class Oracle:
    def __init__(self, step: Step, draw: Callable[[], Arguments], check_room: Callable[[int], None]) -> None:
        """`check_room` gets the size of the outputs in bytes, as soon as it is known."""
        self._step = step
        arguments, seed = draw(), reseed()
        self._learn_habits(arguments, seed, check_room)
        first = self.outputs(arguments, seed, copies=True)
        tensors = {label: leaf for label, leaf in first.items() if isinstance(leaf, torch.Tensor)}
        if not tensors:
            raise BadInputError("the reference returns no numbers and overwrites no input, so nothing can be checked")
        if all(tensor.numel() and not is_exact(tensor) and tensor.isnan().all() for tensor in tensors.values()):
            raise BadInputError("the reference returns only NaN for these inputs, so nothing can be checked")
        self.random_labels = self._find_random(arguments, seed, first)
        largest_input = max((tensor.numel() for tensor in input_tensors(arguments).values()), default=0)
        self.is_reduction = all(_REDUCTION_RATIO * tensor.numel() <= largest_input for tensor in tensors.values())
        # One draw says little about the scale of a few values: a sum may land near zero.
        few = [label for label, tensor in tensors.items() if tensor.numel() <= FEW_ELEMENTS]
        del arguments, first, tensors
        more = [self._scales(draw(), few) for _ in range(_SCALE_DRAWS if few else 0)]
        self.least_scales = {label: sum(scales[label] for scales in more) / _SCALE_DRAWS for label in few}

    def outputs(self, arguments: Arguments, seed: int | None = None, copies: bool = False) -> Named:
        """With the inputs that the reference overwrites. `arguments` stay as they are."""
        used = copy_of(arguments) if self.overwritten else arguments
        reseed(seed)
        found = self._step.named(self._step.run(used)) | self.overwritten_in(used)
        return {label: readable(leaf, copies) for label, leaf in found.items()}

    def call(self, arguments: Arguments) -> None:
        """On the arguments themselves, keeping nothing."""
        self._step.named(self._step.run(arguments))

    def overwritten_in(self, arguments: Arguments) -> Named:
        tensors = input_tensors(arguments) if self.overwritten else {}
        return {label: tensors[label] for label in self.overwritten}

    def precise_outputs(self, arguments: Arguments, seed: int | None, labels: list[str]) -> dict[str, PreciseOutput]:
        """Empty if the reference cannot run in float64, or if that does not fit in memory."""
        seed, nudge_seed = reseed(seed), private_random.getrandbits(32)
        try:
            values = self._in_float64(arguments, seed, nudge_seed, direction=0)
            moves: dict[str, list[Distance]] = {label: [] for label in labels}
            for direction in (1, -1):  # a value on a threshold crosses it in one of the two
                nudged = self._in_float64(arguments, seed, nudge_seed, direction)
                for label in labels:
                    moves[label].append(distance(nudged[label], values[label], self.least_scales.get(label, 0.0)))
        except Exception:
            return {}
        return {label: PreciseOutput(values[label], moves[label]) for label in labels}

    def _in_float64(self, arguments: Arguments, seed: int, nudge_seed: int, direction: int) -> Named:
        mode = InFloat64()

        def nudged(tensor: torch.Tensor) -> torch.Tensor:
            wide = InFloat64().widened(tensor.detach())
            if direction and wide.dtype == torch.float64 and is_writable(wide):
                size = torch.finfo(tensor.dtype).eps * (_NUDGE_OF_16_BITS if tensor.itemsize <= 2 else _NUDGE_OF_WIDER)
                wide *= torch.randn_like(wide).mul_(direction * size).add_(1)
            return wide.requires_grad_(tensor.requires_grad)

        reseed(nudge_seed)
        used = map_tensors(nudged, copy_of(arguments))
        reseed(seed)
        with mode:
            returned = self._step.run(used)
        found = map_leaves(mode.widened, self._step.named(returned)) | self.overwritten_in(used)
        return {label: readable(leaf, copies=True) for label, leaf in found.items()}

    def _learn_habits(self, arguments: Arguments, seed: int, check_room: Callable[[int], None]) -> None:
        used = copy_of(arguments)
        before, after = input_tensors(arguments), input_tensors(used)
        counts = {label: write_count(tensor) for label, tensor in after.items()}
        reseed(seed)
        outputs = self._step.named(self._step.run(used))
        tensors = [leaf for leaf in outputs.values() if isinstance(leaf, torch.Tensor) and is_dense(leaf)]
        check_room(sum(tensor.nbytes for tensor in tensors))
        self.overwritten = [
            label
            for label, tensor in after.items()
            if write_count(tensor) != counts[label] or not is_identical(tensor, before[label])
        ]
        self.subclasses = {label: subclass_of(leaf) for label, leaf in outputs.items()}
        self.views = views_of_inputs(outputs, used)

    def _find_random(self, arguments: Arguments, seed: int, first: Named) -> list[str]:
        if changed := differing(self.outputs(arguments, seed), first):
            raise BadInputError(
                f"the reference's {changed[0]} changes between calls with the same inputs and seed, so nothing "
                "can be checked against it; pass any state that it keeps among the inputs"
            )
        is_small = any(isinstance(leaf, torch.Tensor) and leaf.numel() <= FEW_ELEMENTS for leaf in first.values())
        runs = range(_RUNS_TO_SEE_CHANCE if is_small else 1)
        return sorted({label for _ in runs for label in differing(self.outputs(arguments), first)})

    def _scales(self, arguments: Arguments, labels: list[str]) -> dict[str, float]:
        outputs = self.outputs(arguments)
        return {label: scale_of(outputs[label]) for label in labels}


def differing(actual: Named, expected: Named) -> list[str]:
    """The outputs that are further apart than their type's rounding explains."""
    return [label for label, wanted in expected.items() if not _is_close(actual.get(label), wanted)]


def _is_close(actual: object, expected: object) -> bool:
    if not isinstance(expected, torch.Tensor):
        return True
    if not isinstance(actual, torch.Tensor) or actual.shape != expected.shape:
        return False
    found = distance(actual, expected)
    # Atomic adds land in any order, so single elements of a right output can stray.
    return ErrorLimits(math.inf, ErrorLimits.of_type(expected).worst).allow(found)


def views_of_inputs(outputs: Named, arguments: Arguments) -> set[str]:
    """The outputs that share their memory with an input. Gradients may: autograd passes them on as they are."""
    addresses = {_address(tensor) for tensor in input_tensors(arguments).values()} - {0}
    return {label for label, leaf in outputs.items() if label.startswith("output") and _address(leaf) in addresses}


def _address(leaf: object) -> int:
    has_memory = isinstance(leaf, torch.Tensor) and is_dense(leaf) and not subclass_of(leaf)
    return leaf.untyped_storage().data_ptr() if has_memory else 0  # type: ignore[attr-defined]
