"""Reads a batch's input, one line at a time. A bad line is a value here, not an exception."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import orjson

from kvrelay.errors import SetupError

ID_PREFIX = "batch_req_"
# A file from someone else must not reach the admin routes.
ROUTES = tuple(
    f"/v1/{name}"
    for name in (
        *("chat/completions", "completions", "responses", "messages"),
        *("embeddings", "classify", "rerank", "score"),
    )
)
_MAX_LINE_CHARACTERS = 256 << 20
_PADDING = " \t\n\ufeff"  # files joined with `cat` have a BOM at the start of each


@dataclass(frozen=True)
class Request:
    id: str  # follows from the line's content, which is how a later run knows that it is done
    custom_id: str | int
    route: str
    body: bytes


@dataclass(frozen=True)
class BadLine:
    id: str
    custom_id: str | int | None
    code: str
    message: str


class _Invalid(Exception):
    def __init__(self, code: str, message: str) -> None:
        self.code, self.message = code, message


def read_lines(path: Path) -> Iterator[Request | BadLine]:
    if not path.is_file():  # a pipe could not be read a second time
        raise SetupError(f"{path} is not a file. Give -i a file with one JSON request a line.")
    try:
        # Bytes that are not UTF-8 become surrogates, which fail only their own line's JSON.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from _parse_lines(file)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None


def _parse_lines(file: TextIO) -> Iterator[Request | BadLine]:
    copies: Counter[bytes] = Counter()
    first_lines: dict[str | int, int] = {}

    def new_id(content: bytes) -> str:
        digest = hashlib.sha256(content).digest()
        copies[digest] += 1
        return ID_PREFIX + hashlib.sha256(b"%b%d" % (digest, copies[digest])).hexdigest()[:32]

    for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
        is_cut = len(text) == _MAX_LINE_CHARACTERS and not text.endswith("\n")
        if is_cut:
            _skip_line(file)
        if not (text := text.strip(_PADDING)):
            continue
        custom_id = None
        content = text.encode(errors="surrogateescape")
        try:
            if is_cut:
                raise _Invalid("line_too_long", f"It is over {_MAX_LINE_CHARACTERS:,} characters.")
            fields, content = _parse_object(content)
            custom_id = _custom_id(fields)
            route, body = _route(fields), _body(fields)
            if (first := first_lines.setdefault(custom_id, number)) != number:
                raise _Invalid("duplicate_custom_id", f"Line {first} has the same custom_id.")
        except _Invalid as error:
            yield BadLine(new_id(content), custom_id, error.code, f"Line {number}: {error.message}")
        else:
            yield Request(new_id(content), custom_id, route, body)


def _skip_line(file: TextIO) -> None:
    while (piece := file.readline(_MAX_LINE_CHARACTERS)) and not piece.endswith("\n"):
        pass


def _parse_object(content: bytes) -> tuple[dict[str, Any], bytes]:
    """The fields, and a form of them that spacing and the order of keys do not change."""
    try:
        fields = orjson.loads(content)
        canonical = orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
        reason = getattr(error, "msg", error)
        raise _Invalid(
            "invalid_json_line", f"It is not one whole request in UTF-8 JSON: {reason}."
        ) from None
    if not isinstance(fields, dict):
        raise _Invalid("invalid_json_line", "It must be an object with custom_id, url and body.")
    return {key.lower(): value for key, value in fields.items()}, canonical


def _custom_id(fields: dict[str, Any]) -> str | int:
    custom_id = fields.get("custom_id")
    if isinstance(custom_id, bool) or not isinstance(custom_id, str | int) or custom_id == "":
        raise _Invalid("missing_custom_id", "It needs a custom_id: a string that names the result.")
    return custom_id


def _route(fields: dict[str, Any]) -> str:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise _Invalid("invalid_method", "The method must be POST.")
    route = "/v1/" + str(fields.get("url")).lower().strip("/ ").removeprefix("v1/")
    if route not in ROUTES:
        raise _Invalid("invalid_url", f"The url must be one of {', '.join(ROUTES)}.")
    return route


def _body(fields: dict[str, Any]) -> bytes:
    body = fields.get("body")
    if not isinstance(body, dict):
        raise _Invalid("invalid_body", "The body must be a JSON object.")
    # A result is one whole reply, and streaming does not change its content.
    return orjson.dumps({k: v for k, v in body.items() if k not in ("stream", "stream_options")})
