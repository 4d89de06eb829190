"""Reads Kineto's Chrome traces, of any year and vendor."""

import codecs
import enum
import gzip
import mmap
import re
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from kbench.errors import BadInputError
from kbench.files import PathLike
from kbench.trace.attribute import is_operator_name
from kbench.trace.events import ANNOTATION, API_CALL, CATEGORIES, OPERATOR, Event, Trace
from kbench.trace.host_copies import file_host_copies
from kbench.trace.repair import repaired
from kbench.units import bytes_text

MAX_TRACE_BYTES = 4_000_000_000
_CHUNK_BYTES = 1 << 22
_PRODUCT_EXACT_BELOW_US = 2e12  # from here on, scaling a float64 to nanoseconds could round wrongly
_FLOAT_EXACT_BELOW_US = float(1 << 43)  # from here on a float64 cannot tell nanoseconds apart
_LATEST_US = 1e19
_NEVER_LAUNCH = tuple(
    runtime + family
    for runtime in ("cuda", "hip")
    for family in ("Event", "StreamIs", "StreamGet", "StreamWaitEvent", "Get", "DeviceGet", "Func", "Occupancy", "Peek")
)
_FIRST_CHARACTER = re.compile(rb"\s*(.?)", re.DOTALL)

Content = bytes | memoryview


class _Device(msgspec.Struct):
    id: int = 0
    name: str = ""


class _Document[EventType](msgspec.Struct, rename="camel"):
    trace_events: list[EventType]
    device_properties: list[_Device] = []
    compute_properties: list[_Device] = []


class _OpenEnum(enum.StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> "_OpenEnum":
        return cls("other")


# Decoding to an enum makes no string for each event. Frequent categories are listed, as the rest are slower.
_FREQUENT = (*CATEGORIES, "ac2g", "fwdbwd", "async", "python_function", "cpu_instant_event", "other")
_Category: Any = _OpenEnum("_Category", {name: name for name in _FREQUENT})  # type: ignore[call-arg]


class _Event(Event):
    cat: _Category = _Category.other


class _ExactStart(msgspec.Struct, gc=False):
    ts: Decimal = Decimal(0)


def read_trace(path: PathLike, brief: bool = False) -> Trace:
    return parse_trace(read_trace_bytes(path), str(path), brief)


def read_trace_bytes(path: PathLike) -> Content:
    """The file's JSON, unpacked if its name ends in .gz."""
    try:
        size_bytes = Path(path).stat().st_size
        _check_size(path, size_bytes)
        with Path(path).open("rb") as file:
            if str(path).lower().endswith(".gz"):
                content = memoryview(_unpacked(file, path))
            elif size_bytes:
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            else:  # empty, or a pipe
                content = memoryview(file.read(MAX_TRACE_BYTES) if Path(path).is_fifo() else b"")
    except EOFError as error:
        raise BadInputError(f"{path} is truncated: its gzip stream ends early; copy it again") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInputError(f"{path} is named .gz but does not unpack: {error}") from error
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from error
    return _without_bom(content)


def _unpacked(file: BinaryIO, path: PathLike) -> bytearray:
    with gzip.open(file) as packed:
        content = bytearray(packed.read(_CHUNK_BYTES))
        _opening_bracket(_without_bom(bytes(content)), str(path))  # spares unpacking the rest of a wrong file
        while chunk := packed.read(_CHUNK_BYTES):
            content += chunk
            _check_size(path, len(content))
    return content


def _without_bom(content: Content) -> Content:
    return content[len(codecs.BOM_UTF8) :] if content[: len(codecs.BOM_UTF8)] == codecs.BOM_UTF8 else content


def parse_trace(content: Content, source: str, brief: bool = False) -> Trace:
    """A `brief` trace may lack nested operators and API calls that launch nothing, which are most of the events."""
    document = _decode(content, _Event, source)
    trace = Trace(device_names={d.id: d.name for d in document.device_properties or document.compute_properties})
    exact_starts: list[_ExactStart] = []
    outer_tid, outer_start_us, outer_end_us = None, 0.0, 0.0
    for position, event in enumerate(document.trace_events):
        kind = CATEGORIES.get(event.cat)
        if kind is None or event.ph != "X" or event.dur < 0:  # Kineto gives -1 to what never ended
            continue
        start_us = event.ts
        if event.dur > _LATEST_US or not -_LATEST_US < start_us < _LATEST_US:
            raise BadInputError(f"{source} is damaged: event {position:,} has ts {start_us} and dur {event.dur}")
        if kind is OPERATOR or kind is ANNOTATION:
            if brief and kind is OPERATOR:
                if outer_start_us < start_us and start_us + event.dur < outer_end_us and event.tid == outer_tid:
                    continue
                if is_operator_name(event.name):
                    outer_tid, outer_start_us, outer_end_us = event.tid, start_us, start_us + event.dur
            trace.host_ranges.append(event)
        elif kind is API_CALL:
            if brief and event.name.startswith(_NEVER_LAUNCH):
                continue
            trace.api_calls.append(event)
        else:
            trace.device_work.append(event)
        if start_us < _PRODUCT_EXACT_BELOW_US or isinstance(start_us, int):
            start_ns = round(start_us * 1000)
        elif start_us < _FLOAT_EXACT_BELOW_US:
            start_ns = int(start_us) * 1000 + round(start_us % 1 * 1000)
        else:
            exact_starts = exact_starts or _decode(content, _ExactStart, source).trace_events
            start_ns = round(exact_starts[position].ts * 1000)
        event.cat, event.position, event.correlation = kind, position, event.args.correlation
        event.start_ns, event.end_ns = start_ns, start_ns + round(event.dur * 1000)
    file_host_copies(trace)
    return trace


def decode_json(content: Content, shape: Any) -> Any:
    """Decode a trace, mending it only if it does not parse as it is."""
    try:
        return msgspec.json.decode(content, type=shape)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if _is_truncation(error):
            raise
        return msgspec.json.decode(repaired(content), type=shape)


def _decode(content: Content, event_type: Any, source: str) -> _Document:
    try:
        if _opening_bracket(content, source) == b"[":
            return _Document(decode_json(content, list[event_type]))
        return decode_json(content, _Document[event_type])
    except msgspec.ValidationError as error:
        raise BadInputError(f"{source} is JSON but not a Kineto trace: {error}") from error
    except msgspec.DecodeError as error:
        if _is_truncation(error):
            raise BadInputError(
                f"{source} is truncated: its JSON breaks off at byte {len(content):,}; "
                "let the profiler finish writing it, or copy it again"
            ) from error
        raise BadInputError(f"{source} is damaged: {error}") from error


def _is_truncation(error: Exception) -> bool:
    return "truncated" in str(error)


def _opening_bracket(content: Content, source: str) -> bytes:
    match = _FIRST_CHARACTER.match(content)
    first = bytes(match[1]) if match else b""
    if not first:
        raise BadInputError(f"{source} is empty")
    if first not in b"{[":
        raise BadInputError(
            f"{source} is not a Kineto trace: it starts with {bytes(content[:12])!r}; "
            "a trace is JSON in UTF-8, and a packed one has a name that ends in .gz"
        )
    return first


def _check_size(path: PathLike, size_bytes: int) -> None:
    if size_bytes > MAX_TRACE_BYTES:
        raise BadInputError(
            f"{path} holds more than {bytes_text(MAX_TRACE_BYTES)} of JSON, the limit; record fewer steps"
        )
