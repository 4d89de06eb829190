"""PyTorch's OSS benchmark format, v3: a record for each metric of each case."""

import itertools
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from kbench.errors import BadInputError
from kbench.export.origin import Origin
from kbench.files import PathLike
from kbench.results.cases import conditions_fields, environment_of, full_labels, restore_conditions
from kbench.results.environment import Environment
from kbench.results.metrics import interval_name
from kbench.results.result import Params, Result
from kbench.results.statistics import median, median_interval_pct

Json = dict[str, Any]
# Inside one JSON value, a comma would stand between these.
_VALUE_AFTER_VALUE = re.compile(rb"[}\]][ \t\r]*\n\s*[{\[]")
_LATEST_TIMESTAMP_S = 1e11


class _Benchmark(msgspec.Struct):
    name: str = ""
    mode: str | None = None
    dtype: str | None = None
    extra_info: Json | None = None


class _Model(msgspec.Struct):
    name: str = ""
    backend: str | None = None
    extra_info: Json | None = None


class _Metric(msgspec.Struct):
    name: str = ""
    benchmark_values: list[float] | None = None
    extra_info: Json | None = None


class _Runner(msgspec.Struct):
    name: str = ""
    type: str = ""
    cpu_info: str = ""


class _Record(msgspec.Struct):
    timestamp: float = 0
    head_sha: str | None = None
    head_branch: str | None = None
    runners: list[_Runner] = []
    benchmark: _Benchmark = msgspec.field(default_factory=_Benchmark)
    model: _Model = msgspec.field(default_factory=_Model)
    inputs: Json | None = None
    metric: _Metric | None = None


class _HasMetric(msgspec.Struct):
    metric: dict[str, msgspec.Raw] | None = None


class _HasRepo(msgspec.Struct):
    repo: Any = None


def is_line_by_line(content: bytes) -> bool:
    return _VALUE_AFTER_VALUE.search(content) is not None


def decode(content: bytes, source: PathLike) -> list[Result]:
    """Reads a list, a record, or one of either per line. Neighbouring records of a run become one result."""
    records = _decode_records(content)
    if not any(record.metric for record in records):
        raise _no_metric(source)
    results: list[Result] = []
    previous = None
    for record in records:
        metric, record.metric = record.metric, None
        if metric is None or not metric.benchmark_values:  # PyTorch's own files mix in pass-or-fail records
            continue
        if not all(abs(value) < float("inf") for value in metric.benchmark_values):
            raise BadInputError(f"{source}: {metric.name} of {record.model.name} is NaN or infinite")
        name, scale = metric.name, 1.0
        if metric.extra_info and metric.extra_info.get("kbench_unit") == "ms":
            name, scale = f"{name.removesuffix('_us')}_ms", 1e-3
        if record != previous or name in results[-1].metrics:
            results.append(_empty_result(record))
            previous = record
        results[-1].metrics[name] = median(metric.benchmark_values) * scale
        if (interval_pct := median_interval_pct(metric.benchmark_values)) is not None:
            results[-1].metrics[interval_name(name)] = interval_pct
    if not results:
        raise BadInputError(f"{source} has no samples: every record's benchmark_values is empty")
    return results


def raw_records(content: bytes, source: PathLike) -> list[msgspec.Raw]:
    is_lines = is_line_by_line(content)
    values = msgspec.json.Decoder(msgspec.Raw).decode_lines(content) if is_lines else [msgspec.Raw(content)]
    split_list, probe = msgspec.json.Decoder(list[msgspec.Raw]).decode, msgspec.json.Decoder(_HasMetric).decode
    found: list[msgspec.Raw] = []
    for value in values:
        is_list = memoryview(value)[0] == ord("[")
        found += split_list(value) if is_list else [value]
    if with_metric := [raw for raw in found if probe(raw).metric]:
        return with_metric
    raise _no_metric(source)


def _decode_records(content: bytes) -> list[_Record]:
    decoder = msgspec.json.Decoder(list[_Record] | _Record, strict=False)
    values = decoder.decode_lines(content) if is_line_by_line(content) else [decoder.decode(content)]
    return [record for value in values for record in (value if isinstance(value, list) else [value])]


def _no_metric(source: PathLike) -> BadInputError:
    return BadInputError(
        f"{source} is not a result file of kbench or pytest-benchmark, nor of PyTorch's v3 format: "
        "no record has a `metric`"
    )


def _empty_result(record: _Record) -> Result:
    benchmark, model = record.benchmark, record.model
    extra = {**(benchmark.extra_info or {}), **(model.extra_info or {})}
    runner = record.runners[0] if record.runners else _Runner()
    device, architecture = str(extra.pop("device", "")), str(extra.pop("arch", ""))
    is_timed = 0 < record.timestamp < _LATEST_TIMESTAMP_S
    environment = Environment(
        device_type=runner.name or device,
        device_name=runner.type or architecture or runner.cpu_info or runner.name or device,
        git_commit=record.head_sha or None,
        git_branch=record.head_branch or None,
        git_dirty=extra.pop("git_dirty", None) == "true" or None,
        time=datetime.fromtimestamp(record.timestamp, UTC).isoformat() if is_timed else "",
    )
    if "kbench_name" in extra:
        params = msgspec.json.decode(str(extra.get("kbench_params", "{}")), type=Params)
        result = Result(name=str(extra["kbench_name"]), params=params, environment=environment)
        restore_conditions(result, extra)
        return result
    named = {"benchmark": benchmark.name, "mode": benchmark.mode, "dtype": benchmark.dtype, "backend": model.backend}
    params = {
        key: value if isinstance(value, str | int | float) else msgspec.json.encode(value, order="sorted").decode()
        for key, value in {**named, "inputs": record.inputs or None, **extra}.items()
        if value not in (None, "")
    }
    return Result(name=model.name or benchmark.name, params=params, environment=environment)


