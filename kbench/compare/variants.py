"""Sets the variants of a model, from one run, against each other."""

import re
from collections.abc import Sequence

import msgspec

from kbench.compare.kernel_diff import KernelChange, kernel_changes
from kbench.results.metrics import interval_name
from kbench.results.result import Kernel, Result
from kbench.results.speedup import speedup_interval_pct
from kbench.units import counted

_SIZES = ("batch_size", "sequence_length")
_MOST_CHANGES = 4
# Compiled code does the same work through other operators, as with addmm for linear.
_KINDS_OF_WORK = {
    "generated kernels": re.compile(r"inductor::.*|(graph_\d+_)?(cpp|triton)_.*"),
    "matrix products": re.compile(r"aten::(linear|matmul|mm|addmm|bmm|baddbmm)"),
    "convolutions": re.compile(r"aten::conv(\dd|olution|olution_backward)"),
    "attention": re.compile(r"aten::_?scaled_dot_product_\w+"),
}


def baseline_of(own: Result, results: Sequence[Result]) -> Result | None:
    """The first variant of its size. For that one, it is the first that differs in nothing but its batch size."""
    timed = [result for result in results if not result.error]
    of_its_size = [result for result in timed if is_same_size(result, own)]
    of_its_kind = _differing_only_in("batch_size", own, timed)
    return None if own.error else next((group[0] for group in (of_its_size, of_its_kind) if group[0] is not own), None)


def at_first_length(own: Result, results: Sequence[Result]) -> Result | None:
    """The first variant that differs in nothing but its length. Its work is other work, so there is no speedup."""
    alike = _differing_only_in("sequence_length", own, [result for result in results if not result.error])
    return None if own.error or alike[0] is own else alike[0]


def is_same_size(first: Result, second: Result) -> bool:
    return all(first.params.get(name) == second.params.get(name) for name in _SIZES)


def time_per_sample_us(result: Result, metric: str) -> float:
    batch_size = result.params.get("batch_size")
    return result.metrics[metric] / (batch_size if isinstance(batch_size, int) else 1)


def add_speedups(own: Result, baseline: Result) -> None:
    """Per sample. Wall time has its own, since what compiling or a larger batch saves is often outside kernels."""
    time_metric = own.time_metric if own.time_metric == baseline.time_metric else "wall_time_us"
    for name, metric in (("speedup", time_metric), ("wall_speedup", "wall_time_us")):
        own.metrics[name] = time_per_sample_us(baseline, metric) / time_per_sample_us(own, metric)
        if (interval_pct := speedup_interval_pct(own, baseline, metric)) is not None:
            own.metrics[interval_name(name)] = interval_pct


def explaining_changes(baseline: Result, own: Result, times_us: tuple[float, float]) -> list[KernelChange]:
    """The operators whose shares of `times_us` changed most, and then the other changes as one."""
    by_kind = baseline.params.get("compile") != own.params.get("compile")
    changes = kernel_changes([_by_operator(baseline, by_kind)], [_by_operator(own, by_kind)], times_us)
    if len(rest := changes[_MOST_CHANGES:]) < 2:
        return changes
    launches = sum(change.launches[0] for change in rest), sum(change.launches[1] for change in rest)
    time_us = sum(change.time_us[0] for change in rest), sum(change.time_us[1] for change in rest)
    return [*changes[:_MOST_CHANGES], KernelChange(counted(len(rest), "other"), launches, time_us)]


def _by_operator(result: Result, by_kind: bool) -> Result:
    """A GPU has other kernels for each type and size, but the operator that launches them stays."""

    def name_of(kernel: Kernel) -> str:
        name = kernel.operator or kernel.name
        return next((kind for kind, names in _KINDS_OF_WORK.items() if by_kind and names.fullmatch(name)), name)

    kernels = [Kernel(name_of(kernel), kernel.count, kernel.total_us) for kernel in result.kernels]
    return msgspec.structs.replace(result, kernels=kernels)


def _differing_only_in(size: str, own: Result, results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.params | {size: 0} == own.params | {size: 0}]
