"""Bodies in, replies out, and clients that leave."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Mapping
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kbench.serving.limits import BODY_TIMEOUT_S, MAX_BODY_BYTES
from kbench.serving.schemas import HttpError

_CLIENT_LEFT = 499
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(body if isinstance(body, bytes) else msgspec.json.encode(body), status, headers, "application/json")


def error_reply(status: int, message: str) -> Response:
    return json_reply({"error": {"message": message, "code": status}}, status, _ERROR_HEADERS.get(status))


async def read_body(request: Request) -> bytes:
    too_large = f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HttpError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HttpError(413, too_large)
    except TimeoutError:
        raise HttpError(408, f"the body took over {BODY_TIMEOUT_S} s to arrive") from None
    except ClientDisconnect:
        raise HttpError(_CLIENT_LEFT, "the client left") from None
    return bytes(body)


async def while_connected[Value](receive: Receive, work: Awaitable[Value]) -> Value:
    """Cancels `work` if the client leaves. The body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise HttpError(_CLIENT_LEFT, "the client left")
    return working.result()


class EventStream(StreamingResponse):
    """However the stream ends, it closes `events` and then releases what `held` holds."""

    def __init__(self, events: AsyncGenerator[bytes, None], held: contextlib.ExitStack) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._events, self._held = events, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held, contextlib.suppress(HttpError, asyncio.CancelledError):  # the client or server left
            async with contextlib.aclosing(self._events):
                await while_connected(receive, self.stream_response(send))
