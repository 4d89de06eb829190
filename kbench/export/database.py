"""v3 records as the table `oss_ci_benchmark_v3`, in an embedded ClickHouse that lasts for one query."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from kbench.errors import BadInputError

TABLE = "oss_ci_benchmark_v3"
_MAP = "extra_info Map(String, String)"
_RUNNER = (
    "name String, type String, cpu_info String, cpu_count UInt32, mem_info String, avail_mem_in_gb UInt32, "
    f"gpu_info String, gpu_count UInt32, gpu_mem_info String, avail_gpu_mem_in_gb UInt32, {_MAP}"
)
# The columns of PyTorch's table, in its order.
_COLUMNS = {
    "timestamp": "UInt64",
    "schema_version": "String DEFAULT 'v3'",
    "name": "String",
    "repo": "String",  # upstream's default, pytorch/pytorch, would be untrue here
    "head_branch": "String",
    "head_sha": "String",
    "workflow_id": "UInt64",
    "run_attempt": "UInt32",
    "job_id": "UInt64",
    "servicelab_experiment_id": "UInt64",
    "servicelab_trial_id": "UInt64",
    "_meta": "Tuple(bucket String, key String)",
    "runners": f"Array(Tuple({_RUNNER}))",
    "benchmark": f"Tuple(name String, mode String, dtype String, {_MAP})",
    "model": f"Tuple(name String, type String, backend String, origins Array(String), {_MAP})",
    "inputs": f"Map(String, Tuple(dtype String, {_MAP}))",
    "dependencies": f"Map(String, Tuple(repo String, branch String, sha String, version String, {_MAP}))",
    "metric": f"Tuple(name String, benchmark_values Array(Float32), target_value Float32, {_MAP})",
}
_ORDER = "timestamp, head_branch, head_sha, workflow_id, job_id, servicelab_experiment_id, servicelab_trial_id"


def query(records: Sequence[Any], sql: str, output_format: str) -> bytes:
    from chdb.session import Session

    columns = ", ".join(f"{name} {kind}" for name, kind in _COLUMNS.items())
    with tempfile.TemporaryDirectory(prefix="kbench-") as folder, Session() as session:
        path = Path(folder, "records.json")
        path.write_bytes(msgspec.json.Encoder().encode_lines(records))
        quoted_path = str(path).replace("\\", "\\\\").replace("'", "\\'")
        session.query("CREATE DATABASE benchmark")
        session.query("USE benchmark")
        session.query(f"CREATE TABLE {TABLE} ({columns}) ENGINE = MergeTree ORDER BY ({_ORDER})")
        for statement, blame in (
            (
                f"INSERT INTO {TABLE} SELECT * FROM file('{quoted_path}', JSONEachRow)",
                "a record does not fit the table",
            ),
            (sql, "the query failed"),
        ):
            try:
                answer = session.query(statement, output_format)
            except RuntimeError as error:
                raise BadInputError(f"{blame}: {str(error).strip().splitlines()[0][:600]}") from error
        return answer.bytes()
