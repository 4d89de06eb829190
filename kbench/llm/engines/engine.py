"""What the load generator needs from a client."""

from typing import Protocol

from kbench.llm.exchange import Exchange, Prompt
from kbench.results.result import Notice


class Engine(Protocol):
    model: str
    protocol: str
    notices: list[Notice]

    async def generate(self, prompt: Prompt, exchange: Exchange) -> None:
        """Send one request and record its reply. Raises RequestError unless the reply is whole."""
