"""What the report's charts share."""

import base64
import io
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from kbench.results.metrics import metric_text
from kbench.tables import plain

ACCENT, MUTED, GOOD, BAD = "#2563a8", "#b9c2cc", "#2b8a5b", "#c2452d"
_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a name is text
    "svg.fonttype": "none",  # the browser's fonts cover every script
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
_ROW_INCHES = 0.3


@dataclass
class Section:
    title: str
    explanation: str
    charts: list["Chart"] = field(default_factory=list)
    rows: list[dict[str, str]] = field(default_factory=list)


@dataclass
class Chart:
    caption: str
    data_url: str
    is_wide: bool


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def small_axes() -> Axes:
    return Figure(figsize=(5.2, 3), layout="constrained").subplots()


def bar_axes(labels: list[str]) -> Axes:
    """A row a label, the first on top."""
    axes = Figure(figsize=(10.6, 0.8 + _ROW_INCHES * len(labels)), layout="constrained").subplots()
    axes.set_yticks(range(len(labels)), [shortened(label) for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    return axes


def ticks_in(metric: str) -> FuncFormatter:
    return FuncFormatter(lambda value, _: metric_text(metric, float(value)) if value else "0")


def shortened(label: str, width: int = 72) -> str:
    label = plain(label)
    return label if len(label) <= width else f"{label[: width // 2 - 1]}…{label[-width // 2 :]}"


def finished(axes: Axes, caption: str) -> Chart:
    """As an image, so that nothing in it can act on the page."""
    figure, image = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(image, format="svg", metadata={"Date": None})
    return Chart(
        caption, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}", figure.get_figwidth() > 6
    )
