"""When paced requests are due. A schedule never depends on replies, so a slow server cannot ease its own load."""

import itertools
import random
from collections.abc import Iterator

ARRIVALS = ("constant", "poisson")


def arrival_times_s(rate_per_s: float, arrivals: str = "constant", seed: int = 0) -> Iterator[float]:
    """Endless seconds from the start of a run. The first request is due at once."""
    if arrivals == "constant":
        return (number / rate_per_s for number in itertools.count())
    draw = random.Random(seed).expovariate
    return itertools.accumulate((draw(rate_per_s) for _ in itertools.count()), initial=0.0)
