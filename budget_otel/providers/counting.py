"""Asks a provider's counting endpoint for the size of a request, by the request's own client."""

import json
import re
from collections.abc import Mapping
from functools import partial
from time import monotonic

from budget_otel.models.spend import Model, number
from budget_otel.providers.dialect import Dialect
from budget_otel.providers.wire import Changed, Wire, changed
from budget_otel.runs import loops
from budget_otel.values.recent import Recent

_PATIENCE = 10.0
#: Seconds for which a server is not asked again: if it has no such endpoint, and after any other failure.
_ABSENT, _FAILED = 3_600, 10
_NO_ENDPOINT = (401, 403, 404, 405, 501)
_silent_until: Recent[Model, float] = Recent(2_000)


class Counter:
    """A failure changes nothing: the estimate stands."""

    def __init__(self, wire: Wire, dialect: Dialect, headers: Mapping[str, str]) -> None:
        self._wire, self._dialect, self._headers = wire, dialect, headers
        silent = monotonic() < (_silent_until.get(dialect.ask.model) or 0)
        dialect.ask.countable = not silent and dialect.counts_at() is not None

    def count(self, deadline: float | None) -> None:
        try:
            response = self._wire.send(self._request(deadline))
            self._read(self._wire.status(response), self._wire.error_body(response))
        except Exception:
            self._read(0, b"")

    async def count_async(self, deadline: float | None) -> None:
        async def ask() -> None:
            response = await self._wire.send(request)
            self._read(self._wire.status(response), await self._wire.error_body(response))

        try:
            request = self._request(deadline)
            await loops.before(monotonic() + (request.timeout or 0), ask(), TimeoutError)
        except Exception:
            self._read(0, b"")

    def _request(self, deadline: float | None) -> Changed:
        end = self._dialect.counts_at()
        assert end is not None
        left = _PATIENCE if deadline is None else min(_PATIENCE, max(deadline - monotonic(), 0.001) / 4)
        # A key for retries belongs to the real request.
        headers = {**self._headers, "idempotency-key": ""}
        body = self._dialect.to_count()
        return changed(self._wire, headers, body, partial(_moved, *end))._replace(timeout=left)

    def _read(self, status: int, content: bytes) -> None:
        ask, reply = self._dialect.ask, json.loads(content) if status == 200 else None
        if tokens := max(number(reply, name) for name in ("input_tokens", "inputTokens", "totalTokens")):
            ask.input = ask.input.counted(tokens)
        else:
            ask.countable = False
            _silent_until.put(ask.model, monotonic() + (_ABSENT if status in _NO_ENDPOINT else _FAILED))


def _moved(old: str, new: str, url: str) -> str:
    path, _, query = url.partition("?")
    query = "&".join(each for each in query.split("&") if each != "alt=sse")
    return re.sub(f"(?:{old})/?$", new, path) + f"?{query}" * bool(query)
