"""The transports for botocore and requests, which both send through urllib3."""

import copy
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import wrapt

from budget_otel.providers import door
from budget_otel.providers.tee import Tee
from budget_otel.providers.wire import Changed, Wire, apply, shortened

_CHUNK = 2**16


class _Body(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A urllib3 response whose bytes go through a tee."""

    def __init__(self, raw: Any, tee: Tee) -> None:
        super().__init__(raw)
        self._self_tee, self._self_unread = tee, bytearray()
        self._self_chunks: Iterator[bytes] | None = None

    def _chunks(self, size: int | None) -> Iterator[bytes]:
        if self._self_chunks is None:
            raw = self.__wrapped__
            self._self_chunks = self._self_tee.follow(
                raw.stream(size, decode_content=True), lambda: raw.shutdown()
            )
        return self._self_chunks

    def stream(self, amt: int | None = _CHUNK, decode_content: bool | None = None) -> Iterator[bytes]:
        if self._self_unread:
            yield self.read(len(self._self_unread))
        while chunk := next(self._chunks(amt), b""):
            yield chunk

    def read(self, amt: int | None = None, *_args: Any, **_kwargs: Any) -> bytes:
        unread, size = self._self_unread, sys.maxsize if amt is None or amt < 0 else amt
        while len(unread) < size and (chunk := next(self._chunks(min(size, _CHUNK)), b"")):
            unread += chunk
        data = bytes(unread[:size])
        del unread[:size]
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readline(self, _size: int = -1) -> bytes:
        unread, searched = self._self_unread, 0
        while (end := unread.find(b"\n", searched)) < 0 and (chunk := next(self._chunks(_CHUNK), b"")):
            searched = len(unread)
            unread += chunk
        return self.read(end + 1 or len(unread))

    def readlines(self, _hint: int = -1) -> list[bytes]:
        return list(self)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __enter__(self) -> "_Body":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self._self_tee.closing()
        self.__wrapped__.close()


class _Prepared(Wire):
    """Both libraries have a prepared request with these fields, and a response with `raw` and `content`."""

    def __init__(self, send: Any, request: Any) -> None:
        self._send, self._request = send, request
        url = urlsplit(request.url)
        self.method, self.origin, self.path = (
            request.method,
            f"{url.scheme}://{url.netloc.rpartition('@')[2]}",
            unquote(url.path),
        )
        self.headers = {name.lower(): _text(value) for name, value in request.headers.items()}

    def body(self) -> bytes | None:
        body = self._request.body
        return (
            body.encode()
            if isinstance(body, str)
            else bytes(body)
            if isinstance(body, bytes | bytearray)
            else None
        )

    def buffer(self) -> None:
        if (body := self._request.body) is not None:
            parts = [body.read()] if hasattr(body, "read") else body
            self._request.body = b"".join(each.encode() if isinstance(each, str) else each for each in parts)

    def _with(self, changed: Changed) -> Any:
        request = copy.copy(self._request)
        request.headers = request.headers.copy()
        apply(request.headers, changed)
        if changed.body is not None:
            request.body = changed.body
        if changed.move is not None:
            request.url = changed.move(request.url)
        return request

    def error_body(self, response: Any) -> Any:
        return response.content

    def followed(self, response: Any, tee: Tee) -> Any:
        if response.headers.pop("content-encoding", None) or tee.edits:  # The tee decompresses it.
            response.headers.pop("content-length", None)
        response.raw = _Body(response.raw, tee)
        tee.await_reader(response.raw)
        return response


class _Botocore(_Prepared):
    def untouched(self) -> Any:
        return self._send(self._request)

    def send(self, changed: Changed) -> Any:
        request = self._with(changed)
        request.stream_output = True
        if changed.timeout is not None:
            context = getattr(request, "context", None) or {}
            usual = context.get("read_timeout") or getattr(context.get("client_config"), "read_timeout", None)
            request.context = {**context, "read_timeout": shortened(usual, changed.timeout)}
        response = self._send(request)
        response.raw.enforce_content_length = not self._request.stream_output
        return response

    def deliver(self, response: Any) -> Any:
        try:
            if not self._request.stream_output:
                _ = response.content
        except sys.modules["urllib3"].exceptions.HTTPError as error:  # As botocore's own `send` does.
            closed = sys.modules["botocore.exceptions"].ConnectionClosedError
            raise closed(error=error, request=self._request, endpoint_url=self._request.url) from error
        return response


class _Requests(_Prepared):
    def __init__(
        self, send: Any, request: Any, stream: bool = False, timeout: Any = None, *args: Any, **options: Any
    ) -> None:
        super().__init__(lambda each, seconds: send(each, stream=stream, timeout=seconds, **options), request)
        options.update(zip(("verify", "cert", "proxies"), args, strict=False))
        self._timeout = timeout

    def untouched(self) -> Any:
        return self._send(self._request, self._timeout)

    def send(self, changed: Changed) -> Any:
        timeout, left = self._timeout, changed.timeout
        if left is not None:
            both = timeout if isinstance(timeout, tuple) else (timeout, timeout)
            timeout = tuple(shortened(each if isinstance(each, int | float) else None, left) for each in both)
        return self._send(self._with(changed), timeout)

    def deliver(self, response: Any) -> Any:
        return response  # The session reads it.


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def send_botocore(send: Any, _session: Any, args: Any, kwargs: Any) -> Any:
    return door.send(_Botocore(send, *args, **kwargs)) if door.is_watching() else send(*args, **kwargs)


def send_requests(send: Any, _adapter: Any, args: Any, kwargs: Any) -> Any:
    return door.send(_Requests(send, *args, **kwargs)) if door.is_watching() else send(*args, **kwargs)
