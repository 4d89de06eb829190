"""From samples to kernel time, on made-up calls whose true times are known."""

import random

import pytest

from kbench.results.statistics import median
from kbench.timing.reading import read
from kbench.timing.tally import ProfiledCall, Tally


def tally_of(kernel_ns, python_ns, inside_ns=0, outside_ns=0, speed=1.0, cost_error=1.0, profiled=30):
    """Profiled calls ran at `speed`, and recording cost `cost_error` times what was expected."""
    busy_ns = speed * (kernel_ns + cost_error * inside_ns)
    duration_ns = busy_ns + speed * (python_ns + cost_error * outside_ns)
    call = ProfiledCall(duration_ns, busy_ns, busy_ns, busy_ns, speed * inside_ns, speed * (inside_ns + outside_ns))
    return Tally(wall_us=[(kernel_ns + python_ns) / 1e3] * 30, profiled=[call] * profiled)


def kernel_us(tally):
    return median(read(tally, kernels_are_on_host=True).kernel_us)


@pytest.mark.parametrize("seed", range(5))
def test_kernel_time_is_positive_and_never_above_wall_time(seed):
    draw = random.Random(seed)
    for _ in range(200):
        sizes_ns = [10 ** draw.uniform(1, 8) for _ in range(4)]
        tally = tally_of(*sizes_ns, draw.uniform(0.3, 5), draw.uniform(0, 4), draw.choice([1, 30]))
        tally.wall_us = [time_us * draw.lognormvariate(0, 0.3) for time_us in tally.wall_us]
        assert 0 < kernel_us(tally) <= median(tally.wall_us)


@pytest.mark.parametrize("speed", [0.5, 1, 3])
def test_a_kernel_that_fills_its_call_takes_the_scale_of_wall_time(speed):
    assert kernel_us(tally_of(47_000, 500, 1000, 500, speed)) == pytest.approx(47, rel=0.02)


@pytest.mark.parametrize("cost_error", [0.7, 1, 1.5])
def test_a_wrong_calibration_is_corrected_where_recording_costs_much(cost_error):
    assert kernel_us(tally_of(400_000, 200_000, 400_000, 1000, 1, cost_error)) == pytest.approx(400, rel=0.01)


def test_a_short_kernel_is_not_moved_by_the_length_of_a_sleep():
    tally = tally_of(20_000, 5_000_000, 500, 500)
    tally.wall_us = [1.5 * time_us for time_us in tally.wall_us]
    assert kernel_us(tally) == pytest.approx(20, rel=0.02)
