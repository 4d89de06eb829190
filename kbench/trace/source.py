"""A trace file's JSON, a block at a time."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kbench.errors import BadInputError
from kbench.files import PathLike
from kbench.units import bytes_text

MAX_TRACE_BYTES = 10_000_000_000
BLOCK_BYTES = 1 << 18  # the objects decoded from one stay in the processor's cache
# Real traces shrink 10 to 40 times. The ratio is checked over each stretch, so an ordinary start hides nothing.
MAX_PACKING_RATIO = 200
_RATIO_STRETCH_BYTES = 1 << 25
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"  # torch writes both


class _CountingReader:
    """Stands in for `tell`, which a pipe lacks."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self.read_bytes = file, 0

    def read(self, size: int = -1) -> bytes:
        block = self._file.read(size)
        self.read_bytes += len(block)
        return block


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[io.BufferedReader]:
    try:
        with Path(path).open("rb") as file:
            _check_size(path, Path(path).stat().st_size)
            yield file
    except EOFError as error:
        raise BadInputError(f"{path} is truncated: its packed stream ends early; copy it again") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInputError(f"{path} is a gzip file that does not unpack: {error}") from error
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from error


def is_packed(file: io.BufferedReader) -> bool:
    return file.peek(len(_ZSTD_MAGIC)).startswith((_GZIP_MAGIC, _ZSTD_MAGIC))


def is_zstd(file: io.BufferedReader) -> bool:
    return file.peek(len(_ZSTD_MAGIC)).startswith(_ZSTD_MAGIC)


def _unpacked_blocks(file: io.BufferedReader, counted: Any, path: PathLike) -> Iterator[bytes]:
    if is_zstd(file):
        try:
            from compression import zstd
        except ImportError as error:  # it came with Python 3.14, and a build may leave it out
            raise BadInputError(
                f"{path} is packed with zstd, which this Python cannot read; unpack it with `zstd -d`, "
                "or use Python 3.14 or later"
            ) from error
        try:
            yield from iter(partial(zstd.ZstdFile(counted).read, BLOCK_BYTES), b"")
        except zstd.ZstdError as error:
            raise BadInputError(f"{path} is a zstd file that does not unpack: {error}") from error
    else:
        reader = gzip.GzipFile(fileobj=counted, mode="rb") if is_packed(file) else counted
        yield from iter(partial(reader.read, BLOCK_BYTES), b"")


def blocks_of(file: io.BufferedReader, path: PathLike) -> Iterator[bytes]:
    """The whole file, unpacked if its content is gzip or zstd, whatever its name says."""
    counted = _CountingReader(file)
    total_bytes = checked_bytes = checked_packed_bytes = 0
    for block in _unpacked_blocks(file, counted, path):
        total_bytes += len(block)
        _check_size(path, total_bytes)
        if total_bytes - checked_bytes >= _RATIO_STRETCH_BYTES:
            if total_bytes - checked_bytes > MAX_PACKING_RATIO * (counted.read_bytes - checked_packed_bytes):
                raise BadInputError(
                    f"{path} unpacks to over {MAX_PACKING_RATIO} times its size, the limit, which no real trace "
                    "comes near; if you trust the file, unpack it first"
                )
            checked_bytes, checked_packed_bytes = total_bytes, counted.read_bytes
        yield block


def blocks_between(file: io.BufferedIOBase, first_byte: int, end_byte: int) -> Iterator[bytes]:
    file.seek(first_byte)
    for start_byte in range(first_byte, end_byte, BLOCK_BYTES):
        yield file.read(min(BLOCK_BYTES, end_byte - start_byte))


def _check_size(path: PathLike, size_bytes: int) -> None:
    if size_bytes > MAX_TRACE_BYTES:
        raise BadInputError(
            f"{path} holds more than {bytes_text(MAX_TRACE_BYTES)} of JSON, the limit; record fewer steps"
        )
