"""Finds where a series of log values changes its level, in a step or by creeping."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from kbench.compare.verdict import FLOOR, USUAL_SPREAD, t_quantile

LEAST_POINTS = 6
_FALSE_ALARM_RATE = 0.002
_LEAST_NOISE = 0.002
_POINTS_AT_CREEPS_END = 3
_PLAUSIBLE_VARIANCES = 7.35  # a split that fits worse than the best by this much lies outside the 95% range


@dataclass(frozen=True)
class Shift:
    """The level moved after point `last_before`, and had by point `first_after`."""

    last_before: int
    first_after: int
    level_before: float
    level_after: float
    is_creep: bool = False
    could_be_the_machine: bool = False


@dataclass(frozen=True)
class Level:
    """The log value that the points from `start` up to `end` share."""

    start: int
    end: int
    value: float

    @property
    def size(self) -> int:
        return self.end - self.start


def levels_of(raw: np.ndarray) -> list[Level]:
    """Oldest first. Creep gives the level at each of its ends."""
    if len(raw) < LEAST_POINTS:
        return _levels_of_few(raw)
    shifts = find_shifts(raw)
    if not shifts:
        return [Level(0, len(raw), float(np.median(raw)))]
    levels, start = [], 0
    for shift in shifts:
        end = shift.last_before + (_POINTS_AT_CREEPS_END if shift.is_creep else 1)
        levels.append(Level(min(start, end - 1), end, shift.level_before))
        start = shift.first_after - (_POINTS_AT_CREEPS_END - 1 if shift.is_creep else 0)
    return [*levels, Level(start, len(raw), shifts[-1].level_after)]


def _levels_of_few(raw: np.ndarray) -> list[Level]:
    """Too few points to show their noise: a level ends where neighbours differ by more than processes usually do."""
    steps = 1 + np.flatnonzero(np.abs(np.diff(raw)) > 2 * USUAL_SPREAD)
    bounds = [0, *map(int, steps), len(raw)]
    return [Level(start, end, float(raw[start:end].mean())) for start, end in itertools.pairwise(bounds)]


def find_shifts(raw: np.ndarray) -> list[Shift]:
    if len(raw) < LEAST_POINTS:
        return []
    # A running median of three keeps a step sharp and removes a lone spike, at the ends too.
    smooth = np.sort(np.stack([raw[:-2], raw[1:-1], raw[2:]]), axis=0)[1]
    values = np.concatenate([smooth[:1], smooth, smooth[-1:]])
    noise = noise_of(raw)
    if np.ptp(values) < FLOOR:
        return []
    threshold = t_quantile(len(raw) - 2, _FALSE_ALARM_RATE / len(raw)) * noise
    bounds = [0, *_splits(values, 0, len(values), threshold), len(values)]
    levels = [float(values[start:end].mean()) for start, end in itertools.pairwise(bounds)]
    shifts = []
    for _, group in itertools.groupby(range(1, len(levels)), key=lambda n: levels[n] > levels[n - 1]):
        steps = list(group)
        creep = _creep(values, bounds[steps[0] - 1 : steps[-1] + 2], noise)
        if creep:
            shifts.append(creep)
        else:
            shifts += [_step(values, bounds[n - 1], bounds[n + 1], levels[n - 1 : n + 1], noise) for n in steps]
    return shifts


def noise_of(raw: np.ndarray) -> float:
    """From neighbours' differences, which creep barely touches. Capping the largest takes steps and spikes out."""
    gaps = np.sort(np.abs(np.diff(raw)))
    capped = np.minimum(gaps, 4 * gaps[len(gaps) * 2 // 3])
    return max(_LEAST_NOISE, 1.1 * math.sqrt(float(np.mean(capped**2)) / 2))


def _split_scores(values: np.ndarray) -> np.ndarray:
    """For a split before each point but the first, the root of the squared error that it removes."""
    count = len(values)
    sizes = np.arange(1, count)
    return np.abs(np.cumsum(values - values.mean())[:-1]) * np.sqrt(count / (sizes * (count - sizes)))


def _splits(values: np.ndarray, start: int, end: int, threshold: float) -> list[int]:
    """Binary segmentation. A level needs two points."""
    found, pending = [], [(start, end)]
    while pending:
        start, end = pending.pop()
        if end - start < 4:
            continue
        scores = _split_scores(values[start:end])[1:-1]
        split = start + 2 + int(scores.argmax())
        if scores.max() > threshold and abs(values[split:end].mean() - values[start:split].mean()) > FLOOR:
            found.append(split)
            pending += [(start, split), (split, end)]
    return sorted(found)


def _step(values: np.ndarray, start: int, end: int, levels: list[float], noise: float) -> Shift:
    removed = _split_scores(values[start:end]) ** 2
    plausible = start + 1 + np.flatnonzero(removed >= removed.max() - _PLAUSIBLE_VARIANCES * noise**2)
    return Shift(int(plausible[0]) - 1, int(plausible[-1]), levels[0], levels[1])


def _creep(values: np.ndarray, bounds: list[int], noise: float) -> Shift | None:
    """Steps in one direction are creep if one straight line fits them as well."""
    span = values[bounds[0] : bounds[-1]]
    places = np.arange(len(span)) - (len(span) - 1) / 2
    line = span.mean() + places * (places @ span) / (places @ places)
    step_error = sum(values[start:end].var() * (end - start) for start, end in itertools.pairwise(bounds))
    if ((span - line) ** 2).sum() > step_error + _PLAUSIBLE_VARIANCES * noise**2 * (len(bounds) - 3):
        return None
    return Shift(bounds[0], bounds[-1] - 1, float(line[0]), float(line[-1]), is_creep=True)
