"""Charts of single runs. Each function takes the latest run of each case, by its label."""

from collections.abc import Mapping

import numpy as np

from kbench.report.html.drawing import ACCENT, MUTED, Section, bar_axes, finished, shortened, small_axes, ticks_in
from kbench.results.kernel_names import short_kernel_name
from kbench.results.result import Result
from kbench.units import percent_text, time_text

Cases = Mapping[str, Result]
MOST_BARS, MOST_CHARTS = 40, 8
_TOP_KERNELS = 12


def _first(cases: Cases, most: int, section: Section) -> Cases:
    if len(cases) > most:
        section.explanation += f" These are the first {most} of {len(cases):,} cases."
    return dict(list(cases.items())[:most])


def overhead(cases: Cases) -> Section:
    section = Section(
        "Kernel time against overhead", "Each bar is a call's wall time. Grey is what is not kernel time."
    )
    timed = _first(
        {label: r for label, r in cases.items() if "overhead_pct" in r.metrics and r.kernel_time_us}, MOST_BARS, section
    )
    if timed:
        axes, rows = bar_axes(list(timed)), range(len(timed))
        axes.barh(rows, 100, color=MUTED)
        axes.barh(rows, [100 - result.metrics["overhead_pct"] for result in timed.values()], color=ACCENT)
        for row, result in enumerate(timed.values()):
            times = (time_text(result.metrics[name]) for name in ("kernel_time_us", "wall_time_us"))
            axes.text(101, row, " of ".join(times), va="center")
        axes.set(xlim=(0, 122), xticks=range(0, 101, 25), xlabel="% of wall time")
        section.charts.append(finished(axes, ""))
    return section


def breakdown(cases: Cases) -> Section:
    section = Section("Kernels", "Where kernel time goes, with the module or operator behind each kernel.")
    for label, result in _first({k: r for k, r in cases.items() if len(r.kernels) > 1}, MOST_CHARTS, section).items():
        top = sorted(result.kernels, key=lambda kernel: -kernel.total_us)[:_TOP_KERNELS]
        calls, total_us = result.metrics.get("calls"), sum(kernel.total_us for kernel in result.kernels) or 1
        sources = [kernel.module or (kernel.operator if kernel.operator != kernel.name else None) for kernel in top]
        axes = bar_axes(
            [short_kernel_name(k.name, 44) + (f"  in {s}" if s else "") for k, s in zip(top, sources, strict=True)]
        )
        bars = axes.barh(range(len(top)), [kernel.total_us / (calls or 1) for kernel in top], color=ACCENT)
        axes.bar_label(bars, [percent_text(100 * kernel.total_us / total_us) for kernel in top], padding=4)
        axes.xaxis.set_major_formatter(ticks_in("time_us"))
        axes.set_xlabel("time a call" if calls else "time")
        section.charts.append(finished(axes, label))
    return section


def samples(cases: Cases) -> Section:
    section = Section(
        "Samples and warmup",
        "Each call of the run, with the slowest 1% left out; and the time of a call as the warmup went on.",
    )
    for label, result in _first(
        {k: r for k, r in cases.items() if any(r.samples.values())}, MOST_CHARTS, section
    ).items():
        series = {name: values for name, values in result.samples.items() if values and name != "warmup_call_us"}
        first_name = next(iter(series), "")
        # Only series in one unit can share an axis.
        shown = {name: values for name, values in series.items() if name[-3:] == first_name[-3:]}
        if shown := dict(list(shown.items())[:2]):
            axes = small_axes()
            low, high = min(map(min, shown.values())), max(np.quantile(values, 0.99) for values in shown.values())
            for (name, values), colour in zip(shown.items(), (ACCENT, MUTED), strict=False):
                axes.hist(values, bins=50, range=(low, max(high, low * 1.01)), color=colour, alpha=0.8, label=name)
            axes.xaxis.set_major_formatter(ticks_in(first_name))
            axes.locator_params(axis="x", nbins=5)
            axes.set_ylabel("samples")
            axes.legend()
            section.charts.append(finished(axes, label))
        if len(curve := result.samples.get("warmup_call_us", [])) > 1:
            axes = small_axes()
            axes.plot(curve, color=ACCENT)
            axes.yaxis.set_major_formatter(ticks_in("time_us"))
            axes.set(xlabel="warmup batch", ylim=(0, None))
            section.charts.append(finished(axes, f"{label}: warmup"))
    return section


def roofline(cases: Cases) -> Section:
    section = Section(
        "Roofline",
        "Kernels whose shapes give their work, under the peaks measured in the same run. A dot's area is its time. "
        "A kernel that reads from cache can lie above the slope.",
    )
    rated = {label: r for label, r in cases.items() if {"peak_gflop_s", "peak_bandwidth_gb_s"} <= r.metrics.keys()}
    for label, result in _first(rated, MOST_CHARTS, section).items():
        kernels = sorted(
            (k for k in result.kernels if k.metrics.get("flops") and k.metrics.get("bytes")), key=lambda k: -k.total_us
        )
        if not kernels:
            continue
        intensities = [kernel.metrics["flops"] / kernel.metrics["bytes"] for kernel in kernels]
        peak, bandwidth = result.metrics["peak_gflop_s"], result.metrics["peak_bandwidth_gb_s"]
        ridge = peak / bandwidth
        corners = np.array([min(*intensities, ridge) / 3, ridge, max(*intensities, ridge) * 3])
        axes = small_axes()
        axes.loglog(corners, np.minimum(peak, corners * bandwidth), color="black", linewidth=1)
        areas = [12 + 160 * kernel.total_us / (kernels[0].total_us or 1) for kernel in kernels]
        axes.scatter(intensities, [kernel.metrics["gflop_s"] for kernel in kernels], areas, color=ACCENT, alpha=0.55)
        longest = kernels[0]
        name = shortened(longest.module or short_kernel_name(longest.name), 30)
        axes.annotate(
            name, (intensities[0], longest.metrics["gflop_s"]), xytext=(0, -16), textcoords="offset points", ha="center"
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("")
        axes.set(xlabel="FLOP a byte", ylabel="GFLOP/s")
        section.charts.append(finished(axes, label))
    return section
