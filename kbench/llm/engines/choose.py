"""Connects the client that suits a server."""

import contextlib
from collections.abc import AsyncIterator

from kbench.llm.engines.engine import Engine
from kbench.llm.settings import LlmSettings

_SETUP_TIMEOUT_S = 10


@contextlib.asynccontextmanager
async def open_engine(settings: LlmSettings) -> AsyncIterator[Engine]:
    """Imports only the client in use: gRPC takes longer to load than all the rest."""
    address, generation = settings.address, settings.generation
    timeout_s = min(_SETUP_TIMEOUT_S, settings.load.timeout_s)
    if address.protocol == "grpc":
        from kbench.llm.engines import triton_grpc

        async with triton_grpc.new_channel(address) as channel:
            yield await triton_grpc.connect(channel, address, generation, timeout_s)
    else:
        from kbench.llm.engines import http, openai, triton_http

        async with http.new_session(address) as session:
            connect = openai.connect if address.engine == "openai" else triton_http.connect
            yield await connect(http.Client(session, address), generation, timeout_s)
