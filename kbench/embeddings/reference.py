"""The plain float64 lookup that every kernel is held against."""

import numpy as np
import torch

from kbench.embeddings.formats import TORCH_DTYPE_NAMES
from kbench.embeddings.requests import Request
from kbench.embeddings.spec import PRUNED, Lookup, TableSpec
from kbench.embeddings.tables import Tables

_SAMPLED_VALUES = 1 << 19  # rows decoded for one check, times their dimension
_FLOAT32_ROUNDINGS = 8  # beside those of the sum itself


def decode_rows(spec: TableSpec, rows: np.ndarray) -> np.ndarray:
    """Stored rows, as bytes, to float64 values."""
    row_format = spec.format
    if row_format.name in ("fp16", "fp32"):
        return rows.view(f"<f{row_format.bits // 8}").astype(np.float64)
    if row_format.name == "fp8":
        exponent, mantissa = np.divmod(rows.astype(np.int64) & 0x7F, 1 << row_format.mantissa_bits)
        significand = (exponent > 0) + mantissa / 2**row_format.mantissa_bits
        return np.where(rows & 0x80, -1, 1) * significand * 2.0 ** (np.maximum(exponent, 1) - row_format.exponent_bias)
    scale, bias = _scale_and_bias(rows)
    shifts = np.arange(0, 8, row_format.bits, dtype=np.uint8)
    codes = rows[:, row_format.header_bytes :, None] >> shifts & (2**row_format.bits - 1)
    return codes.reshape(len(rows), spec.dim) * scale + bias


def find_error(tables: Tables, lookup: Lookup, request: Request, output: object, seed: int = 0) -> str | None:
    """How `output` differs from the right one on a sample of each table's bags, or None if it does not."""
    request = request.to("cpu")
    table_count = len(tables.specs)
    batch_size = (len(request.offsets) - 1) // table_count
    shape = [batch_size if lookup.is_pooled else len(request.indices), lookup.output_columns(tables.specs)]
    dtype = getattr(torch, TORCH_DTYPE_NAMES[lookup.output_dtype])
    if not isinstance(output, torch.Tensor):
        return f"it returned {type(output).__name__}, not a tensor"
    if list(output.shape) != shape or output.dtype != dtype:
        return f"it returned {output.dtype} of shape {list(output.shape)}, not {dtype} of shape {shape}"

    random = np.random.default_rng(seed)
    first_column = 0
    for table, (spec, remapping) in enumerate(zip(tables.specs, tables.remappings, strict=True)):
        offsets = request.offsets.numpy()[table * batch_size : (table + 1) * batch_size + 1].astype(np.int64)
        bags = _sample_bags(np.diff(offsets), _SAMPLED_VALUES // table_count // spec.dim, random)
        lengths = offsets[bags + 1] - offsets[bags]
        positions = np.repeat(offsets[bags] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        rows, is_kept = _stored_rows(tables.rows(table), remapping, request.indices[positions])
        weights = is_kept * (
            1.0 if request.per_sample_weights is None else request.per_sample_weights.numpy()[positions]
        )
        places = bags if lookup.is_pooled else positions
        actual = output.detach()[torch.from_numpy(places), first_column : first_column + lookup.columns_of(spec)]
        first_column += spec.dim if lookup.is_pooled else 0
        if lookup.output_dtype == "int8":
            expected, tolerance = rows * is_kept[:, None], np.zeros(1)
        else:
            expected, tolerance = _pooled(
                spec, lookup, rows, weights, lengths if lookup.is_pooled else np.ones_like(positions)
            )
        got = actual.cpu().double().numpy()
        if len(wrong := np.argwhere(~(np.abs(got - expected) <= tolerance) & (got != expected))):
            place, column = wrong[0]
            return (
                f"in table {table}, output row {places[place]}, column {column} it gave "
                f"{got[place, column]:.6g}, and the float64 reference {expected[place, column]:.6g}"
            )
    return None


def _scale_and_bias(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    header = np.ascontiguousarray(rows[:, :4]).view("<f2").astype(np.float64)
    return header[:, :1], header[:, 1:]


def _sample_bags(lengths: np.ndarray, row_budget: int, random: np.random.Generator) -> np.ndarray:
    """Always the bags where kernels tend to go wrong: the first, the last, the longest and the shortest."""
    count = min(len(lengths), int(row_budget / max(1.0, lengths.mean())))
    edges = [0, len(lengths) - 1, int(lengths.argmax()), int(lengths.argmin())]
    return np.union1d(edges, random.choice(len(lengths), count, replace=False))


def _stored_rows(
    rows: torch.Tensor, remapping: torch.Tensor | None, indices: torch.Tensor
) -> tuple[np.ndarray, np.ndarray]:
    indices = indices.to(rows.device, torch.int64)
    if remapping is not None:
        indices = torch.where(indices == PRUNED, PRUNED, remapping[indices])
    return rows[indices].cpu().numpy(), (indices != PRUNED).cpu().numpy()


def _pooled(
    spec: TableSpec, lookup: Lookup, rows: np.ndarray, weights: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The right values, and how far float32 sums in any order, rounded to the output type, may stray."""
    values = decode_rows(spec, rows)
    magnitudes = np.abs(values) + (2 * np.abs(_scale_and_bias(rows)[1]) if spec.format.is_quantized else 0)
    sums, magnitude_sums = np.zeros((2, len(lengths), spec.dim))
    starts = (np.cumsum(lengths) - lengths)[lengths > 0]
    sums[lengths > 0] = np.add.reduceat(values * weights[:, None], starts)
    magnitude_sums[lengths > 0] = np.add.reduceat(magnitudes * np.abs(weights)[:, None], starts)
    divisor = np.maximum(lengths, 1)[:, None] if lookup.pooling == "mean" else 1
    expected = sums / divisor

    output = torch.finfo(getattr(torch, TORCH_DTYPE_NAMES[lookup.output_dtype]))
    summing = (np.sqrt(lengths)[:, None] + _FLOAT32_ROUNDINGS) * np.finfo(np.float32).eps * magnitude_sums / divisor
    tolerance = summing + output.eps * np.maximum(np.abs(expected), output.smallest_normal)
    return np.where(
        np.abs(expected) > output.max * (1 + output.eps / 4), np.copysign(np.inf, expected), expected
    ), tolerance
