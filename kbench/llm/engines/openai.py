"""OpenAI-style chat and completions, streamed."""

from functools import partial
from typing import Any

import msgspec

from kbench.errors import KbenchError
from kbench.llm.address import OPENAI_ROUTES
from kbench.llm.engines.engine import Engine
from kbench.llm.engines.http import Client, decode, server_message
from kbench.llm.exchange import Exchange, Prompt, RequestError, TokenCount, told
from kbench.llm.settings import GenerationSettings, without_nulls
from kbench.results.result import Notice

_FAILED_FINISHES = ("abort", "cancelled", "error", "timeout")


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    function: _Function | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


class _ListedModel(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_ListedModel]


_CHUNKS = msgspec.json.Decoder(_Chunk)


async def connect(client: Client, generation: GenerationSettings, timeout_s: float) -> Engine:
    return _OpenAI(client, generation, generation.model or await _first_model(client, timeout_s))


async def _first_model(client: Client, timeout_s: float) -> str:
    try:
        listed = (await client.get("/models", _Models, timeout_s)).data
    except RequestError as error:
        reason = client.address.redact(str(error))
        raise KbenchError(f"cannot list the server's models ({reason}); check the URL, or pass --model") from None
    if not listed:
        raise KbenchError("the server lists no models; pass --model")
    return listed[0].id


class _OpenAI:
    def __init__(self, client: Client, generation: GenerationSettings, model: str) -> None:
        self.model, self.protocol = model, client.address.protocol or "chat"
        self.notices: list[Notice] = []
        self._client, self._url = client, client.address.url(OPENAI_ROUTES[self.protocol])
        self._fields = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        self._fields |= generation.sampling() | generation.extra_body

    async def generate(self, prompt: Prompt, exchange: Exchange) -> None:
        body: dict[str, Any] = {"max_tokens": prompt.output_tokens, **self._fields}
        if self.protocol == "chat":
            body["messages"] = [{"role": "user", "content": prompt.text}]
        else:
            body["prompt"] = prompt.text
        await self._client.post_for_events(self._url, without_nulls(body), exchange, partial(_record, exchange))
        # Some servers send no [DONE], and some no finish reason; a whole stream has at least one of them.
        if exchange.ended_s is None and exchange.finish_s is None:
            raise RequestError("cut", "the stream ended with neither a finish reason nor [DONE]")


def _record(exchange: Exchange, data: bytes, time_s: float) -> bool:
    if data.startswith(b"[DONE]"):
        return True
    chunk = decode(_CHUNKS, data)
    if chunk.error or chunk.object == "error":
        raise RequestError("server", server_message(data))
    chunks_before = len(exchange.chunk_times_s)
    for choice in chunk.choices or ():
        _record_choice(exchange, choice, time_s)
    if chunk.usage:
        _record_usage(exchange, chunk.usage, in_first_chunk=chunks_before == 0 < len(exchange.chunk_times_s))
    return False


def _record_choice(exchange: Exchange, choice: _Choice, time_s: float) -> None:
    answer, thought = choice.text or "", ""
    if delta := choice.delta:
        answer = delta.content or delta.refusal or answer
        thought = delta.reasoning_content or delta.reasoning or ""
        for call in delta.tool_calls or ():
            if function := call.function:
                answer += (function.name or "") + (function.arguments or "")
    if answer or thought:
        exchange.add_chunk(time_s, thought + answer, reasoning=not answer)
    if choice.finish_reason in _FAILED_FINISHES:
        raise RequestError("server", f"the server stopped with the finish reason {choice.finish_reason!r}")
    if choice.finish_reason:
        exchange.finish_s = time_s


def _record_usage(exchange: Exchange, usage: _Usage, in_first_chunk: bool) -> None:
    """Counts are running totals."""
    exchange.input_tokens = told(usage.prompt_tokens) or exchange.input_tokens
    exchange.output_tokens = told(usage.completion_tokens) or exchange.output_tokens
    if usage.prompt_tokens_details:
        cached = usage.prompt_tokens_details.cached_tokens
        exchange.cached_tokens = cached and told(cached)  # here 0 is a count
    thoughts = told(usage.completion_tokens_details.reasoning_tokens) if usage.completion_tokens_details else None
    if in_first_chunk:
        exchange.first_chunk_tokens = told(usage.completion_tokens)
    elif thoughts and not exchange.reasoned and not exchange.first_chunk_tokens:
        exchange.first_chunk_tokens = thoughts + 1  # hidden reasoning came before the first chunk
