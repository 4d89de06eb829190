"""Connects the client that suits a server."""

import contextlib
from collections.abc import AsyncIterator

from kbench.llm.engines.engine import Engine
from kbench.llm.settings import Benchmark

_SETUP_TIMEOUT_S = 10


@contextlib.asynccontextmanager
async def open_engine(benchmark: Benchmark) -> AsyncIterator[Engine]:
    """Imports only the client in use: gRPC takes longer to load than all the rest."""
    endpoint, generation = benchmark.endpoint, benchmark.generation
    timeout_s = min(_SETUP_TIMEOUT_S, benchmark.load.timeout_s)
    if endpoint.protocol == "grpc":
        from kbench.llm.engines import triton_grpc

        async with triton_grpc.new_channel(endpoint) as channel:
            yield await triton_grpc.connect(channel, endpoint, generation, timeout_s)
    else:
        from kbench.llm.engines import http, openai, triton_http

        async with http.new_session(endpoint) as session:
            connect = openai.connect if endpoint.engine == "openai" else triton_http.connect
            yield await connect(http.Client(session, endpoint), generation, timeout_s)
