"""Host code of known duration, for testing the timer."""

import ctypes
import functools
import itertools
import time
import weakref
from collections.abc import Callable

import numpy as np
import torch

from kbench.torch_private import unregister

_operator_numbers = itertools.count()


def spin_in_python(duration_us: float) -> None:
    end_ns = time.perf_counter_ns() + duration_us * 1e3
    while time.perf_counter_ns() < end_ns:
        pass


def operator_spin() -> Callable[[float], object]:
    """A spin behind torch's dispatcher."""
    namespace = f"kbench{next(_operator_numbers)}"  # a namespace of its own can go when the function does
    library = torch.library.Library(namespace, "DEF")
    library.define("spin(float duration_us) -> ()")
    library.impl("spin", spin_in_python, "CompositeExplicitAutograd")
    operator = getattr(torch.ops, namespace).spin.default

    def spin(duration_us: float) -> None:
        operator(duration_us)

    weakref.finalize(spin, unregister, library)
    return spin


@functools.cache
def custom_operator_spin() -> Callable[[torch.Tensor, float], torch.Tensor]:
    """A spin registered with `torch.library.custom_op`, which torch may dispatch without recording it."""

    def spin(tensor: torch.Tensor, duration_us: float) -> torch.Tensor:
        spin_in_python(duration_us)
        return torch.empty_like(tensor)

    return torch.library.custom_op("kbench::custom_spin", spin, mutates_args=())


@functools.cache
def numba_spin() -> Callable[[float], object]:
    """A spin in machine code, which torch knows nothing of."""
    import numba

    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
    read_clock, monotonic = signature(("clock_gettime", ctypes.CDLL(None))), time.CLOCK_MONOTONIC

    @numba.njit("void(float64)")
    def spin(duration_us: float) -> None:
        now = np.empty(2, np.int64)  # seconds and nanoseconds
        read_clock(monotonic, now.ctypes.data)
        end_ns = now[0] * 10**9 + now[1] + int(duration_us * 1e3)
        while now[0] * 10**9 + now[1] < end_ns:
            read_clock(monotonic, now.ctypes.data)

    return spin
