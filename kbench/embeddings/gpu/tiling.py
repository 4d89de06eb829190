"""The ways to share a lookup among a GPU's threads, and which of them are worth trying."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_THREADS = 64  # of a program: two of NVIDIA's warps, or one of AMD's
_MOST_THREADS = 256  # more might not fit in the registers of one multiprocessor
_MOST_WORDS = 128
_MOST_BAGS = 32
_MOST_PARTS = 16
_ROWS_IN_FLIGHT = 4
_LEAST_PART_ROWS = 2  # with fewer, adding up the parts costs more than summing them


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """What one program does. Every field is a power of two."""

    threads: int
    words: int  # the 32-bit words of a row that it reads
    bags: int
    parts: int  # into which it cuts each bag
    rows_in_flight: int  # loaded by each thread before it uses any

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in vars(self).items())


@dataclass(frozen=True, kw_only=True)
class LookupSize:
    """What the choice of a tiling depends on."""

    row_words: Sequence[int]  # for each feature
    has_headers: bool
    is_pooled: bool
    batch_size: int
    bag_rows: float  # on average

    def programs(self, tiling: Tiling) -> int:
        """Those that have work to do."""
        chunks = sum(math.ceil(words / tiling.words) for words in self.row_words)
        return chunks * math.ceil(self.batch_size / tiling.bags)


def tilings_for(size: LookupSize, resident_threads: int) -> list[Tiling]:
    """The likeliest first. `resident_threads` is how many threads the GPU can hold at once."""
    parts = _parts_to_fill(size, resident_threads)
    tilings = [_tiling(size, parts)]
    if size.is_pooled:
        tilings.append(_tiling(size, parts, rows_in_flight=2 * _ROWS_IN_FLIGHT))
        tilings.append(_tiling(size, parts // 2 or 2))
    tilings.append(_tiling(size, parts, threads=2 * _THREADS))
    if size.is_pooled:
        tilings.append(_tiling(size, min(parts, 2), rows_in_flight=2 * _ROWS_IN_FLIGHT, threads=2 * _THREADS))
        tilings.append(_tiling(size, parts, rows_in_flight=_ROWS_IN_FLIGHT // 2))
    else:
        tilings.append(_tiling(size, parts, threads=4 * _THREADS))
    return list(dict.fromkeys(tilings))


def _parts_to_fill(size: LookupSize, resident_threads: int) -> int:
    """A small batch has too few bags to occupy the GPU, so each bag is cut up until it does or rows run out."""
    parts = 1
    while size.is_pooled and parts < _MOST_PARTS and size.bag_rows >= 2 * parts * _LEAST_PART_ROWS:
        tiling = _tiling(size, parts)
        is_filled = 2 * size.programs(tiling) * tiling.threads > resident_threads
        if is_filled or _tiling(size, 2 * parts).threads > _MOST_THREADS:
            break
        parts *= 2
    return parts


def _tiling(size: LookupSize, parts: int, rows_in_flight: int = _ROWS_IN_FLIGHT, threads: int = _THREADS) -> Tiling:
    # After a header, words lie only 4-byte aligned, and unpack to many sums each: a thread then takes one.
    thread_words = 1 if size.has_headers else 4
    typical_words = sorted(size.row_words)[len(size.row_words) // 2]
    words = min(1 << (typical_words - 1).bit_length(), _MOST_WORDS, _THREADS * thread_words)
    threads = max(threads, parts * words // thread_words)
    bags = min(threads * thread_words // (parts * words), _MOST_BAGS * threads // _THREADS)
    rows_in_flight = rows_in_flight if size.is_pooled else 1
    return Tiling(threads=threads, words=words, bags=bags, parts=parts, rows_in_flight=rows_in_flight)
