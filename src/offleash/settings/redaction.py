"""Taking API keys out of settings, before those are shown or written down."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

_URL = re.compile(r"(?<![a-z0-9+.-])[a-z][a-z0-9+.-]*://\S+", re.IGNORECASE)
_PARTS = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*://)?(?:(?P<user>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<rest>.*)",
    re.IGNORECASE | re.DOTALL,
)
_HOST = re.compile(r"(?:[\w.-]*|\[[\da-fA-F:.]+\])(?::\d{1,5})?")
# Nothing tells a key from another part of a path, so only these are shown.
_USUAL_SEGMENT = re.compile(r"|v\d(?:alpha|beta)?|api|openai|chat|completions")
_SECRET_NAME = re.compile(r"(?:key|token|auth|authorization|headers)$|secret|passw|credential", re.IGNORECASE)


def redacted_url(url: str) -> str:
    """Return an address, with or without its scheme, with all hidden that could be a key."""
    parts = _parts(url)
    if not _HOST.fullmatch(parts["host"]):
        return parts["scheme"] + HIDDEN
    segments = (each if _USUAL_SEGMENT.fullmatch(each) else HIDDEN for each in parts["path"].split("/"))
    user = parts["user"] and f"{HIDDEN}@"
    rest = parts["rest"] and parts["rest"][0] + HIDDEN
    return f"{parts['scheme']}{user}{parts['host']}{'/'.join(segments)}{rest}"


def redacted_text(text: str) -> str:
    return _URL.sub(lambda url: redacted_url(url[0]), text)


def redacted_setting(name: str, value: Any) -> Any:
    if name == "vllm_option" and value:
        return _redacted_option(value) if isinstance(value, Mapping) else HIDDEN
    if isinstance(value, list):
        return [redacted_setting(name, each) for each in value]
    if isinstance(value, str) and (name == "server" or _URL.fullmatch(value.strip())):
        return redacted_url(value)
    return value


def keys_in_url(url: str) -> list[str]:
    """Return the parts of an address that `redacted_url` hides."""
    parts = _parts(url)
    segments = [each for each in parts["path"].split("/") if not _USUAL_SEGMENT.fullmatch(each)]
    keys = [*parts["user"].split(":"), *segments, *re.split("[?#&=]", parts["rest"])]
    return [*keys, *map(unquote, keys)]


def keys_in_options(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Yield the keys among vLLM's options, at any depth."""
    value = _parsed(value)
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from keys_in_options(each, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from keys_in_options(each, is_secret)
    elif isinstance(value, str):
        if is_secret:
            yield value
        for url in _URL.findall(value):
            yield from keys_in_url(url)


def without_keys(text: str, keys: Iterable[str]) -> str:
    """Return another program's words with these keys hidden."""
    for key in sorted(filter(None, keys), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(key)}(?![^\W_])", HIDDEN, text)
    return text


def without_keys_of(text: str, arguments: Iterable[str]) -> str:
    """Return a message with the keys hidden in those URLs that it quotes from the command line."""
    urls = (url for argument in arguments for url in _URL.findall(argument))
    for url in sorted(urls, key=len, reverse=True):
        # A URL that was taken for a path has lost a slash.
        for quoted in (url, url.replace("://", ":/").rstrip("/")):
            text = text.replace(quoted, redacted_url(url))
    return text


def _redacted_option(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            name: HIDDEN if _SECRET_NAME.search(str(name)) else _redacted_option(each)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return list(map(_redacted_option, value))
    if isinstance(value, str) and any(keys_in_options(value)):
        parsed = _parsed(value)
        return redacted_text(value) if isinstance(parsed, str) else json.dumps(_redacted_option(parsed))
    return value


def _parsed(value: Any) -> Any:
    """Return the object that an option holds as JSON text, or else the option as it is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _parts(url: str) -> dict[str, str]:
    parts = _PARTS.fullmatch(url.strip())
    assert parts  # Every part is optional.
    return parts.groupdict("")
