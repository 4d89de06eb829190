"""One request and what came back. Engines fill it in as the reply arrives; all arithmetic waits for the end."""

from array import array
from dataclasses import dataclass, field
from time import perf_counter as now_s
from typing import Annotated, NamedTuple

import msgspec

from kbench.llm.backoff import REFUSALS

__all__ = ["SHARE_OF_SEVERAL_WORDS", "Exchange", "Failure", "Prompt", "RequestError", "TokenCount", "now_s", "told"]

SHARE_OF_SEVERAL_WORDS = 0.01  # of single tokens: a few vocabularies have the odd one with a space inside

TokenCount = Annotated[int, msgspec.Meta(le=10**12)]


def told(count: int | None) -> int | None:
    """The count, or None for the 0 or -1 that a server sends when it does not count tokens."""
    return count if count and count > 0 else None


class Prompt(NamedTuple):
    text: str
    output_tokens: int


class Failure(NamedTuple):
    cause: str
    message: str
    retry_after_s: float = 0


class RequestError(Exception):
    """A request failed. docs/llm.md lists the causes."""

    def __init__(self, cause: str, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.failure = Failure(cause, message, retry_after_s)


@dataclass(slots=True, kw_only=True)
class Exchange:
    due_s: float
    asked_tokens: int
    paced: bool = False
    measured: bool = True
    sent_s: float | None = None
    lost_s: float = 0  # on connections that the server had closed already
    chunk_times_s: "array[float]" = field(default_factory=lambda: array("d"))
    first_answer_s: float | None = None
    finish_s: float | None = None  # when the server said that it had stopped generating
    ended_s: float | None = None  # None for a request that was abandoned
    failure: Failure | None = None
    streamed: bool = True
    reasoned: bool = False
    stopped_by_itself: bool = False
    chunks_of_several_words: int = 0
    words: int = 0
    characters: int = 0
    first_chunk: str = ""
    texts: list[str] | None = None  # kept only for a tokenizer
    output_tokens: int | None = None
    first_chunk_tokens: int | None = None
    tokens_by_last_chunk: int | None = None  # from a server that sends running counts
    token_source: str = "server"
    input_tokens: int | None = None
    cached_tokens: int | None = None

    def add_chunk(self, time_s: float, text: str, reasoning: bool = False) -> None:
        self.chunk_times_s.append(time_s)
        self.first_chunk = self.first_chunk or text
        self.words += len(text.split())
        self.characters += len(text)
        if reasoning:
            self.reasoned = True
        elif self.first_answer_s is None:
            self.first_answer_s = time_s
        if " " in text.strip():
            self.chunks_of_several_words += 1
        if self.texts is not None:
            self.texts.append(text)

    @property
    def ok(self) -> bool:
        return self.ended_s is not None and self.failure is None

    @property
    def was_refused(self) -> bool:
        """Whether the server said that it was too busy."""
        return self.failure is not None and self.failure.cause in REFUSALS

    @property
    def start_s(self) -> float:
        """A paced request is timed from when it was due, so that no wait before the send is hidden."""
        return self.due_s + self.lost_s if self.paced or self.sent_s is None else self.sent_s

    @property
    def send_delay_ms(self) -> float | None:
        return _span_ms(self.due_s, self.sent_s)

    @property
    def ttft_ms(self) -> float | None:
        shows_first_token = self.streamed or self.asked_tokens == 1
        return _span_ms(self.start_s, self.chunk_times_s[0]) if self.chunk_times_s and shows_first_token else None

    @property
    def first_answer_ms(self) -> float | None:
        return _span_ms(self.start_s, self.first_answer_s)

    @property
    def latency_ms(self) -> float | None:
        return _span_ms(self.start_s, self.ended_s)

    @property
    def tpot_ms(self) -> float | None:
        times_s = self.chunk_times_s
        if not times_s or times_s[-1] == times_s[0] or self.later_tokens < 1:
            return None
        return 1e3 * (self._last_token_s - times_s[0]) / self.later_tokens

    @property
    def _last_token_s(self) -> float:
        """A counted token with no text, such as end-of-sequence, was made just before the finish message."""
        tokens, chunks = self.output_tokens or 0, len(self.chunk_times_s)
        if self.tokens_by_last_chunk is not None:
            ends_without_text = tokens > self.tokens_by_last_chunk
        else:
            is_dense = self.chunks_of_several_words > SHARE_OF_SEVERAL_WORDS * chunks or not self.first_chunk.isascii()
            ends_without_text = tokens > chunks and not (is_dense and tokens > chunks + 1)
        return max(self.chunk_times_s[-1], self.finish_s or 0) if ends_without_text else self.chunk_times_s[-1]

    @property
    def later_tokens(self) -> int:
        """Those after the first chunk."""
        return (self.output_tokens or 0) - (self.first_chunk_tokens or self._first_chunk_tokens_by_length())

    def _first_chunk_tokens_by_length(self) -> int:
        """By its share of the words, or of the characters in a script without spaces."""
        spare_tokens = (self.output_tokens or 0) - len(self.chunk_times_s) - 1  # end-of-sequence has no chunk
        word = self.first_chunk.strip()
        if spare_tokens <= 0 or (word.isascii() and word.isalpha()):
            return 1
        if self.chunks_of_several_words:
            share = len(self.first_chunk.split()) / self.words
        else:
            share = len(self.first_chunk) / max(1, self.characters)
        return min(max(1, round(share * (self.output_tokens or 0))), 2 + spare_tokens)


def _span_ms(start_s: float, end_s: float | None) -> float | None:
    return None if end_s is None else 1e3 * (end_s - start_s)
