"""Groups a sweep's results into the rows of its table."""

from collections.abc import Mapping, Sequence

from kbench.report.sweep import SweepRow
from kbench.results.cases import by_case, environment_of
from kbench.results.metrics import table_metrics
from kbench.results.result import Params, Result
from kbench.runs.sweep_file import Point, Sweep, SweepJob

_TELLING_PARAMS = ("backend", "copies")  # one command can give several results


def sweep_rows(sweep: Sweep, results_of: Mapping[SweepJob, Sequence[Result]]) -> list[SweepRow]:
    at_point: dict[Point, list[Result]] = {}
    for job, results in results_of.items():
        at_point.setdefault(job.point, []).extend(results)
    everything = [result for results in at_point.values() for result in results]
    has_named = any(name in result.metrics for result in everything for name in sweep.metrics)
    metrics = sweep.metrics if has_named else table_metrics([result.metrics for result in everything])
    names_device = len({environment_of(result).device_name for result in everything if not result.error}) > 1
    rows = []
    for point, results in at_point.items():
        for key, runs in by_case(results).items():
            coordinates = dict(point.coordinates) | _within_command(runs[0])
            if names_device:
                coordinates["hardware"] = key.hardware
            rows.append(SweepRow(coordinates, runs, metrics))
    return rows


def _within_command(result: Result) -> Params:
    if "candidate" in result.params:  # `kbench ops` has axes of its own
        return {"benchmark": result.name, **result.params}
    return {name: result.params[name] for name in _TELLING_PARAMS if name in result.params}