class RunRecords(msgspec.Struct):
    """The records of one run. They differ only in their metric, so the rest is held and encoded once."""

    shared: Json
    metrics: list[Json]

    def lines(self) -> list[bytes]:
        start = msgspec.json.encode({**self.shared, "metric": None}).removesuffix(b"null}")
        return [b"%b%b}" % (start, msgspec.json.encode(metric)) for metric in self.metrics]


class Records(NamedTuple):
    runs: list[RunRecords]
    raw: list[msgspec.Raw]  # records that were in v3 already

    def only_repository(self) -> str | None:
        """The `repo` that every record names, if there is one."""
        names = [run.shared.get("repo") for run in self.runs]
        names += [msgspec.json.decode(raw, type=_HasRepo).repo for raw in self.raw]
        return names[0] if names and isinstance(names[0], str) and names.count(names[0]) == len(names) else None


def run_records(results: Sequence[Result], benchmark_name: str, origin: Origin) -> list[RunRecords]:
    """`origin` holds what is known of the repository and the CI run. Unknown fields stay out, for the uploader."""
    return [
        RunRecords(_shared_fields(result, label, benchmark_name, origin), list(itertools.starmap(_metric, figures)))
        for result, label in zip(results, full_labels(results), strict=True)
        if (figures := result.comparable_metrics.items())
    ]


def _metric(name: str, value: float) -> Json:
    """One median per run, in microseconds: dashboards average the values, and keep only two decimals."""
    if not name.endswith("_ms"):
        return {"name": name, "benchmark_values": (value,)}
    in_us = {"name": f"{name.removesuffix('_ms')}_us", "benchmark_values": (value * 1e3,)}
    return {**in_us, "extra_info": {"kbench_unit": "ms"}}


def _shared_fields(result: Result, label: str, benchmark_name: str, origin: Origin) -> Json:
    environment, params = environment_of(result), result.params
    fields = {"schema_version": "v3", "name": benchmark_name, **origin.fields}
    if environment.git_commit and not origin.is_of(environment.git_commit):
        fields["head_sha"] = environment.git_commit
        fields["head_branch"] = environment.git_branch or origin.fields.get("head_branch")
    if environment.time:
        fields["timestamp"] = int(datetime.fromisoformat(environment.time).timestamp())
    if environment.device_name:
        gpu = {"gpu_info": environment.device_name} if environment.device_type in ("cuda", "rocm") else {}
        runner = {"name": environment.device_type, "type": environment.device_name, "cpu_info": environment.cpu}
        fields["runners"] = [
            {key: value for key, value in {**runner, "cpu_count": environment.cpu_count, **gpu}.items() if value}
        ]
    dtype = params.get("dtype") or params.get("weights_precision") or ""
    compiles = str(bool(params.get("compile"))).lower()  # dashboards read either key, and one takes none for true
    fields["benchmark"] = {
        "name": benchmark_name,
        "mode": "training" if params.get("mode") == "train" or params.get("phase") == "backward" else "inference",
        "dtype": dtype if isinstance(dtype, str) else "mixed",
        "extra_info": {"operator_name": result.name, "use_compile": compiles, "compile": compiles},
    }
    fields["model"] = {
        "name": label,  # dashboards tell series apart by this, and not by `inputs`
        "type": "micro-benchmark",
        "backend": str(params.get("backend") or ("inductor" if params.get("compile") else "eager")),
        "origins": ["kbench"],
        "extra_info": {"kbench_name": result.name, "kbench_params": msgspec.json.encode(params).decode()},
    }
    fields["model"]["extra_info"] |= conditions_fields(result)
    if environment.git_dirty:
        fields["model"]["extra_info"]["git_dirty"] = "true"
    fields["dependencies"] = {name: {"version": version} for name, version in environment.versions.items()}
    return {key: value for key, value in fields.items() if value}


def encode(found: Records, each_row: bool = False) -> bytearray:
    """In one buffer, since a large store gives hundreds of megabytes."""
    raw = (bytes(record) for record in found.raw)
    if each_row:
        raw = (msgspec.json.format(line, indent=-1) if b"\n" in line else line for line in raw)
    content, separator = bytearray(b"" if each_row else b"["), b"\n" if each_row else b","
    for piece in itertools.chain((separator.join(run.lines()) for run in found.runs), raw):
        content += piece
        content += separator
    if not each_row:
        content[max(1, len(content) - 1) :] = b"]\n"
    return content
