"""Functions timed side by side with no reference. Those whose outputs plainly differ are not rivals."""

from collections.abc import Sequence

import torch

from kbench.families.check.distance import distance, is_exact
from kbench.families.check.values import Named, copy_of, named_leaves, readable, reseed
from kbench.families.family import Lineup
from kbench.results.result import Notice
from kbench.timing.case import Case
from kbench.timing.tracing import Timed

_PLAIN_ERROR = 0.25  # beyond any rounding, or any quantisation that is of use


class UncheckedLineup(Lineup):
    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        timed = super().measure(cases)
        if len(cases) > 1:
            _group([(case, entry) for case, entry in zip(cases, timed, strict=True) if not entry.result.error])
        return timed


def _group(rows: Sequence[tuple[Case, Timed]]) -> None:
    leaders: list[tuple[Case, Named]] = []
    groups = []
    for case, _ in rows:
        outputs = _outputs_of(case)
        agrees = [not _plainly_differs(outputs, theirs, leader) for leader, theirs in leaders]
        groups.append(agrees.index(True) if any(agrees) else len(leaders))
        if not any(agrees):
            leaders.append((case, outputs))
    if len(leaders) < 2:
        return
    names = ", ".join(leader.name for leader, _ in leaders)
    message = (
        f"the outputs of {names} plainly differ, so no speedup is taken between them; "
        "if they should agree, pass reference=NAME to see where they do not"
    )
    for group, (_, entry) in zip(groups, rows, strict=True):
        entry.result.method.output_group = group
        entry.result.warnings.append(Notice("outputs_differ", message))


def _outputs_of(case: Case) -> Named:
    """The tensors of one more call. Empty if it has none to compare."""
    if case.setup:
        case.setup()
    reseed()
    try:
        leaves = named_leaves(case.fn(*copy_of(case.inputs[0])), "output").values()
        tensors = [tensor for leaf in leaves if isinstance(tensor := readable(leaf, copies=True), torch.Tensor)]
    except Exception:  # the times stand without this comparison
        return {}
    return {str(place): tensor for place, tensor in enumerate(tensors)}


def _plainly_differs(own: Named, theirs: Named, leader: Case) -> bool:
    shared = own.keys() & theirs.keys()
    if any(own[place].numel() != theirs[place].numel() for place in shared):
        return True
    far = [place for place in shared if _is_far(own[place], theirs[place])]
    again = _outputs_of(leader) if far else {}
    # Values that are random, or that depend on earlier calls, differ from themselves too.
    return any(place in again and not _is_far(again[place], theirs[place]) for place in far)


def _is_far(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    if own.numel() != theirs.numel() or own.is_complex() != theirs.is_complex():
        return True
    own, theirs = (tensor.float() if is_exact(tensor) else tensor for tensor in (own, theirs))
    return distance(own.to(theirs.device).view(theirs.shape), theirs).typical > _PLAIN_ERROR
