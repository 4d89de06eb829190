"""Where the server is and how to speak to it. Its address and key stay out of every result."""

import re
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from kbench.errors import BadInputError

PROTOCOLS = {"openai": ("chat", "completions"), "triton": ("generate-stream", "generate", "grpc")}
OPENAI_ROUTES = {"chat": "/chat/completions", "completions": "/completions"}
_MESSAGE_CHARACTERS = 400
_SEARCHED_CHARACTERS = 2000
_LONG_CHARACTERS = 8  # a secret this long does not occur in a message by chance
_MASKED_KEY = re.compile(r"[\w-]+\*{3,}[\w-]*")  # some servers quote the two ends of a key
_FOLDERS = re.compile(r"(?<![\w:/<])/(?!v\d+/)(?:[\w.~@+-]+/)+")
_RESOLVED_ADDRESS = re.compile(r"ipv[46]:\S+:\d+")  # as gRPC writes it


@dataclass(frozen=True, kw_only=True)
class ServerAddress:
    engine: str
    protocol: str | None  # None: Triton over HTTP, streaming if the model can
    base: SplitResult = field(repr=False)
    api_key: str | None = field(default=None, repr=False)

    def url(self, route: str) -> str:
        return self.base._replace(path=self.base.path + route).geturl()

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def redact(self, message: str) -> str:
        """A server's or library's message as one short line, without the key, the server's address or a path."""
        values = [pair.partition("=")[2] for pair in self.base.query.split("&")]  # some servers take the key there
        long_values = [form for value in values if len(value) >= _LONG_CHARACTERS for form in (value, unquote(value))]
        for secret in filter(None, [self.api_key, self.base.query, *long_values]):
            message = re.sub(_standing_alone(secret), "<hidden>", message)
        message = _FOLDERS.sub(".../", _MASKED_KEY.sub("<hidden>", message[:_SEARCHED_CHARACTERS]))
        message = _RESOLVED_ADDRESS.sub("<server>", message)
        message = re.sub(_standing_alone(self.base.hostname or "") + r"(\]?:\d+)?", "<server>", message)
        message = " ".join(message.split())
        return message if len(message) <= _MESSAGE_CHARACTERS else message[:_MESSAGE_CHARACTERS] + "..."


def parse_address(url: str, engine: str, protocol: str | None = None, api_key: str | None = None) -> ServerAddress:
    """Takes a bare host:port, a server's root, an API base or a whole OpenAI route. No message repeats the URL."""
    base = _split(url.strip())
    path, implied = base.path.rstrip("/"), None
    if base.scheme.startswith("grpc"):
        implied = "grpc"
    elif engine == "openai":
        implied = next((name for name, route in OPENAI_ROUTES.items() if path.endswith(route)), None)
        path = path.removesuffix(OPENAI_ROUTES[implied]) if implied else path or "/v1"
    else:
        path = path.removesuffix("/v2")
    if implied and protocol and implied != protocol:
        raise BadInputError(f"the URL is one for {implied}, but --protocol is {protocol}")
    protocol = protocol or implied or ("chat" if engine == "openai" else None)
    if protocol and protocol not in PROTOCOLS[engine]:
        raise BadInputError(f"the {engine} engine speaks {', '.join(PROTOCOLS[engine])}, and not {protocol}")
    return ServerAddress(engine=engine, protocol=protocol, base=base._replace(path=path), api_key=checked_key(api_key))


def _split(url: str) -> SplitResult:
    try:
        base = urlsplit(url if "://" in url else f"http://{url}")
        has_host = bool((base.hostname or "").encode("idna"))
        usable = base.scheme in ("http", "https", "grpc", "grpcs") and has_host and base.port != 0
    except ValueError:
        usable = False
    if not usable or " " in url:
        raise BadInputError("the server's URL is not of the form http://HOST:PORT, https://HOST or grpc://HOST:PORT")
    if "@" in base.netloc:
        raise BadInputError("the server's URL holds a user name; give a key with --api-key or KBENCH_API_KEY")
    return base


def checked_key(api_key: str | None) -> str | None:
    api_key = (api_key or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise BadInputError("the API key holds a line break or a character outside ASCII; copy it again")
    return api_key or None


def _standing_alone(text: str) -> str:
    """A pattern for `text`. A short one, such as the key "x", must not be found inside every other word."""
    return re.escape(text) if len(text) >= _LONG_CHARACTERS else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
