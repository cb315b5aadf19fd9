"""Reads usage from a response's bytes as they pass to the caller."""

import json
import re
from contextlib import suppress
from typing import Any

from budget_otel.models.estimate import text_tokens
from budget_otel.models.responses import spend_in
from budget_otel.models.spend import Spend

# Inside a JSON string a quote is escaped, so no model's text can match these.
_WORTH_PARSING = re.compile(rb'_tokens"|"length"')
_OUTPUT = re.compile(
    rb'"(?:text|content|delta|thinking|reasoning\w*|partial_json|arguments|refusal)"'
    rb': ?"([^"\\]*(?:\\.[^"\\]*)*)"'
)
_MAX_UNREAD = 2**21


class Reader:
    """Follows server-sent events, or one JSON body. Only the few events that carry usage are parsed."""

    def __init__(self, events: bool, hide_usage: bool = False) -> None:
        self.events = events
        self._hide_usage = hide_usage
        self._partial = b""
        self._unread: list[bytes] = []
        self._unread_size = self._output = 0
        self._body: dict[str, Any] = {}
        self._truncated = False
        #: Whether the usage that has been seen is final.
        self.complete = False

    def feed(self, chunk: bytes) -> bytes:
        """Take the next bytes, and return what the caller gets of them."""
        if not self.events:
            self._unread.append(chunk)
            return chunk
        lines = self._partial + chunk
        cut = lines.rfind(b"\n") + 1
        lines, self._partial = lines[:cut], lines[cut:]
        self._unread.append(lines)
        self._unread_size += cut
        if self._unread_size > _MAX_UNREAD:
            self._count_output()
        if b'_tokens"' in lines or b'"length"' in lines:
            lines = b"".join([line for line in lines.splitlines(keepends=True) if self._read(line)])
        return lines if self._hide_usage else chunk

    def end(self) -> bytes:
        """The body has ended. Returns what the caller has yet to get."""
        if self.events:
            rest, self._partial = self._partial, b""
            keep = self._read(rest)
            self.complete |= "choices" in self._body
            return rest if keep and self._hide_usage else b""
        with suppress(ValueError):
            if isinstance(body := json.loads(b"".join(self._unread)), dict):
                self._body, self.complete = body, True
        return b""

    def _read(self, line: bytes) -> bool:
        """Returns whether the caller may see the line."""
        if not (line.startswith(b"data:") and _WORTH_PARSING.search(line)):
            return True
        try:
            return self.event(json.loads(line[5:]))
        except ValueError:
            return True

    def event(self, event: Any) -> bool:
        """Take one parsed event. Returns False for a chunk that has nothing but usage."""
        with suppress(AttributeError, KeyError, TypeError):
            kind = event.get("type", "")
            if kind == "message_start":
                self._body = event["message"]
            elif kind == "message_delta":
                usage = {name: n for name, n in event["usage"].items() if n is not None}
                self._body = {**self._body, **event["delta"], "usage": {**self._body["usage"], **usage}}
                self.complete = True
            elif "response" in event:
                self._body = event["response"]
                self.complete = kind in ("response.completed", "response.incomplete", "response.failed")
            else:
                choices = event["choices"] or ()
                self._truncated |= any(each.get("finish_reason") == "length" for each in choices)
                if event.get("usage"):
                    self._body, self.complete = event, not choices
                    return not self.complete
        return True

    def _count_output(self) -> int:
        unread, self._unread, self._unread_size = b"".join(self._unread), [], 0
        pieces = [piece for piece in _OUTPUT.findall(unread) if piece]
        self._output += max(len(pieces), text_tokens(b"".join(pieces).decode(errors="replace")))
        return self._output

    def spend(self) -> tuple[Spend | None, bool]:
        """What has been reported, and whether that is the whole usage."""
        spend = spend_in(self._body)
        if spend is not None:
            spend.truncated |= self._truncated
        return spend, spend is not None and self.complete

    def guess(self, input_tokens: int) -> Spend:
        """The usage that was reported, raised to a high estimate of what arrived."""
        spend = self.spend()[0] or Spend(input_tokens, id=self._body.get("id"), truncated=self._truncated)
        spend.output = max(spend.output, self._count_output())
        return spend
