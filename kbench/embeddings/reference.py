"""The plain float64 lookup that every kernel is held against."""

from collections.abc import Sequence

import numpy as np
import torch

from kbench.embeddings.formats import TORCH_DTYPE_NAMES
from kbench.embeddings.requests import Request
from kbench.embeddings.spec import PRUNED, Lookup, TableSpec
from kbench.embeddings.tables import Tables

_SAMPLED_VALUES = 1 << 19  # rows decoded for one check, times their dimension
_FLOAT32_ROUNDINGS = 8  # beside those of the sum itself
_FLOAT16 = np.finfo(np.float16)
_FLOAT32_HEADER_BYTES = 8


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


def find_error(
    tables: Tables,
    lookup: Lookup,
    request: Request,
    output: object,
    seed: int = 0,
    *,
    feature_tables: Sequence[int] | None = None,
    allows_fp16_rows: bool = True,
    allows_worst_sums: bool = False,
) -> str | None:
    """How `output` differs from the right one on a sample of each table's bags, or None if it does not.

    allows_fp16_rows:  an integer row's values may be rounded to float16 before the sum, as FBGEMM's are on a GPU
    allows_worst_sums:  all roundings of a sum may go one way, as they do if a bag repeats one row many times
    """
    request = request.to("cpu")
    feature_tables = feature_tables or range(len(tables.specs))
    specs, remappings, table_count = [tables.specs[t] for t in feature_tables], tables.remappings, len(feature_tables)
    batch_size = (len(request.offsets) - 1) // table_count
    shape = [batch_size if lookup.is_pooled else len(request.indices), lookup.output_columns(specs)]
    dtype = getattr(torch, TORCH_DTYPE_NAMES[lookup.output_dtype])
    if not isinstance(output, torch.Tensor):
        return f"it returned {type(output).__name__}, not a tensor"
    # On a GPU, FBGEMM quantises each int8 output row anew, and leaves room after it for a header from every table.
    requantised_shape = [shape[0], specs[0].dim + _FLOAT32_HEADER_BYTES * table_count]
    is_requantised = lookup.output_dtype == "int8" and list(output.shape) == requantised_shape
    if (list(output.shape) != shape and not is_requantised) or output.dtype != dtype:
        return f"it returned {output.dtype} of shape {list(output.shape)}, not {dtype} of shape {shape}"

    random = np.random.default_rng(seed)
    first_column = 0
    for feature, (table, spec) in enumerate(zip(feature_tables, specs, strict=True)):
        offsets = request.offsets.numpy()[feature * batch_size : (feature + 1) * batch_size + 1].astype(np.int64)
        bags = _sample_bags(np.diff(offsets), _SAMPLED_VALUES // table_count // spec.dim, random)
        lengths = offsets[bags + 1] - offsets[bags]
        positions = np.repeat(offsets[bags] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        rows, is_kept = _stored_rows(tables.rows(table), remappings[table], request.indices[positions])
        weights = is_kept * (
            1.0 if request.per_sample_weights is None else request.per_sample_weights.detach().numpy()[positions]
        )
        places = bags if lookup.is_pooled else positions
        columns = spec.dim + _FLOAT32_HEADER_BYTES if is_requantised else lookup.columns_of(spec)
        got = output.detach()[torch.from_numpy(places), first_column : first_column + columns].cpu().double().numpy()
        first_column += spec.dim if lookup.is_pooled else 0
        if is_requantised:
            got, expected = _decode_requantised(got.astype(np.uint8)), decode_rows(spec, rows) * is_kept[:, None]
            tolerance = _requantising_tolerance(expected)
        elif lookup.output_dtype == "int8":
            expected, tolerance = rows * is_kept[:, None], np.zeros(1)
        else:
            bag_lengths = lengths if lookup.is_pooled else np.ones_like(positions)
            roundings = _FLOAT32_ROUNDINGS + (bag_lengths if allows_worst_sums else np.sqrt(bag_lengths))
            expected, tolerance = _pooled(spec, lookup, rows, weights, bag_lengths, roundings, allows_fp16_rows)
        is_right = (np.abs(got - expected) <= tolerance) | (got == expected) | (np.isnan(got) & np.isnan(expected))
        if len(wrong := np.argwhere(~is_right)):
            place, column = wrong[0]
            return (
                f"in table {table}, output row {places[place]}, column {column} it gave "
                f"{got[place, column]:.6g}, and the float64 reference {expected[place, column]:.6g}"
            )
    return None


def _decode_requantised(rows: np.ndarray) -> np.ndarray:
    """Codes, and then a float32 scale and bias."""
    codes, header = np.split(rows, [-_FLOAT32_HEADER_BYTES], axis=1)
    scale, bias = np.split(np.ascontiguousarray(header).view("<f4").astype(np.float64), 2, axis=1)
    return codes * scale + bias


def _requantising_tolerance(values: np.ndarray) -> np.ndarray:
    """Half of one of the 255 steps across a row's values, which were rounded to float16 first."""
    largest = np.abs(values).max(axis=1, keepdims=True)
    return np.ptp(values, axis=1, keepdims=True) / 255 / 2 + float(_FLOAT16.eps) * (largest + _FLOAT16.smallest_normal)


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
    spec: TableSpec,
    lookup: Lookup,
    rows: np.ndarray,
    weights: np.ndarray,
    lengths: np.ndarray,
    roundings: np.ndarray,
    allows_fp16_rows: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The right values, and how far float32 sums in any order, rounded to the output type, may stray."""
    values = decode_rows(spec, rows)
    magnitudes = np.abs(values) + (2 * np.abs(_scale_and_bias(rows)[1]) if spec.format.is_quantized else 0)
    divisor = np.maximum(lengths, 1)[:, None] if lookup.pooling == "mean" else 1

    def pool(terms: np.ndarray, term_weights: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(lengths), spec.dim))
        starts = (np.cumsum(lengths) - lengths)[lengths > 0]
        sums[lengths > 0] = np.add.reduceat(terms * term_weights[:, None], starts)
        return sums / divisor

    expected = pool(values, weights)
    output = torch.finfo(getattr(torch, TORCH_DTYPE_NAMES[lookup.output_dtype]))
    summing = roundings[:, None] * np.finfo(np.float32).eps * pool(magnitudes, np.abs(weights))
    if allows_fp16_rows and spec.format.is_quantized:
        summing += float(_FLOAT16.eps) / 2 * pool(np.maximum(np.abs(values), _FLOAT16.smallest_normal), np.abs(weights))
    tolerance = summing + output.eps * np.maximum(np.abs(expected), output.smallest_normal)
    return np.where(
        np.abs(expected) > output.max * (1 + output.eps / 4), np.copysign(np.inf, expected), expected
    ), tolerance
