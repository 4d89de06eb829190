"""The plain float64 training step that every backward kernel is held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from kbench.embeddings.requests import Request
from kbench.embeddings.spec import Lookup
from kbench.embeddings.training.optimizer import Optimizer
from kbench.embeddings.training.rounding import RoundingTally

States = Sequence[Sequence[torch.Tensor]]  # for each table, a list of one tensor, or of none with SGD

_SAMPLED_VALUES = 1 << 20  # rows followed through one step, times their dimension
_LEAST_SAMPLED_ROWS = 16
_FLOAT32_ROUNDINGS = 8  # beside those of a sum
_EPS = float(np.finfo(np.float32).eps)
_TINY = float(np.finfo(np.float32).smallest_normal)


class _Expected(NamedTuple):
    """The right values at some `places` of a tensor's first axis, and how far float32 arithmetic may stray."""

    places: np.ndarray
    values: np.ndarray
    tolerance: np.ndarray

    def find_error(self, tensor: torch.Tensor, place_name: str) -> str | None:
        got = _gathered(tensor, self.places).reshape(self.values.shape)
        with np.errstate(invalid="ignore"):
            is_close = np.abs(got - self.values) <= self.tolerance
        is_right = is_close | (got == self.values) | (np.isnan(got) & np.isnan(self.values))
        if is_right.all():
            return None
        place, column = np.argwhere(~is_right)[0]
        where = f"{place_name} {self.places[place]}" + (f", column {column}" if len(got[place]) > 1 else "")
        return f"{where} is {got[place, column]:.6g}, and the float64 reference gives {self.values[place, column]:.6g}"


@dataclass
class _Reads:
    """Every time that one feature reads a row of its table."""

    positions: np.ndarray  # in the request's indices
    rows: np.ndarray
    output_rows: np.ndarray
    pooling_factors: np.ndarray
    sample_weights: np.ndarray
    gradient: torch.Tensor  # the feature's columns of it


