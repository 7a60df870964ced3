"""Web origins, spelled as browsers send them: scheme://host[:port]."""

import json
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from kvrelay.errors import SetupError

ANY_ORIGIN = "*"

_DEFAULT_PORTS = {"http": 80, "https": 443}


def origin_of(url: str) -> str | None:
    """In lower case and without a default port. None if the URL names no scheme or no host."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    if not (parts.scheme and host and re.fullmatch(r"[a-z0-9._:-]+", host)):
        return None
    origin = f"{parts.scheme}://[{host}]" if ":" in host else f"{parts.scheme}://{host}"
    return origin if port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f"{origin}:{port}"


def parse_allowed_origins(values: Sequence[str]) -> list[str]:
    """Takes origins separated by spaces or commas, or a JSON list as vLLM does."""
    text = " ".join(values).strip()  # a variable arrives split at its spaces, even within a list
    if not text.startswith("["):
        return [_checked(entry) for entry in text.replace(",", " ").split()]
    try:
        return [_checked(str(entry)) for entry in json.loads(text)]
    except json.JSONDecodeError:
        raise SetupError(
            f'--allowed-origins {text!r} is not one JSON list, such as ["https://app.example"].'
        ) from None


def _checked(entry: str) -> str:
    if entry == ANY_ORIGIN:
        return entry
    if entry.lower() == "null":
        raise SetupError(
            "--allowed-origins cannot list null, which any site can send. Serve the page over "
            "http://localhost and list that, or allow every site with *."
        )
    origin = origin_of(entry)
    if origin is None or not re.fullmatch(r"[^/]+://[^/?#@]+/?", entry):
        raise SetupError(
            f"--allowed-origins {entry!r} is not an origin. Write scheme://host[:port] in ASCII, "
            "with no path or wildcard, as in https://app.example or http://localhost:3000."
        )
    return origin
