"""Posts JSON to an address that the user named. The address may be a secret, so no message holds it."""

import http.client
import ipaddress
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

import msgspec

from kbench.errors import BadInputError, KbenchError

_TIMEOUT_S = 30


class UnreachableError(KbenchError):
    pass


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """A redirect would take the body to a place that the user never named."""


def check_private_channel(url: str, option: str) -> None:
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and url.isascii() and url.isprintable() and " " not in url
    except ValueError:
        is_valid = False
    if not is_valid or parts.username is not None:
        raise BadInputError(f"{option} is not a plain URL such as https://host/path")
    if parts.scheme != "https" and not (parts.scheme == "http" and _is_loopback(url)):
        raise BadInputError(f"{option} must use https, unless it is on this machine")


def post_json(url: str, body: Any) -> int:
    """Returns the reply's status."""
    # A proxy would see plain HTTP that is meant for this machine alone.
    proxies = urllib.request.ProxyHandler({} if _is_loopback(url) else None)
    request = urllib.request.Request(url, msgspec.json.encode(body), {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(proxies, _NoRedirects).open(request, timeout=_TIMEOUT_S) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        error.close()
        return error.code
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UnreachableError(f"no reply ({getattr(reason, 'strerror', None) or type(reason).__name__})") from error


def _is_loopback(url: str) -> bool:
    host = urllib.parse.urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
