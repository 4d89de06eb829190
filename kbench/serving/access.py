"""Who may call the server. Imports no torch."""

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from kbench.errors import BadInputError
from kbench.llm.address import checked_key
from kbench.serving.schemas import HttpError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def key_for_binding(host: str, given_key: str | None) -> str | None:
    """The key that callers must send, read as `kbench llm` reads it."""
    api_key = checked_key(given_key)
    if given_key is not None and not api_key:
        raise BadInputError("--api-key is empty")
    if not api_key and not is_loopback(host):
        raise BadInputError(f"--host {host!r} can be reached from other machines; set KBENCH_API_KEY or --api-key")
    return api_key


def check_caller(headers: Mapping[str, str], api_key: str | None) -> None:
    if api_key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), api_key.encode()):
            raise HttpError(401, "send the server's API key as the header Authorization: Bearer KEY")
    # A web page can make its visitor's browser call loopback, under the page's origin or its own host name.
    elif "origin" in headers or not is_loopback(_host_name(headers.get("host", "localhost"))):
        raise HttpError(403, "a request from a web page or for another host name needs a server with an API key")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
