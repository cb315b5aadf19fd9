"""A model request as an HTTP exchange. The Anthropic and OpenAI adapters share this."""

import socket
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, suppress
from time import monotonic
from typing import Any

from budget_otel.models.call import ModelCall
from budget_otel.models.policy import HELD
from budget_otel.models.spend import Spend
from budget_otel.models.stream import Reader
from budget_otel.run import Run

_PHASES = ("connect", "read", "write", "pool")


def unmeterable(run: Run, path: str, spends_tokens: bool) -> None:
    """Called for a request that costs money, but whose cost no response will tell."""
    bounded = (*HELD, "model_calls") if spends_tokens else ("usd",)
    for account in run._accounts:
        if not account.shadow and any(counter in account.limits for counter in bounded):
            raise RuntimeError(
                f"{path} cannot be metered, so the limits of {account.policy.name!r} could not hold. Call it "
                "with a client that is not budgeted, in a tool with a fixed price: @traced_budget(usd=...)."
            )
    run._meter.unmetered()


def shortened(timeouts: dict[str, float | None], left: float) -> dict[str, float]:
    return {phase: min(timeouts.get(phase) or left, left) for phase in _PHASES}


class Exchange(ModelCall):
    """Its work returns an httpx response, or an object with one as `http_response`."""

    hide_usage = False
    #: Whether the reply is fetched later, by a request that cannot be tied to this one.
    detached = False
    _timer: threading.Timer | None = None
    _reading = False

    def finish(self, error: BaseException | None, result: Any = None) -> None:
        response = getattr(result, "http_response", result)
        if response is None:
            super().finish(error)
        elif not response.is_success:
            self._hurry_retry(response.headers)
            self.report(None, retryable=True)
            self.close(Rejected())
        else:
            self.request.answered = True
            events = self.ask.streams or "event-stream" in response.headers.get("content-type", "")
            self._reader = Reader(events, self.hide_usage)
            self._open = True
            if response.is_stream_consumed:
                self._reader.feed(response.content)
                self._reader.end()
                self._end(None)
            else:
                self._tee(response)

    def _hurry_retry(self, headers: Any) -> None:
        """The SDK sleeps before it retries, for as long as the provider asks or up to 8 s."""
        if (deadline := self.deadline()) is not None:
            left = max(deadline - monotonic(), 0.001)
            try:
                asked = float(headers.get("retry-after-ms", 0)) / 1000 or float(headers.get("retry-after", 0))
            except ValueError:
                asked = left
            if asked >= left or (not asked and left < 8):
                headers["retry-after-ms"] = f"{min(asked or 1, left) * 1000 + 1:.0f}"

    def _so_far(self) -> Spend:
        spend = self._reader.guess(self.ask.input.tokens)
        if self.detached:
            spend.output = self.longest_output()
        elif self._reader.events:
            spend.output = min(spend.output, self.longest_output())
        elif not spend.output:  # The whole reply was written, but nobody read it.
            spend.output = self.guess().output
        return spend

    def _end(self, error: BaseException | None) -> None:
        if self._open:
            self._open = False
            spend, whole = self._reader.spend()
            self.report(spend if whole else self._so_far(), metered=whole)
            self.close(error)

    def _tee(self, response: Any) -> None:
        """Read along with the caller. These are the methods that every way of reading a response uses."""
        self.request.so_far = self._so_far
        self.run._unfinished.add(self.request)
        weakref.finalize(response, self._end, None).atexit = False
        pull, pull_async = response.iter_bytes, response.aiter_bytes
        close, close_async = response.close, response.aclose
        deadline = self.deadline()

        def iter_bytes(*args: Any, **kwargs: Any) -> Iterator[bytes]:
            if not self._open:
                yield from pull(*args, **kwargs)
                return
            self._cut_off_at(deadline, response)
            try:
                self._reading = True
                for chunk in pull(*args, **kwargs):
                    if passed := self._take(chunk, deadline):
                        self._reading = False
                        yield passed
                        self._reading = True
            except BaseException as error:
                self._fail(error, close)
                raise
            if rest := self._drain():
                yield rest

        async def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
            async with aclosing(pull_async(*args, **kwargs)) as chunks:
                if not self._open:
                    async for chunk in chunks:
                        yield chunk
                    return
                try:
                    self._reading = True
                    while (
                        chunk := await (
                            anext(chunks, None) if deadline is None else self.in_time(anext(chunks, None))
                        )
                    ) is not None:
                        if passed := self._take(chunk, deadline):
                            self._reading = False
                            yield passed
                            self._reading = True
                except BaseException as error:
                    self._fail(error, None)
                    raise
            if rest := self._drain():
                yield rest

        def closing() -> None:
            self._closing()
            close()

        async def closing_async() -> None:
            self._closing()
            await close_async()

        vars(response).update(
            iter_bytes=iter_bytes, aiter_bytes=aiter_bytes, close=closing, aclose=closing_async
        )

    def _take(self, chunk: bytes, deadline: float | None) -> bytes:
        passed = self._reader.feed(chunk)
        if self._reader.complete:
            self._end(None)
        elif deadline is not None and monotonic() >= deadline:
            raise self.expired()
        return passed

    def _drain(self) -> bytes:
        rest = self._reader.end()
        self._end(None)
        return rest

    def _closing(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if not self._reading:  # httpx closes a response at its end too, and then the reader has more to say.
            self._end(None)

    def _fail(self, error: BaseException, close: Callable[[], None] | None) -> None:
        try:
            if self._open and isinstance(error, Exception):
                self._check_time(error)
        finally:
            self._end(error)
            if close is not None:
                close()

    def _cut_off_at(self, deadline: float | None, response: Any) -> None:
        """A read timeout starts again with each chunk, so it alone cannot end a stream on time."""
        connection = response.extensions.get("network_stream")
        if deadline is not None and connection is not None and response.http_version == "HTTP/1.1":
            self._timer = threading.Timer(
                deadline - monotonic(), _hang_up, [connection.get_extra_info("socket")]
            )
            self._timer.daemon = True
            self._timer.start()


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Rejected(Exception):
    """The provider answered with an error status."""
