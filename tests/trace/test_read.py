import codecs
import gzip
import json

import pytest

from kbench import BadInputError
from kbench.trace import read
from kbench.trace.attribute import device_calls
from kbench.trace.completeness import lost_records
from kbench.trace.read import parse_trace, read_trace
from kbench.trace.summarise import device_totals, profiler_steps
from tests.trace.build import kernel, launch

WHOLE = json.dumps({"traceEvents": [launch(1, 10), kernel(1, 20, 2.5, "NAME")]}).encode()


def test_every_figure_of_the_public_traces(public_data):
    expected = json.loads((public_data / "traces/expected.json").read_text())
    assert len(expected) == 12
    for name, figures in expected.items():
        trace = read_trace(public_data / "traces" / name)
        assert device_totals(trace) == figures["metrics"], name
        steps = device_calls(trace, profiler_steps(trace))
        assert [step.busy_ns / 1e3 for step in steps] == figures["step_kernel_time_us"], name


@pytest.mark.parametrize("name", ["a100-2024-ddp-nccl", "a100-triton-driver-launch"])
def test_whole_public_traces_raise_no_false_alarm(public_data, name):
    trace = read_trace(public_data / f"traces/{name}.json.gz")
    steps = device_calls(trace, profiler_steps(trace))
    trace.api_calls[-1].end_ns += 10**9  # stands for the sync that follows a measured call
    assert lost_records(trace, steps[-1:], [0]) is None


@pytest.mark.parametrize(
    ("ts", "start_ns"),
    [
        ("1712195495519689.047", 1712195495519689047),
        ("7889237999999.999", 7889237999999999),
        ("1607000000000001", 1607000000000001000),
    ],
)
def test_timestamps_are_exact_to_the_nanosecond(ts, start_ns):
    [work] = parse_trace(WHOLE.replace(b'"ts": 20', f'"ts": {ts}'.encode()), "t").device_work
    assert (work.start_ns, work.duration_ns) == (start_ns, 2500)


@pytest.mark.parametrize(
    ("written", "name"),
    [(b"k\xff\xfe", "k\ufffd\ufffd"), (b'say "hi", ok', 'say "hi", ok'), (b"a\x01b", "a b"), (b"C:\\x", "C:\\x")],
)
def test_stray_bytes_in_a_name_do_not_cost_the_trace(written, name):
    assert [work.name for work in parse_trace(WHOLE.replace(b"NAME", written), "t").device_work] == [name]


@pytest.mark.parametrize("field", [b'"Process Group Description": ,', b'"a": N/A,', b'"INFO": ["two\nlines"],'])
def test_kinetos_invalid_values_are_mended(field):
    assert device_totals(parse_trace(WHOLE.replace(b'"device"', field + b' "device"'), "t"))["kernel_total_us"] == 2.5


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.json", b"", "is empty"),
        ("t.json", b" \n", "is empty"),
        ("t.json", WHOLE[:100], "truncated.*byte 100"),
        ("t.json", b'{"results": []}', "not a Kineto trace.*traceEvents"),
        ("t.json", b"name,time\n", "not a Kineto trace.*name,time"),
        ("t.json", WHOLE.replace(b"}, {", b"} {"), "damaged.*byte"),
        ("t.json", gzip.compress(WHOLE), r"ends in \.gz"),
        ("t.json.gz", gzip.compress(WHOLE)[:40], "truncated"),
        ("t.json.gz", WHOLE, "does not unpack"),
    ],
)
def test_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInputError, match=f"{name}.*{cause}"):
        read_trace(tmp_path / name)


def test_byte_order_mark_is_ignored(tmp_path):
    (tmp_path / "t.json").write_bytes(codecs.BOM_UTF8 + WHOLE)
    assert len(read_trace(tmp_path / "t.json").device_work) == 1


def test_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "MAX_TRACE_BYTES", 1_000_000)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(b"[" + b" " * 20_000_000))
    with pytest.raises(BadInputError, match=r"more than 1\.00 MB"):
        read_trace(tmp_path / "t.json.gz")
