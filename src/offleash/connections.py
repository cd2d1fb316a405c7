"""How to reach a server that the user has named."""

import os
from typing import Any

import httpx

from offleash.errors import OffleashError

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


def key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OffleashError(f"{variable} holds a character that a key cannot have. Copy it again.")
    return key


def client_options(url: str, key: str) -> dict[str, Any]:
    """Arguments of an httpx client. No proxy stands between us and this machine."""
    return {
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "trust_env": httpx.URL(url).host not in _THIS_MACHINE,
    }
