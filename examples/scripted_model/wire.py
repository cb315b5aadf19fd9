"""Responses as bytes: JSON, and the three framings of a stream."""

import base64
import json
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from .reply import Reply

JSON = "application/json"
SSE = "text/event-stream"
AWS_EVENTS = "application/vnd.amazon.eventstream"


@dataclass
class Response:
    status: int
    #: A whole body, or a stream's events.
    content: bytes | Iterable[bytes]
    content_type: str = JSON
    headers: dict = field(default_factory=dict)
    #: Says how slowly to send it, and whether compressed.
    reply: Reply = field(default_factory=Reply)


def encoded(body):
    return json.dumps(body).encode()


def server_sent(events, end="\n\n"):
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        yield f"{name}data: {event if event == '[DONE]' else json.dumps(event)}{end}".encode()


def json_array(events):
    for number, event in enumerate(events):
        yield (b",\r\n" if number else b"[") + json.dumps(event, indent=2).encode()
    yield b"]"


def aws_frame(event_type, payload):
    fields = {":event-type": event_type, ":content-type": JSON, ":message-type": "event"}
    string_type = 7
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), string_type, len(value)) + value.encode()
        for name, value in fields.items()
    )
    content = headers + encoded(payload)
    # The total also counts the two lengths and the two checksums.
    return with_checksum(with_checksum(struct.pack(">II", len(content) + 16, len(headers))) + content)


def with_checksum(data):
    return data + zlib.crc32(data).to_bytes(4)


def aws_chunk(event):
    """InvokeModel wraps each of the model's own events in base64."""
    return aws_frame("chunk", {"bytes": base64.b64encode(encoded(event)).decode()})
