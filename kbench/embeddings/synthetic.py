"""Seeded tables and requests for a workload: uniform, Zipf and reuse."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch

from kbench.embeddings.requests import Request
from kbench.embeddings.spec import PRUNED
from kbench.embeddings.tables import Tables
from kbench.embeddings.workload import Workload

_REMAPPING_STREAM, _INDEX_STREAM, _WEIGHT_STREAM = range(3)


def make_tables(workload: Workload, device: torch.device) -> Tables:
    specs = workload.specs
    remappings = None
    if workload.is_remapped:
        random = _random(workload, _REMAPPING_STREAM)
        remappings = [
            _remapping(indices, spec.rows, random) for indices, spec in zip(workload.num_embeddings, specs, strict=True)
        ]
    # Managed tables may be larger than the GPU's memory, so those that they are copied from stay on the host.
    home = "cpu" if workload.managed else device
    return Tables(specs, remappings, home, padded_for_gpu=workload.managed).fill_random(workload.seed)


def make_requests(workload: Workload) -> list[Request]:
    random = _random(workload, _INDEX_STREAM)
    batches, batch_size = workload.batch_count, workload.batch_size
    indices = np.empty((batches, workload.lookups), workload.index_dtype)
    offsets = np.zeros((batches if workload.ragged else 1, len(workload.dims) * batch_size + 1), workload.index_dtype)
    # Tables of one shape share their Zipf ranks, which are slow to draw, and each scatters them its own way.
    draw_ranks = functools.lru_cache(maxsize=1)(
        functools.partial(zipf_ranks, random, workload.alpha, batches * batch_size)
    )
    start = 0
    for table, (rows, bag_size) in enumerate(zip(workload.num_embeddings, map(int, workload.bag_sizes), strict=True)):
        count = batch_size * bag_size
        own = indices[:, start : start + count]
        own[:] = _draw_bags(workload, rows, bag_size, random, draw_ranks).reshape(batches, count)
        for batch in range(1, batches if workload.reuse else 0):
            reused = random.choice(count, int(count * workload.reuse), replace=False, shuffle=False)
            own[batch, reused] = own[batch - 1, reused]
        ends = offsets[:, table * batch_size + 1 : (table + 1) * batch_size + 1]
        ends[:] = np.arange(1, batch_size + 1) * bag_size + start
        if workload.ragged:  # random cuts keep the number of lookups, and so the bytes, of every batch
            ends[:, :-1] = np.sort(random.integers(start, start + count + 1, (batches, batch_size - 1)))
        start += count
    return with_weights(
        workload,
        [
            Request(torch.from_numpy(own), torch.from_numpy(ends), None)
            for own, ends in zip(indices, itertools.cycle(offsets))
        ],
    )


def with_weights(workload: Workload, requests: list[Request]) -> list[Request]:
    if not workload.weighted:
        return requests
    random = _random(workload, _WEIGHT_STREAM)
    draws = (random.standard_normal(len(request.indices), np.float32) for request in requests)
    return [
        request._replace(per_sample_weights=torch.from_numpy(draw))
        for request, draw in zip(requests, draws, strict=True)
    ]


def zipf_ranks(random: np.random.Generator, alpha: float, bags: int, rows: int, bag_size: int) -> np.ndarray:
    """Bags of distinct ranks below `rows`, in which rank r is drawn in proportion to (r + 1) ** -alpha."""
    ranks = np.full((bags, bag_size), rows, np.int32)  # `rows` marks a place that is still to fill
    unfinished = np.arange(bags)
    while len(unfinished):
        part = ranks[unfinished]
        is_open = part == rows
        # Skipping the top ranks that a bag holds already changes no odds, and lets a steep alpha finish.
        first_free = (part == np.arange(bag_size)).sum(axis=1)
        part[is_open] = _draw_zipf(random, alpha, np.repeat(first_free, is_open.sum(axis=1)), rows)
        part.sort()
        part[:, 1:][part[:, 1:] == part[:, :-1]] = rows
        part.sort()
        ranks[unfinished] = part
        unfinished = unfinished[part[:, -1] == rows]
    return random.permuted(ranks, axis=1)


def _draw_zipf(random: np.random.Generator, alpha: float, least: np.ndarray, rows: int) -> np.ndarray:
    """Rejection-inversion (Hormann and Derflinger, 1996), which needs no table. A rejected draw is `rows`."""

    def tail(x: np.ndarray | float) -> np.ndarray:
        return np.power(x, 1 - alpha) / (alpha - 1)

    top, bottom = tail(least + 1.5) + (least + 1.0) ** -alpha, tail(rows + 0.5)
    area = bottom + random.random(len(least)) * (top - bottom)
    drawn = np.clip(np.rint((area * (alpha - 1)) ** (1 / (1 - alpha))), least + 1, rows)
    return np.where(area <= tail(drawn + 0.5) + drawn**-alpha, drawn - 1, rows)


def _draw_bags(
    workload: Workload,
    rows: int,
    bag_size: int,
    random: np.random.Generator,
    draw_ranks: Callable[[int, int], np.ndarray],
) -> np.ndarray:
    if workload.alpha <= 1 or rows <= 2 * bag_size:  # as in FBGEMM, so small a table has no room for skew
        bags = random.integers(0, rows, (workload.batch_count * workload.batch_size, bag_size), np.int32)
        bags.sort()
        return bags
    step, shift = map(int, random.integers(1, rows, 2))
    while math.gcd(step, rows) != 1:  # then the map below is a permutation
        step += 1
    return (draw_ranks(rows, bag_size).astype(np.int64) * step + shift) % rows


def _remapping(index_count: int, kept_rows: int, random: np.random.Generator) -> torch.Tensor:
    remapping = np.arange(index_count, dtype=np.int32)
    if kept_rows < index_count:
        remapping[kept_rows:] = PRUNED
        random.shuffle(remapping)
    return torch.from_numpy(remapping)


def _random(workload: Workload, stream: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64([workload.seed, stream]))
