"""The caller's process-wide state, put back after a measurement."""

import contextlib
import ctypes
import gc
import random
from collections.abc import Iterator

import numpy as np
import torch

_LARGEST_REUSED_BLOCK_BYTES = (32 << 20) - (1 << 16)
_M_PERTURB = -6


@contextlib.contextmanager
def preserved_state(threads: int | None = None) -> Iterator[None]:
    """Run with `threads`, then restore the thread count, grad mode and every global random generator."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng(list(gpus)))
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        restore.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        restore.callback(_use_threads, torch.get_num_threads())
        _use_threads(threads or torch.get_num_threads())
        yield


def settle_allocator() -> None:
    """Put malloc in the state that any long-running process reaches.

    glibc maps each large block afresh, at the price of page faults, until one that large has been freed.
    A kernel with a 4 MB output would read twice as slow, or not, by what the process happened to do before.
    """
    np.empty(_LARGEST_REUSED_BLOCK_BYTES, np.uint8)


def zeroed_allocations() -> contextlib.AbstractContextManager[None]:
    return filled_allocations(0)


@contextlib.contextmanager
def filled_allocations(byte: int) -> Iterator[None]:
    """Under glibc, host memory that is allocated meanwhile holds `byte` (below 0xFF), and not what was there before."""
    set_option = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    set_option(_M_PERTURB, 0xFF ^ byte)  # new blocks get the option's complement
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """A collection in mid-call would be charged to the call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)
