"""What a worker and its grammar processes say to each other: one reply to each request."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple, get_args

from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import InvalidRequest

LENGTH = struct.Struct("<I")


class LoadVocabulary(NamedTuple):
    tokenizer_folder: Path
    vocab_size: int


class Fork(NamedTuple):
    """Comes with a socket, on which the new process replies."""


class Compile(NamedTuple):
    grammar: Grammar


class Begin(NamedTuple):
    stop_token_ids: frozenset[int]


class Replay(NamedTuple):
    tokens: list[int]


class Advance(NamedTuple):
    """Takes in tokens as `Replay` does, and gives the `NextTokens`."""

    tokens: list[int]


class Preview(NamedTuple):
    """Takes in nothing, and gives what would follow each token, as far as they are allowed.

    In its `NextTokens`, `forced` has the forced token or `MASKED` for each, and `mask` their masks.
    """

    tokens: list[int]


MASKED = -1

Request = LoadVocabulary | Fork | Compile | Begin | Replay | Advance | Preview


class NextTokens(NamedTuple):
    forced: list[int]  # the process has already taken these in
    mask: bytes | None  # of the token after them, lowest bit first; None if not computed yet


class GrammarReply(NamedTuple):
    result: NextTokens | int | None  # a new process's first reply is its pid
    error: InvalidRequest | None
    cpu_seconds: float  # since the process began
    resident_bytes: int


_REQUESTS = {kind.__name__: kind for kind in get_args(Request)}


def encode_request(request: Request) -> bytes:
    fields: list[Any] = list(request)
    match request:
        case LoadVocabulary(folder, vocab_size):
            fields = [str(folder), vocab_size]
        case Compile(grammar):
            fields = [grammar.kind, grammar.text]
        case Begin(stop_token_ids):
            fields = sorted(stop_token_ids)
    return _framed([type(request).__name__, fields])


def decode_request(body: bytes) -> Request:
    name, fields = json.loads(body)
    if (kind := _REQUESTS[name]) is LoadVocabulary:
        return LoadVocabulary(Path(fields[0]), fields[1])
    if kind is Compile:
        return Compile(Grammar(*fields))
    request: Request = Begin(frozenset(fields)) if kind is Begin else kind(*fields)
    return request


def encode_reply(reply: GrammarReply) -> bytes:
    result, mask = reply.result if isinstance(reply.result, NextTokens) else (reply.result, None)
    error = [reply.error.message, reply.error.param] if reply.error else None
    return _framed([result, error, reply.cpu_seconds, reply.resident_bytes], mask or b"")


def decode_reply(body: bytes) -> GrammarReply:
    text, _, mask = body.partition(b"\n")
    result, error, cpu_seconds, resident_bytes = json.loads(text)
    if isinstance(result, list):
        result = NextTokens(result, mask or None)
    return GrammarReply(
        result, InvalidRequest(*error) if error else None, cpu_seconds, resident_bytes
    )


def _framed(fields: list[Any], mask: bytes = b"") -> bytes:
    """Its length, a line of JSON, and the mask as it is."""
    body = json.dumps(fields).encode() + b"\n" + mask
    return LENGTH.pack(len(body)) + body
