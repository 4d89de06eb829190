"""Tells from a backend's steps whether it rounds fp16 rows stochastically."""

import math

import numpy as np

# Each verdict is wrong about unbiased rounding with a chance below exp(-_SURENESS).
_SURENESS = 30.0
_ALLOWED_BIAS = 0.02  # of a chance; a kernel may draw only a few random bits for a value
_NEAR = 0.25  # of the spacing


class RoundingTally:
    """Counts the values that were rounded away from their nearest fp16 value, beside their chance of it.

    The bounds take only rows to be independent, since a kernel may use one random number for a whole row.
    """

    def __init__(self) -> None:
        self._has_rounded_away = False
        self._evidence = 0.0  # the chance that stochastic rounding has not shown itself yet is below exp(-this)
        # For values that lie near to or far from the nearest, and inside or outside of it.
        self._excess, self._allowed_excess, self._squared_row_sizes = np.zeros((3, 4))

    def add(self, exact: np.ndarray, error: np.ndarray, stored: np.ndarray) -> None:
        """Of updated rows: their float64 values, how far arithmetic may stray before rounding, and the outcome."""
        with np.errstate(over="ignore", invalid="ignore"):
            nearest = exact.astype(np.float16)
            other = np.nextafter(nearest, np.where(exact > nearest, np.inf, -np.inf).astype(np.float16))
            spacing = np.abs(other.astype(np.float64) - nearest)
            is_clear = np.isfinite(spacing) & ((exact - error).astype(np.float16) == (exact + error).astype(np.float16))
            chance, doubt = (np.where(is_clear, part / spacing, 0) for part in (np.abs(exact - nearest), error))
        is_away = is_clear & (stored != nearest)
        self._has_rounded_away |= bool(is_away.any())
        self._evidence += (chance - doubt).max(axis=1, initial=0).sum()
        groups = 2 * (chance > _NEAR) + (np.abs(exact) > np.abs(nearest))
        for group in range(len(self._excess)):
            is_member = is_clear & (groups == group)
            self._excess[group] += (is_away - chance)[is_member].sum()
            self._allowed_excess[group] += (doubt + _ALLOWED_BIAS)[is_member].sum()
            self._squared_row_sizes[group] += np.square(is_member.sum(axis=1)).sum()

    @property
    def is_decided(self) -> bool:
        return bool(self._evidence >= _SURENESS)

    @property
    def is_to_nearest(self) -> bool:
        return self.is_decided and not self._has_rounded_away

    @property
    def is_biased(self) -> bool:
        """By Hoeffding's inequality. Cutting off the low bits is biased, for one."""
        luck = np.sqrt(self._squared_row_sizes * (_SURENESS + math.log(2 * len(self._excess))) / 2)
        return self._has_rounded_away and bool((np.abs(self._excess) > self._allowed_excess + luck).any())
