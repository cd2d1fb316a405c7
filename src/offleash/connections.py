"""Setting up an HTTP client for a server that the user has named."""

import os
from typing import Any

import httpx

from offleash.errors import OffleashError

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


def api_key_from_env(variable: str) -> str:
    """Return the API key in an environment variable, or an empty string if there is none."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OffleashError(f"{variable} holds a character that a key cannot have. Copy it again.")
    return key


def client_options(url: str, key: str) -> dict[str, Any]:
    """Return the keyword arguments of an httpx client. Requests to this machine bypass any proxy."""
    return {
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "trust_env": httpx.URL(url).host not in _THIS_MACHINE,
        "auth": _keep_path_from_logs,
    }


class _LoggedWithoutPath(httpx.URL):
    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}"


def _keep_path_from_logs(request: httpx.Request) -> httpx.Request:
    """Hide the URL's path, which may hold a key, from httpx's log of each request."""
    request.url = _LoggedWithoutPath(request.url)
    return request
