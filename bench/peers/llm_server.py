"""An OpenAI-style server with known timing, for llm.py: a first token after 50 ms, then one every 10 ms.

It prints its port, serves until standard input closes, and then prints when each request really arrived and when
its first and last tokens really left.
"""

import heapq
import itertools
import json
import re
import select
import socket
import sys
import time

FIRST_TOKEN_S, GAP_S = 0.05, 0.01
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
MODELS = b'{"object": "list", "data": [{"id": "m", "object": "model"}]}'


def framed(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def chunk(choices, **more):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return framed(json.dumps({**head, "choices": choices, **more}))


def delta(finish_reason=None, **fields):
    return chunk([{"index": 0, "delta": fields, "finish_reason": finish_reason}])


ROLE, TOKEN, FINISH = delta(role="assistant", content=""), delta(content=" word"), delta("length")


def reply(connection, body, received_s, log):
    """Yields the time at which it wants to go on."""
    tokens = body.get("max_completion_tokens") or body["max_tokens"]
    connection.sendall(STREAM_HEAD + ROLE)
    for number in range(tokens):
        yield received_s + FIRST_TOKEN_S + number * GAP_S
        last_s = time.monotonic()
        if number == 0:
            first_s = last_s
        connection.sendall(TOKEN)
    usage = {"prompt_tokens": 32, "completion_tokens": tokens, "total_tokens": 32 + tokens}
    connection.sendall(FINISH + chunk([], usage=usage) + framed("[DONE]") + b"0\r\n\r\n")
    log.append({"received_s": received_s, "first_s": first_s, "last_s": last_s, "tokens": tokens})


def serve():
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listener.getsockname()[1], flush=True)
    unread, timers, order, log = {}, [], itertools.count(), []

    def resume(steps):
        try:
            heapq.heappush(timers, (next(steps), next(order), steps))
        except (StopIteration, OSError):
            return

    def read(connection):
        try:
            received = connection.recv(1 << 16)
        except OSError:
            received = b""
        if not received:
            del unread[connection]
            return connection.close()
        received_s = time.monotonic()
        unread[connection] += received
        head, blank_line, body = unread[connection].partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if blank_line and len(body) >= (int(length[1]) if length else 0):
            unread[connection] = b""
            if head.startswith(b"POST"):
                resume(reply(connection, json.loads(body), received_s, log))
            else:
                page = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
                connection.sendall(page % (len(MODELS), MODELS))

    while True:
        wait_s = max(0, timers[0][0] - time.monotonic()) if timers else None
        for ready in select.select([sys.stdin, listener, *unread], [], [], wait_s)[0]:  # epoll rounds up to 1 ms
            if ready is sys.stdin:
                return log
            if ready is listener:
                connection = listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                unread[connection] = b""
            else:
                read(ready)
        while timers and timers[0][0] <= time.monotonic():
            resume(heapq.heappop(timers)[2])


if __name__ == "__main__":
    json.dump(serve(), sys.stdout)
