"""Pictures for `kvrelay chat`."""

import base64
import mimetypes
import os
import shlex
from pathlib import Path
from typing import Any

from kvrelay.errors import SetupError


def image_part(place: str) -> dict[str, Any]:
    """Of a message, for a file or a URL."""
    url = place
    if not place.startswith(("http://", "https://", "data:")):
        path = _as_typed(place)
        try:
            content = base64.b64encode(path.read_bytes()).decode()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise SetupError(f"The image {place} cannot be read: {reason}.") from None
        url = f"data:{mimetypes.guess_type(path)[0] or 'image/png'};base64,{content}"
    return {"type": "image_url", "image_url": {"url": url}}


def _as_typed(place: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    try:
        (unquoted,) = shlex.split(place)
    except ValueError:
        unquoted = place
    return Path(os.path.expanduser(place if os.path.exists(place) else unquoted))
