"""Rates each operator and shape against the device's peaks."""

import math
import re
from collections.abc import Sequence
from typing import Any

from kbench.results.diagnosis import RatedOperator
from kbench.trace.costs import Cost, cost_of
from kbench.trace.operands import ITEM_TYPES
from kbench.trace.operators import OperatorGroup
from kbench.trace.peaks import TF32, Peaks

# The arguments say float32 either way. Only the kernel's name shows that it rounded to TF32 for the tensor cores.
_USES_TF32 = re.compile(r"tf32|xf32|tensorop|tensor\d+x\d+|[sh]1688|nvjet|fmha_cutlass", re.IGNORECASE)
_ROWS_KEPT = 200


def rated_operators(groups: Sequence[OperatorGroup], peaks: Peaks) -> list[RatedOperator]:
    """Those with most time to be won first, then those that have no roof, and last, by name, those with no formula."""
    if not any(group.args for group in groups):
        return []
    rated: dict[tuple[Any, ...], RatedOperator] = {}
    unrated: dict[str, RatedOperator] = {}
    for group in groups:
        if cost := _cost(group):
            dtype = TF32 if cost.flops and _is_tf32(group, cost, peaks) else cost.dtype
            # Groups that differ only in a stride or a scalar, and cost the same, are one row.
            key = (group.name, _inputs_text(group), dtype, cost.flops, cost.bytes)
            metrics = {"flops": float(cost.flops), "bytes": float(cost.bytes)}
            row = rated.setdefault(key, RatedOperator(group.name, 0, 0, *key[1:3], metrics=metrics))
        else:
            row = unrated.setdefault(group.name, RatedOperator(group.name, 0, 0))
        row.count += group.calls
        row.total_us += group.total_us
    for row in rated.values():
        _add_rates(row, peaks)
    rows = sorted(rated.values(), key=lambda row: (-row.metrics.get("to_win_us", -1), -row.total_us))
    if rest := rows[_ROWS_KEPT:]:
        name = f"{len(rest):,} more shapes"
        rows[_ROWS_KEPT:] = [RatedOperator(name, sum(r.count for r in rest), sum(r.total_us for r in rest), "various")]
    return rows + sorted(unrated.values(), key=lambda row: -row.total_us)


def _cost(group: OperatorGroup) -> Cost | None:
    if not group.is_whole or group.copies_between_devices or not group.total_us:
        return None
    try:
        cost = cost_of(group.name, group.args, group.kernels_us)
        return cost if cost and cost.bytes > 0 and cost.flops >= 0 and math.isfinite(cost.flops + cost.bytes) else None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):  # not what torch records
        return None


def _is_tf32(group: OperatorGroup, cost: Cost, peaks: Peaks) -> bool:
    if cost.dtype != "float32" or TF32 not in (peaks.tflop_s or {}):
        return False
    beats_float32 = cost.flops * group.calls / group.total_us / 1e6 > (peaks.tflop_s or {})["float32"]
    return beats_float32 or any(map(_USES_TF32.search, group.kernels_us))


def _inputs_text(group: OperatorGroup) -> str:
    def text(shape: Any) -> str:
        return "[" + ", ".join(map(text, shape)) + "]" if isinstance(shape[0], list) else "x".join(map(str, shape))

    inputs = zip(group.args["Input Dims"], group.args["Input type"], strict=False)
    return ", ".join(text(shape) for shape, kind in inputs if shape and (kind in ITEM_TYPES or kind == "TensorList"))


def _add_rates(row: RatedOperator, peaks: Peaks) -> None:
    flops, size_bytes = row.metrics["flops"], row.metrics["bytes"]
    time_ns = 1e3 * row.total_us / row.count
    row.metrics["bandwidth_gb_s"] = size_bytes / time_ns
    if flops:
        row.metrics["gflop_s"] = flops / time_ns
    peak_gflop_s = peaks.gflop_s(row.dtype)
    if not peaks.bandwidth_gb_s or (flops and not peak_gflop_s):
        return
    memory_ns, compute_ns = size_bytes / peaks.bandwidth_gb_s, flops / peak_gflop_s if peak_gflop_s else 0
    row.metrics["peak_bandwidth_gb_s"] = peaks.bandwidth_gb_s
    if flops and peak_gflop_s:
        row.metrics["peak_gflop_s"] = peak_gflop_s
    floor_ns = max(memory_ns, compute_ns)
    # If an operator beats its floor, as it can from a cache, the floor is wrong for it, so no share is given.
    if floor_ns <= time_ns:
        row.limit = "compute" if compute_ns > memory_ns else "memory"
        row.metrics |= {"roofline_pct": 100 * floor_ns / time_ns, "to_win_us": (time_ns - floor_ns) * row.count / 1e3}
