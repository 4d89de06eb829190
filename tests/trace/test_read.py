import codecs
import gzip
import json
import os
import random
import sys
import threading
from pathlib import Path

import pytest

from kbench import BadInputError
from kbench.trace import pieces, read, source
from kbench.trace.attribute import device_calls
from kbench.trace.completeness import lost_records
from kbench.trace.events import is_step
from kbench.trace.jobs import trace_files
from kbench.trace.read import parse_trace, read_columns, read_trace
from tests.trace.build import event, kernel, launch

WHOLE = json.dumps({"traceEvents": [launch(1, 10), kernel(1, 20, 2.5, "NAME")]}).encode()


def test_the_timer_would_find_each_step_of_the_public_traces(public_data):
    expected = json.loads((public_data / "traces/expected.json").read_text())
    assert len(expected) == 12
    for name, figures in expected.items():
        trace = read_trace(public_data / "traces" / name)
        steps = device_calls(trace, filter(is_step, trace.host_ranges))
        assert [step.busy_ns / 1e3 for step in steps] == figures["step_kernel_time_us"], name


@pytest.mark.parametrize("name", ["a100-2024-ddp-nccl", "a100-triton-driver-launch"])
def test_whole_public_traces_raise_no_false_alarm(public_data, name):
    trace = read_trace(public_data / f"traces/{name}.json.gz")
    steps = device_calls(trace, filter(is_step, trace.host_ranges))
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
    [work] = parse_trace(WHOLE.replace(b'"device"', field + b' "device"'), "t").device_work
    assert work.duration_ns == 2500


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.json", b"", "is empty"),
        ("t.json", b" \n", "is empty"),
        ("t.json", WHOLE[:100], "truncated.*byte 100"),
        ("t.json", b'{"results": []}', "not a Kineto trace.*traceEvents"),
        ("t.json", b"name,time\n", "not a Kineto trace.*name,time"),
        ("t.json", WHOLE.replace(b"}, {", b"} {"), "damaged.*byte"),
        ("t.json", WHOLE.replace(b'"ts": 20', b'"ts": 1e300'), "damaged.*ts"),
        ("t.json", WHOLE.replace(b'"ts": 20', b'"ts": 5000000000000000'), "damaged.*ts 5"),
        ("t.json", WHOLE.replace(b'"ts": 20', b'"ts": "soon"'), r"not a Kineto trace.*traceEvents\[1\].ts"),
        ("t.json.gz", gzip.compress(WHOLE)[:40], "truncated"),
        ("t.json.gz", gzip.compress(WHOLE)[:12] + WHOLE, "does not unpack"),
    ],
)
def test_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInputError, match=f"{name}.*{cause}"):
        read_trace(tmp_path / name)


def test_byte_order_mark_is_ignored(tmp_path):
    (tmp_path / "t.json").write_bytes(codecs.BOM_UTF8 + WHOLE)
    assert len(read_trace(tmp_path / "t.json").device_work) == 1


@pytest.mark.parametrize(("name", "content"), [("t.json", gzip.compress(WHOLE)), ("t.json.gz", WHOLE)])
def test_the_content_says_whether_a_file_is_packed_and_not_its_suffix(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert len(read_trace(tmp_path / name).device_work) == 1


def test_zstd_as_torch_writes_it(tmp_path):
    zstd = pytest.importorskip("compression.zstd")
    path, packed = tmp_path / "t.json.zst", zstd.compress(WHOLE)
    path.write_bytes(packed)
    assert len(read_trace(path).device_work) == 1
    assert trace_files([tmp_path]) == [path]
    bomb = zstd.compress(b'{"traceEvents":[') + zstd.compress(b'{"ph":"i"},' * 400_000) * 500
    for content, cause in [(packed[:40], "truncated"), (packed[:4] + b"\xff" * 50, "not unpack"), (bomb, "200 times")]:
        path.write_bytes(content)
        with pytest.raises(BadInputError, match=cause):
            read_trace(path)


def test_a_python_without_zstd_says_what_to_do(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "compression", None)
    Path("t.json.zst").write_bytes(b"\x28\xb5\x2f\xfd" + bytes(20))
    for command in ("trace", "ops --from-trace"):
        [line] = cli(f"{command} t.json.zst", status=2).err.splitlines()
        assert "t.json.zst is packed with zstd, which this Python cannot read; unpack it" in line


def test_a_packed_trace_from_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[gzip.compress(WHOLE)]).start()
    assert len(read_trace(tmp_path / "pipe").device_work) == 1


