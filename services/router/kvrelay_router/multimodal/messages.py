"""The messages between the router and a decoding process: JSON and bytes, never code."""

import json
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvrelay.core.media_layout import MediaLayout, Run, View
from kvrelay_router.multimodal.splicing import Placed, Spliced

_LENGTH = struct.Struct("<Q")
_MAX_FIELD_BYTES = 32 << 20


class JobMessage(NamedTuple):
    fields: dict[str, Any]
    blobs: Sequence[bytes] = ()


def send(peer: socket.socket, message: JobMessage) -> None:
    head = json.dumps([message.fields, [len(blob) for blob in message.blobs]]).encode()
    for part in (_LENGTH.pack(len(head)) + head, *message.blobs):
        peer.sendall(part)


def receive(peer: socket.socket, max_blob_bytes: int) -> JobMessage:
    """Raises `OSError` if the peer is gone, and `ValueError` or `TypeError` for a bad message."""
    (length,) = _LENGTH.unpack(_read(peer, _LENGTH.size))
    if length > _MAX_FIELD_BYTES:
        raise ValueError(f"{length} bytes of fields")
    fields, lengths = json.loads(_read(peer, length))
    if sum(map(abs, lengths)) > max_blob_bytes:
        raise ValueError(f"{sum(lengths)} bytes of blobs")
    return JobMessage(dict(fields), [_read(peer, length) for length in lengths])


def _read(peer: socket.socket, length: int) -> bytes:
    # One call unless a signal comes, so nothing is copied while the GIL is held.
    data = b""
    while len(data) < length:
        if not (more := peer.recv(length - len(data), socket.MSG_WAITALL)):
            raise ConnectionError("the peer has gone")
        data += more
    return data


def prompt_message(prompt: Spliced, **more: Any) -> JobMessage:
    layout = prompt.layout
    fields = {
        "tokens": prompt.tokens,
        "items": [item._asdict() | {"digest": item.digest.hex()} for item in prompt.items],
        "runs": [(run.start, run.stop, run.digest.hex(), run.row) for run in layout.runs],
        "numbers": (layout.first_placed, layout.next_position, layout.cross_prefix),
        "views": layout.views,
    }
    return JobMessage(fields | more, [layout.positions])


def read_prompt(message: JobMessage) -> Spliced:
    fields, (positions,) = message
    items = [Placed(**item | {"digest": bytes.fromhex(item["digest"])}) for item in fields["items"]]
    runs = (Run(start, stop, bytes.fromhex(name), row) for start, stop, name, row in fields["runs"])
    first_placed, next_position, cross_prefix = fields["numbers"]
    views = tuple(View(*view) for view in fields["views"])
    layout = MediaLayout(tuple(runs), first_placed, positions, next_position, cross_prefix, views)
    return Spliced(fields["tokens"], items, layout)
