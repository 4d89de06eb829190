"""What the timer and a kernel that tunes itself tell each other."""

import contextlib
from collections.abc import Iterator

# For the whole process, since a measured call may hand its work to another thread.
_measurements: list[object] = []
_listeners: list[dict[str, None]] = []


@contextlib.contextmanager
def without_tuning() -> Iterator[None]:
    _measurements.append(None)
    try:
        yield
    finally:
        _measurements.pop()


def is_tuning_held_off() -> bool:
    return bool(_measurements)


@contextlib.contextmanager
def noted_tilings() -> Iterator[dict[str, None]]:
    """Its keys are the tilings that kernels use meanwhile, in order."""
    _listeners.append({})
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def note_tiling(description: str) -> None:
    for tilings in _listeners:
        tilings[description] = None
