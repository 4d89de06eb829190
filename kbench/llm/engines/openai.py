"""OpenAI-style chat and completions, streamed."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from kbench.errors import KbenchError
from kbench.llm.address import OPENAI_ROUTES
from kbench.llm.engines.engine import Engine
from kbench.llm.engines.http import Client, decode, server_message
from kbench.llm.engines.reasoning import ContentWatch
from kbench.llm.exchange import Exchange, Prompt, RequestError, TokenCount, told
from kbench.llm.settings import GenerationSettings, without_nulls
from kbench.results.result import Notice

_FAILED_FINISHES = ("abort", "cancelled", "error", "timeout")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text")
_OLLAMA, _IGNORED_BY_OLLAMA = "fp_ollama", ("top_k", "ignore_eos")


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    function: _Function | None = None


class _Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    # Reasoning is text, or parts of its own.
    thinking: "str | list[_Part] | None" = None
    summary: "str | list[_Part] | None" = None


class _Delta(msgspec.Struct):
    content: str | list[_Part | str] | None = None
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
    system_fingerprint: str | None = None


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
        self.ignored: Collection[str] = ()
        self._client, self._url = client, client.address.url(OPENAI_ROUTES[self.protocol])
        self._fields = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        self._fields |= generation.sampling() | generation.extra_body

    async def generate(self, prompt: Prompt, exchange: Exchange) -> None:
        body: dict[str, Any] = {"max_tokens": prompt.output_tokens, **self._fields}
        if self.protocol == "chat":
            body["messages"] = [{"role": "user", "content": prompt.text}]
        else:
            body["prompt"] = prompt.text
        reply = _Reply(exchange)
        await self._client.post_for_events(self._url, without_nulls(body), exchange, reply.record)
        # Some servers send no [DONE], and some no finish reason; a whole stream has at least one of them.
        if exchange.ended_s is None and exchange.finish_s is None:
            raise RequestError("cut", "the stream ended with neither a finish reason nor [DONE]")
        reply.place_hidden_reasoning()
        if reply.fingerprint == _OLLAMA:
            self.ignored = _IGNORED_BY_OLLAMA


class _Reply:
    """Reads one stream into its exchange."""

    def __init__(self, exchange: Exchange) -> None:
        self.fingerprint: str | None = None
        self._exchange, self._content = exchange, ContentWatch()
        self._reasoning_tokens: int | None = None

    def record(self, data: bytes, time_s: float) -> bool:
        if data.startswith(b"[DONE]"):
            return True
        chunk = decode(_CHUNKS, data)
        if chunk.error or chunk.object == "error":
            raise RequestError("server", server_message(data))
        self.fingerprint = chunk.system_fingerprint or self.fingerprint
        times_s = self._exchange.chunk_times_s
        chunks_before = len(times_s)
        for choice in chunk.choices or ():
            self._record_choice(choice, time_s)
        if chunk.usage:
            self._record_usage(chunk.usage, in_first_chunk=chunks_before == 0 < len(times_s))
        if len(times_s) > chunks_before:
            self._exchange.tokens_by_last_chunk = told(chunk.usage.completion_tokens) if chunk.usage else None
        return False

    def place_hidden_reasoning(self) -> None:
        """Reasoning that was counted but never sent was made before the first chunk."""
        exchange, thoughts = self._exchange, self._reasoning_tokens
        if thoughts and not exchange.reasoned and not exchange.first_chunk_tokens:
            came_as_content = self._content.holds_more_than((exchange.output_tokens or 0) - thoughts)
            exchange.first_chunk_tokens = None if came_as_content else thoughts + 1

    def _record_choice(self, choice: _Choice, time_s: float) -> None:
        answer, thought = _answer_and_thought(choice.delta) if choice.delta else ("", "")
        if (answer := answer or choice.text or "") or thought:
            is_answer = bool(answer) and not self._content.is_thought(answer)
            self._exchange.add_chunk(time_s, thought + answer, reasoning=not is_answer)
        if choice.finish_reason:
            if choice.finish_reason in _FAILED_FINISHES:
                raise RequestError("server", f"the server stopped with the finish reason {choice.finish_reason!r}")
            self._exchange.finish_s = time_s
            self._exchange.stopped_by_itself = choice.finish_reason == "stop"

    def _record_usage(self, usage: _Usage, in_first_chunk: bool) -> None:
        """Counts are running totals."""
        exchange = self._exchange
        exchange.input_tokens = told(usage.prompt_tokens) or exchange.input_tokens
        exchange.output_tokens = told(usage.completion_tokens) or exchange.output_tokens
        if usage.prompt_tokens_details:
            cached = usage.prompt_tokens_details.cached_tokens
            exchange.cached_tokens = cached and told(cached)  # here 0 is a count
        if usage.completion_tokens_details:
            self._reasoning_tokens = told(usage.completion_tokens_details.reasoning_tokens)
        if in_first_chunk:
            exchange.first_chunk_tokens = told(usage.completion_tokens)


def _answer_and_thought(delta: _Delta) -> tuple[str, str]:
    content, thought = delta.content, delta.reasoning_content or delta.reasoning or ""
    if isinstance(content, list):
        thought += _text_of([part for part in content if _is_thought(part)])
        content = _text_of([part for part in content if not _is_thought(part)])
    answer = content or delta.refusal or ""
    for call in delta.tool_calls or ():
        if function := call.function:
            answer += (function.name or "") + (function.arguments or "")
    return answer, thought


def _is_thought(part: _Part | str) -> bool:
    return isinstance(part, _Part) and part.type in _THOUGHT_PARTS


def _text_of(content: str | _Part | Sequence[_Part | str] | None) -> str:
    """A part with no text, such as a reference or an image, adds none."""
    if isinstance(content, _Part):
        return content.text or content.refusal or _text_of(content.thinking or content.summary)
    return content if isinstance(content, str) else "".join(map(_text_of, content or ()))
