"""OpenAI-style completions."""

import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import msgspec

from kbench.errors import describe
from kbench.serving.batcher import post_to
from kbench.serving.endpoint import Endpoint
from kbench.serving.schemas import CompletionRequest, GenerationRequest
from kbench.serving.tasks.text import GenerationWork, TextGeneration

_PART_OF_A_CHARACTER = "\ufffd"


class TextStream:
    """Turns tokens into text. It holds back half a character, and what may be the start of a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], context: list[int], stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._decode, self._stops = decode, stops
        self._context, self._pending, self._held = context, list[int](), ""

    def add(self, token: int) -> str:
        self._pending.append(token)
        return self._release(is_last=False)

    def flush(self) -> str:
        return "" if self.has_stopped else self._release(is_last=True)

    def _release(self, is_last: bool) -> str:
        # Some tokenizers drop the space at the start of a text, so earlier tokens go first.
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        if not is_last and (not text or text.endswith(_PART_OF_A_CHARACTER)):
            return ""
        self._context, self._pending = self._pending, []
        text = self._held + text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(starts)]
        overlaps = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        end = len(text) - (0 if is_last else max(overlaps, default=0))
        self._held = text[end:]
        return text[:end]


class Completion:
    def __init__(self, endpoint: Endpoint, request: CompletionRequest, work: GenerationWork) -> None:
        self._endpoint, self._request, self._work = endpoint, request, work
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        self._head["model"] = endpoint.name
        self._token_count = 0

    @classmethod
    async def prepared(cls, endpoint: Endpoint, request: CompletionRequest) -> "Completion":
        """Bad input fails here, while the reply can still carry a status."""
        assert isinstance(endpoint.task, TextGeneration)
        given: dict[str, Any] = {"max_new_tokens": request.max_tokens}
        given |= {name: getattr(request, name) for name in ("prompt", "temperature", "top_p", "top_k", "ignore_eos")}
        fields: dict[str, Any] = {"temperature": 1.0} | {
            name: value for name, value in given.items() if value is not None
        }
        work, _ = await endpoint.aside(endpoint.task.prepare, GenerationRequest(**fields), "max_tokens")
        return cls(endpoint, request, work)

    async def whole(self) -> dict[str, Any]:
        async with contextlib.aclosing(self._pieces()) as stream:
            pieces = [piece async for piece in stream]
        return self._body("".join(text for text, _ in pieces), pieces[-1][1]) | {"usage": self._usage()}

    async def events(self) -> AsyncGenerator[bytes, None]:
        try:
            async with contextlib.aclosing(self._pieces()) as stream:
                async for text, finish_reason in stream:
                    yield _event(self._body(text, finish_reason))
        except Exception as error:  # the status has been sent, so the error goes in the stream
            yield _event({"error": {"message": describe(error), "code": 500}})
            return
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield _event({**self._head, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _pieces(self) -> AsyncGenerator[tuple[str, str | None], None]:
        """Text as it comes; the last piece has the finish reason. Closing this stops the generation."""
        task, stop, [row] = self._endpoint.task, self._request.stop or [], self._work.sequences
        assert isinstance(task, TextGeneration)
        text = TextStream(task.decode, task.context_of(row), [stop] if isinstance(stop, str) else stop)
        tokens: asyncio.Queue[int | None] = asyncio.Queue()
        self._work.on_token = functools.partial(post_to, asyncio.get_running_loop(), tokens.put_nowait)
        running = asyncio.ensure_future(self._endpoint.batcher.run(self._work))
        running.add_done_callback(lambda _: tokens.put_nowait(None))
        try:
            while (token := await tokens.get()) is not None:
                self._token_count += 1
                piece = "" if task.ends(self._work, token) else text.add(token)
                # A row that has ended need not wait for the rest of its batch.
                if text.has_stopped or (row.finish_reason and self._token_count == len(row.tokens)):
                    piece += text.flush()
                    yield piece, "stop" if text.has_stopped else row.finish_reason
                    return
                if piece:
                    yield piece, None
            running.result()
            yield text.flush(), "length"
        finally:
            running.cancel()

    def _body(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        return {**self._head, "choices": [{"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}]}

    def _usage(self) -> dict[str, int]:
        prompt, made = len(self._work.sequences[0].prompt), self._token_count
        return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}


def _event(body: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
