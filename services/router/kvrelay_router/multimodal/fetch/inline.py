"""Files that come inside a request. Their content says what they are, so a MIME type is ignored."""

import binascii
from urllib.parse import unquote, unquote_to_bytes

from kvrelay_router.core.field_checks import invalid
from kvrelay_router.runtime.offload import yield_gil

# Decoding holds the GIL, so other threads run between slices.
_SLICE_CHARACTERS = 2**18
_MAX_HEADER_CHARACTERS = 1024
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_IGNORED = b" \t\r\n="


def decode_data_url(url: str, field: str) -> bytes:
    comma = url.find(",", 0, _MAX_HEADER_CHARACTERS)
    if comma < 0:
        raise invalid(field, "is a data URL with no comma: write data:image/png;base64,…")
    if "base64" not in url[:comma].lower().replace(" ", "").split(";"):
        raise invalid(field, "is a data URL without base64: write data:image/png;base64,…")
    return decode_base64(url, field, comma + 1)


def decode_base64(text: str, field: str, start: int = 0) -> bytes:
    """In either alphabet, with or without line breaks, padding and percent escapes."""
    pieces, rest = [], b""
    try:
        while start < len(text):
            stop = start + _SLICE_CHARACTERS
            if (escape := text.find("%", stop - 2, stop)) >= 0:
                stop = escape
            letters = rest + unquote_to_bytes(text[start:stop]).translate(_TO_STANDARD, _IGNORED)
            whole = len(letters) - len(letters) % 4
            pieces.append(binascii.a2b_base64(letters[:whole], strict_mode=True))
            start, rest = stop, letters[whole:]
            yield_gil()
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise invalid(field, "is neither a URL nor whole, valid base64") from None
    return b"".join(pieces)


def path_of_file_url(url: str, field: str) -> str:
    path = url[len("file:") :].removeprefix("//localhost").removeprefix("//")
    if not path.startswith("/"):
        raise invalid(field, "must be a file URL with no host, as in file:///photos/cat.png")
    return unquote(path)