@pytest.mark.parametrize("gap", [" ", "\n    "])
@pytest.mark.parametrize("name", ['f("a", "b")\n(1): <module>', 'f("a",\n "b")', 'x = {"a": "b", "c": "d"}\n', '"\n'])
def test_a_name_with_quotes_and_line_breaks_is_read_whole(name, gap):
    raw = f'{{"ph": "X", "cat": "cpu_op",{gap}"name": "{name}",{gap}"pid": 1, "tid": 1,\n"ts": 5, "dur": 2}}'
    trace = parse_trace(f'{{"traceEvents": [\n{raw},\n{raw}]}}'.encode(), "t")
    assert [event.name for event in trace.host_ranges] == [name, name]


def test_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_TRACE_BYTES", 1_000_000)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(b"[" + b" " * 20_000_000))
    with pytest.raises(BadInputError, match=r"more than 1\.00 MB"):
        read_trace(tmp_path / "t.json.gz")


@pytest.mark.parametrize("filling", [b" ", b'{"ph":"i"},'])
def test_a_gzip_bomb_is_refused_near_its_start(tmp_path, filling):
    member = gzip.compress(filling * (4_000_000 // len(filling)))
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(b'{"traceEvents":[') + member * 500)
    with pytest.raises(BadInputError, match="unpacks to over 200 times its size"):
        read_trace(tmp_path / "t.json.gz")


def test_json_in_which_no_event_ends_is_not_held_whole(monkeypatch):
    monkeypatch.setattr(pieces, "MAX_PIECE_BYTES", 1_000_000)
    with pytest.raises(BadInputError, match=r"over 1\.00 MB in which no event ends"):
        parse_trace(b'{"a": "' + b"x" * 2_000_000, "t")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 300)
    monkeypatch.setattr(pieces, "_SEARCHED_TAIL_BYTES", 40)
    monkeypatch.setattr(read, "_LEAST_SHARE_BYTES", 1000)
    monkeypatch.setattr(read, "in_parallel", lambda function, jobs, _: [*map(function, jobs)])


def misleading_document(draw):
    """It has much that looks like the place between two events, and is not."""
    decoys = [kernel(0, 1, 1, "decoy")] * draw.choice([0, 9])
    names, nested = ["k", 'a}, {"ph": "X"', "b}, {"], draw.choice([[], [{"a": 1}, {"ph": "X"}]])
    events = [event("kernel", draw.choice(names), n + 0.5, 2, correlation=n, more=nested) for n in range(60)]
    odd = draw.choice([[], [{}], [{"ph": "B", "name": "open"}, {"ph": "f", "cat": "ac2g"}]])
    listed = [own for event in events for own in (event, *odd)]
    header = {"before": decoys, "deviceProperties": [{"id": n} for n in range(draw.randrange(40))]}
    document = draw.choice([listed, {**header, "traceEvents": listed, "after": decoys, "distributedInfo": {"rank": 3}}])
    return document, events


@pytest.mark.parametrize("seed", range(40))
def test_pieces_and_shares_give_what_the_whole_file_holds(tmp_path, small_pieces, seed):
    draw = random.Random(seed)
    document, events = misleading_document(draw)
    (tmp_path / "t.json").write_text(json.dumps(document, indent=draw.choice([None, 1]), sort_keys=seed % 2))
    columns = read_columns(tmp_path / "t.json", workers=draw.choice([1, 2, 5]))
    assert [columns.labels[number].name for number in columns.label] == [event["name"] for event in events]
    assert columns.start_ns.tolist() == [1000 * event["ts"] for event in events]
    assert columns.correlation.tolist() == list(range(60))
    if isinstance(document, dict):
        assert (columns.rank, len(columns.gpus)) == (3, len(document["deviceProperties"]))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_fault_deep_in_a_file_is_placed_in_the_whole_file(tmp_path, small_pieces, workers, is_bare):
    events = [kernel(n, n, 1, f"k{n}") for n in range(80)]
    text = json.dumps(events if is_bare else {"traceEvents": events})
    at = text.index('"k50"')
    faults = {
        f"damaged.*byte {at:,}": text.replace('"k50"', "?"),
        r"traceEvents\[50\].name": text.replace('"k50"', "5"),
        f"truncated.*byte {at:,}": text[:at],
        f"truncated.*byte {at + 2:,}": text[: at + 2],
    }
    for cause, content in faults.items():
        (tmp_path / "t.json").write_text(content)
        with pytest.raises(BadInputError, match=cause):
            read_columns(tmp_path / "t.json", workers)


def test_ids_that_another_tool_rewrote_still_join():
    trace = parse_trace(json.dumps([launch("7", 1), kernel(7.0, 2, 1), kernel(None, 4, 1)]).encode(), "t")
    assert [event.correlation for event in trace.api_calls + trace.device_work] == [7, 7, None]
