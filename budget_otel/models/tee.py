"""Reads an httpx response along with its caller, and cuts it off at the deadline."""

import socket
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from time import monotonic
from typing import Any

from budget_otel.models.call import ModelCall
from budget_otel.models.stream import Reader


class Tee:
    """Calls `on_end` once: when the usage is known, or the response ends, fails, closes or is collected."""

    def __init__(
        self, call: ModelCall, reader: Reader, on_end: Callable[[BaseException | None], None]
    ) -> None:
        self._call, self._reader, self._on_end = call, reader, on_end
        self._deadline = call.deadline()
        self._timer: threading.Timer | None = None
        self._open, self._pulling = True, False

    def attach(self, response: Any) -> None:
        """Replace the methods that every way of reading a response uses. The tee keeps no reference to it."""
        pull, pull_async = response.iter_bytes, response.aiter_bytes
        close, close_async = response.close, response.aclose

        def iter_bytes(*args: Any, **kwargs: Any) -> Iterator[bytes]:
            return self._follow(pull(*args, **kwargs), response) if self._open else pull(*args, **kwargs)

        def aiter_bytes(*args: Any, **kwargs: Any) -> Any:
            return (
                self._follow_async(pull_async(*args, **kwargs)) if self._open else pull_async(*args, **kwargs)
            )

        def closing() -> None:
            self._closing()
            close()

        async def closing_async() -> None:
            self._closing()
            await close_async()

        vars(response).update(
            iter_bytes=iter_bytes, aiter_bytes=aiter_bytes, close=closing, aclose=closing_async
        )
        weakref.finalize(response, self._end, None).atexit = False

    def _follow(self, chunks: Iterator[bytes], response: Any) -> Iterator[bytes]:
        self._hang_up_on_time(response)
        with self._following():
            for chunk in chunks:
                if passed := self._take(chunk):
                    self._pulling = False
                    yield passed
                    self._pulling = True
        yield from self._rest()

    async def _follow_async(self, chunks: Any) -> AsyncIterator[bytes]:
        async with aclosing(chunks):
            with self._following():
                while (chunk := await self._in_time(anext(chunks, None))) is not None:
                    if passed := self._take(chunk):
                        self._pulling = False
                        yield passed
                        self._pulling = True
        for rest in self._rest():
            yield rest

    def _in_time(self, work: Any) -> Any:
        return work if self._deadline is None else self._call.in_time(work)

    @contextmanager
    def _following(self) -> Iterator[None]:
        self._pulling = True
        try:
            yield
        except BaseException as error:
            try:
                if self._open and isinstance(error, Exception):
                    self._call.check_time(error)
            finally:
                self._end(error)
            raise

    def _take(self, chunk: bytes) -> bytes:
        passed = self._reader.feed(chunk)
        if self._reader.complete:
            self._end(None)
        elif self._deadline is not None and monotonic() >= self._deadline:
            raise self._call.expired()
        return passed

    def _rest(self) -> list[bytes]:
        rest = self._reader.end()
        self._end(None)
        return [rest] if rest else []

    def _closing(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if not self._pulling:  # httpx closes a response at its end too, and then the reader has more to say.
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if self._open:
            self._open = False
            self._on_end(error)

    def _hang_up_on_time(self, response: Any) -> None:
        """A read timeout starts again with each chunk, so it alone cannot end a stream on time."""
        connection = response.extensions.get("network_stream")
        if self._deadline is not None and connection is not None and response.http_version == "HTTP/1.1":
            line = connection.get_extra_info("socket")
            self._timer = threading.Timer(self._deadline - monotonic(), _hang_up, [line])
            self._timer.daemon = True
            self._timer.start()


def _hang_up(line: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(line, socket.SHUT_RDWR)
