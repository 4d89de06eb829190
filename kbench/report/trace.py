"""A survey of a trace, as text."""

from kbench.report.kernels import kernel_table
from kbench.results.metrics import metric_text
from kbench.results.result import params_text
from kbench.tables import paragraph, plain, table
from kbench.trace.survey import Survey
from kbench.units import counted, percent_text, time_text

_CALLS_LISTED = 12


def survey_text(survey: Survey, top: int, markdown: bool = False) -> str:
    params = dict(survey.result.params)
    title = f"{params.pop('file')}  {params_text(params)}".strip()
    devices = [
        {
            "device": f"{use.label} {use.name}".strip(),
            "busy": time_text(use.busy_us),
            "idle": time_text(use.idle_us),
            "idle share": percent_text(100 * use.idle_us / (use.idle_us + use.busy_us))
            if use.busy_us and "kernel" not in params
            else "",
            "copies": time_text(use.copy_us) if use.copy_us else "",
            "communication": time_text(use.communication_us) if use.communication_us else "",
        }
        for use in survey.devices
    ]
    calls = [
        {
            "call": call.range.name,
            "kernel time": time_text(time_us) if call.work else "none",
            "device idle": time_text(call.span_ns / 1e3 - time_us) if call.work and "kernel" not in params else "",
            "host time": time_text(call.range.duration_ns / 1e3),
            "launched": f"{len(call.work):,}",
        }
        for call, time_us in zip(survey.calls, survey.result.samples["kernel_time_us"], strict=True)
        if len(survey.calls) <= _CALLS_LISTED
    ]
    sections = [
        plain(title, markdown),
        table(devices, markdown),
        calls and table(calls, markdown),
        paragraph(_findings(survey), markdown),
        kernel_table(survey.result, top, markdown),
    ]
    return "\n\n".join(section for section in sections if section)


def _findings(survey: Survey) -> list[str]:
    metrics = survey.result.metrics
    lines = [
        f"{counted(int(metrics['kernel_count']), 'kernel')} ran for {time_text(metrics['kernel_total_us'])} in all."
    ]
    if orphans := int(metrics["kernels_without_launch"]):
        lines.append(f"Kernels with no launch in the trace, which belong to no call: {orphans:,}.")
    if "kernel_time_us" in metrics:
        rate = f", or {metric_text('bandwidth_gb_s', metrics['bandwidth_gb_s'])}" if "bandwidth_gb_s" in metrics else ""
        calls = counted(int(metrics["calls"]), "call")
        lines.append(f"Median kernel time over {calls}: {time_text(metrics['kernel_time_us'])}{rate}.")
    if survey.devices[0].label == "CPU":
        lines.append("Operators read as recorded, with the profiler's own cost in them.")
    return lines
