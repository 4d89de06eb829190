"""Numbers as people read them, with no more digits than a measurement supports."""

import math
import re

_TIME_UNITS = ((1e6, "s"), (1e3, "ms"), (1.0, "us"))
_BYTE_UNITS = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B"))
_FLOP_UNITS = ((1e3, "TFLOP/s"), (1.0, "GFLOP/s"))


def significant(value: float, digits: int = 3) -> str:
    """`value` to `digits` significant digits, never in exponent form. Whole digits are all kept."""
    rounded = float(f"{value:.{digits}g}")
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(rounded)))) if rounded else 0
    return f"{value:,.{decimals}f}"


def time_text(time_us: float, digits: int = 3) -> str:
    return _scaled(time_us, _TIME_UNITS, digits)


def bytes_text(count: float) -> str:
    return f"{count:.0f} B" if count < 1000 else _scaled(count, _BYTE_UNITS)


def percent_text(percent: float) -> str:
    return f"{percent:.1f}%" if abs(percent) < 9.95 else f"{percent:.0f}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def flop_rate_text(gflop_s: float) -> str:
    return _scaled(gflop_s, _FLOP_UNITS)


def with_deviation(mean_text: str, mean: float, deviation: float) -> str:
    """Both in the mean's unit and to its last digit, as in 22.1 ± 0.4 us."""
    number, unit = re.split(r"(?<=\d)(?![\d.,])", mean_text, maxsplit=1)
    shown = float(number.replace(",", ""))
    scale = 10 ** round(math.log10(shown / mean)) if shown else 1
    return f"{number} ± {deviation * scale:,.{len(number.partition('.')[2])}f}{unit}"


def _scaled(value: float, units: tuple[tuple[float, str], ...], digits: int = 3) -> str:
    rounded = abs(float(f"{value:.{digits}g}"))
    size, unit = next((entry for entry in units if rounded >= entry[0]), units[-1])
    return f"{significant(value / size, digits)} {unit}"
