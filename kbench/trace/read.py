"""Reads Kineto's Chrome traces, of any year and vendor."""

import codecs
import gzip
import re
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from kbench.errors import BadInputError
from kbench.files import PathLike
from kbench.results.units import bytes_text
from kbench.trace.events import ANNOTATION, API_CALL, CATEGORIES, OPERATOR, Event, Trace
from kbench.trace.repair import repaired

MAX_TRACE_BYTES = 4_000_000_000
_CHUNK_BYTES = 1 << 22
_FLOAT_EXACT_BELOW_US = float(1 << 43)  # from here on a float64 cannot tell nanoseconds apart
_FIRST_CHARACTER = re.compile(rb"\s*(.?)", re.DOTALL)

EventType = TypeVar("EventType")


class _Device(msgspec.Struct):
    id: int = 0
    name: str = ""


class _Document(msgspec.Struct, Generic[EventType], rename="camel"):
    trace_events: list[EventType]
    device_properties: list[_Device] = []
    compute_properties: list[_Device] = []


class _ExactStart(msgspec.Struct, gc=False):
    ts: Decimal = Decimal(0)


def read_trace(path: PathLike) -> Trace:
    return parse_trace(read_trace_bytes(path), str(path))


def read_trace_bytes(path: PathLike) -> bytearray:
    """The file's JSON, unpacked if its name ends in .gz."""
    content = bytearray()
    packed = str(path).lower().endswith(".gz")
    try:
        _check_size(path, Path(path).stat().st_size)
        with gzip.open(path) if packed else Path(path).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                content += chunk
                if len(content) == len(chunk):
                    content = content.removeprefix(codecs.BOM_UTF8)
                    _opening_bracket(content, str(path))  # spares unpacking the rest of a wrong file
                _check_size(path, len(content))
    except EOFError as error:
        raise BadInputError(f"{path} is truncated: its gzip stream ends early; copy it again") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInputError(f"{path} is named .gz but does not unpack: {error}") from error
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from error
    return content


def parse_trace(content: bytes | bytearray, source: str) -> Trace:
    document = _decode(content, Event, source)
    devices = document.device_properties or document.compute_properties
    trace = Trace(device_names={device.id: device.name for device in devices})
    list_for = {OPERATOR: trace.host_ranges, ANNOTATION: trace.host_ranges, API_CALL: trace.api_calls}
    exact_starts: list[_ExactStart] = []
    for position, event in enumerate(document.trace_events):
        category = CATEGORIES.get(event.cat)
        if category is None or event.ph != "X":
            continue
        start_us = event.ts
        if start_us < _FLOAT_EXACT_BELOW_US or isinstance(start_us, int):
            whole_us = int(start_us)  # scaled apart from the fraction, which would be rounded twice
            start_ns = whole_us * 1000 + round((start_us - whole_us) * 1000)
        else:
            exact_starts = exact_starts or _decode(content, _ExactStart, source).trace_events
            start_ns = round(exact_starts[position].ts * 1000)
        event.cat = category
        event.position = position
        event.start_ns = start_ns
        event.end_ns = start_ns + round(event.dur * 1000)
        list_for.get(category, trace.device_work).append(event)
    return trace


def decode_json(content: bytes | bytearray, shape: Any) -> Any:
    """Decode a trace, mending it only if it does not parse as it is."""
    try:
        return msgspec.json.decode(content, type=shape)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if _is_truncation(error):
            raise
        return msgspec.json.decode(repaired(content), type=shape)


def _decode(content: bytes | bytearray, event_type: Any, source: str) -> _Document:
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


def _opening_bracket(content: bytes | bytearray, source: str) -> bytes:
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