class ExpectedStep:
    """Made before a step, from the rows and state as they are. Afterwards it says whether the step was right.

    It follows every row of small tables. Of large ones it follows a sample: rows that the batch reads, the most
    repeated among them, and rows that must not change.
    """

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        states: States,
        lookup: Lookup,
        optimizer: Optimizer,
        request: Request,
        gradient: torch.Tensor,
        feature_tables: Sequence[int] | None = None,
        seed: int = 0,
    ) -> None:
        self._optimizer = optimizer
        self._rows: list[_Expected] = []
        self._unrounded_rows: dict[int, _Expected] = {}  # those that are read, by fp16 table
        self._states: list[_Expected] = []
        self._weight_gradients: list[_Expected] = []
        reads = _reads_by_table(weights, feature_tables or range(len(weights)), lookup, request.to("cpu"), gradient)
        random = np.random.default_rng(seed)
        for table, (values, own_reads) in enumerate(zip(weights, reads, strict=True)):
            budget = max(_LEAST_SAMPLED_ROWS, _SAMPLED_VALUES // len(weights) // values.shape[1])
            rows = _sample_rows(len(values), own_reads, budget, random)
            self._follow(table, rows, values, None if optimizer.name == "sgd" else states[table][0], own_reads)
            if request.per_sample_weights is not None:
                self._weight_gradients += [_weight_gradient(values, own, budget, random) for own in own_reads]

    def find_error(
        self, weights: Sequence[torch.Tensor], states: States, weight_gradient: torch.Tensor | None = None
    ) -> str | None:
        """How the rows, the state or the per-sample weights' gradient differ from the right ones, or None.

        `weight_gradient` may be that of the first features alone.
        """
        for table, expected in enumerate(self._rows):
            if error := expected.find_error(weights[table], "row"):
                return f"in table {table}, {error}"
        for table, expected in enumerate(self._states):
            if error := expected.find_error(states[table][0], "the optimizer's state of row"):
                return f"in table {table}, {error}"
        if weight_gradient is not None:
            for expected in self._weight_gradients:
                given = _Expected(*(part[expected.places < len(weight_gradient)] for part in expected))
                if error := given.find_error(weight_gradient, "the gradient of per-sample weight"):
                    return error
        return None

    def add_roundings(self, weights: Sequence[torch.Tensor], tally: RoundingTally) -> None:
        for table, (rows, exact, error) in self._unrounded_rows.items():
            tally.add(exact, error, _gathered(weights[table], rows))

    def _follow(
        self, table: int, rows: np.ndarray, values: torch.Tensor, state: torch.Tensor | None, reads: Sequence[_Reads]
    ) -> None:
        optimizer, old = self._optimizer, _gathered(values, rows)
        gradient, magnitude, read_counts = _summed_gradients(rows, old.shape[1], reads)
        is_read = read_counts > 0
        if optimizer.l2_decay:
            gradient, magnitude = gradient + optimizer.l2_decay * old, magnitude + optimizer.l2_decay * np.abs(old)
        gradient_error = _summing_error(read_counts) * magnitude

        rate, rate_error = np.array(optimizer.learning_rate), np.zeros(1)
        if state is not None:
            old_squares = _gathered(state, rows).reshape(len(rows), -1)
            squares, squares_error = self._squares(old_squares, gradient, gradient_error)
            self._states.append(_Expected(rows, np.where(is_read, squares, old_squares), is_read * squares_error))
            rate = self._adaptive_rate(squares)
            rate_error = self._adaptive_rate(np.maximum(squares - squares_error, 0)) - rate

        new = optimizer.kept_share * old - rate * gradient
        error = (rate + rate_error) * gradient_error + rate_error * np.abs(gradient)
        error += _FLOAT32_ROUNDINGS * _EPS * (np.abs(old) + rate * np.abs(gradient)) + _TINY
        if values.dtype == torch.float16:
            error += _fp16_spacing(rate * gradient) / 2  # FBGEMM's CPU kernels round the step too
            self._unrounded_rows[table] = _Expected(*(part[is_read[:, 0]] for part in (rows, new, error)))
            spacing = _fp16_spacing(np.abs(new) + error)
            error += spacing if optimizer.stochastic_rounding else spacing / 2
        self._rows.append(_Expected(rows, np.where(is_read, new, old), is_read * error))

    def _squares(self, old: np.ndarray, gradient: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        added, added_error = gradient**2, error * (2 * np.abs(gradient) + error)
        if self._optimizer.name == "rowwise_adagrad":
            added, added_error = added.mean(axis=1, keepdims=True), added_error.mean(axis=1, keepdims=True)
        return old + added, added_error + _summing_error(gradient.shape[1]) * (old + added) + _TINY

    def _adaptive_rate(self, squares: np.ndarray) -> np.ndarray:
        return self._optimizer.learning_rate / (np.sqrt(squares) + self._optimizer.eps)


def _reads_by_table(
    weights: Sequence[torch.Tensor],
    feature_tables: Sequence[int],
    lookup: Lookup,
    request: Request,
    gradient: torch.Tensor,
) -> list[list[_Reads]]:
    indices, offsets = request.indices.numpy(), request.offsets.numpy()
    sample_weights = request.per_sample_weights
    batch_size = (len(offsets) - 1) // len(feature_tables)
    reads: list[list[_Reads]] = [[] for _ in weights]
    first_column = 0
    for feature, table in enumerate(feature_tables):
        row_count, dim = weights[table].shape
        bounds = offsets[feature * batch_size : (feature + 1) * batch_size + 1]
        lengths, positions = np.diff(bounds), np.arange(bounds[0], bounds[-1])
        bags = np.repeat(np.arange(batch_size), lengths)
        is_inside = (indices[positions] >= 0) & (indices[positions] < row_count)
        positions, bags = positions[is_inside], bags[is_inside]
        own = _Reads(
            positions=positions,
            rows=indices[positions].astype(np.int64),
            output_rows=bags if lookup.is_pooled else positions,
            pooling_factors=1 / lengths[bags] if lookup.pooling == "mean" else np.ones(len(bags)),
            sample_weights=np.ones(len(bags)) if sample_weights is None else _gathered(sample_weights, positions),
            gradient=gradient[:, first_column : first_column + dim],
        )
        reads[table].append(own)
        first_column += dim if lookup.is_pooled else 0
    return reads


def _sample_rows(row_count: int, reads: Sequence[_Reads], budget: int, random: np.random.Generator) -> np.ndarray:
    if row_count <= budget:
        return np.arange(row_count)
    chosen = [np.array([0, row_count - 1]), random.integers(row_count, size=budget // 8)]
    if read_rows := [own.rows for own in reads if len(own.rows)]:
        distinct, counts = np.unique(np.concatenate(read_rows), return_counts=True)
        some = random.permutation(distinct)[: budget // 2]
        chosen += [rows[[0, -1]] for rows in (distinct, *read_rows)]
        chosen += [some, distinct[np.argsort(counts)[-(budget // 8) :]]]
        chosen += [some[: budget // 8] - 1, some[: budget // 8] + 1]  # where a write that overruns would land
    return np.unique(np.concatenate(chosen).clip(0, row_count - 1))


def _summed_gradients(rows: np.ndarray, dim: int, reads: Sequence[_Reads]) -> tuple[np.ndarray, ...]:
    """For each of the sorted `rows`: the sum of its gradients, the sum of their magnitudes, and their number."""
    sums, magnitudes, counts = np.zeros((len(rows), dim)), np.zeros((len(rows), dim)), np.zeros(len(rows))
    for own in reads:
        is_followed = np.isin(own.rows, rows)
        places = np.searchsorted(rows, own.rows[is_followed])
        output_rows, sources = np.unique(own.output_rows[is_followed], return_inverse=True)
        gradient = _gathered(own.gradient, output_rows)
        factors = (own.pooling_factors * own.sample_weights)[is_followed]
        shape = len(rows), len(output_rows)
        sums += sparse.csr_array((factors, (places, sources)), shape) @ gradient
        magnitudes += sparse.csr_array((np.abs(factors), (places, sources)), shape) @ np.abs(gradient)
        counts += np.bincount(places, minlength=len(rows))
    return sums, magnitudes, counts[:, None]


def _weight_gradient(values: torch.Tensor, reads: _Reads, budget: int, random: np.random.Generator) -> _Expected:
    some = random.permutation(len(reads.rows))[:budget]
    products = _gathered(values, reads.rows[some]) * _gathered(reads.gradient, reads.output_rows[some])
    products *= reads.pooling_factors[some, None]
    error = _summing_error(values.shape[1]) * np.abs(products).sum(axis=1, keepdims=True)
    return _Expected(reads.positions[some], products.sum(axis=1, keepdims=True), error + _TINY)


def _summing_error(terms: np.ndarray | int) -> np.ndarray:
    """Of a float32 sum in any order, as a share of the sum of its terms' magnitudes."""
    return (_FLOAT32_ROUNDINGS + np.sqrt(terms)) * _EPS


def _fp16_spacing(values: np.ndarray) -> np.ndarray:
    return np.spacing(np.abs(values).astype(np.float16)).astype(np.float64)


def _gathered(tensor: torch.Tensor, places: np.ndarray) -> np.ndarray:
    return tensor.detach()[torch.from_numpy(places).to(tensor.device)].cpu().double().numpy()
