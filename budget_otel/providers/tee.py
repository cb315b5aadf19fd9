"""Reads a reply along with its caller, charges it once, and cuts it off at the deadline."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress

from budget_otel.models.attempt import Attempt
from budget_otel.models.spend import Spend
from budget_otel.providers.reader import Reader
from budget_otel.runs import alarms


class Tee:
    """The attempt ends when its usage is known, or when the reply ends, fails, closes or is collected."""

    def __init__(self, attempt: Attempt, reader: Reader, rejection: Exception | None = None) -> None:
        self._attempt, self._reader, self._rejection = attempt, reader, rejection
        self._last_output, self._chunks = b"", 0
        self._deadline = attempt.deadline()
        self._alarm: alarms.Alarm | None = None
        self._open, self._pulling, self._hung_up = [True], False, False
        self.edits = reader.dialect.edits

    def whole(self, content: bytes) -> bytes:
        """Read a reply that has already arrived."""
        return self._take(content) + self._rest()

    def await_reader(self, response: object) -> None:
        """The caller reads the reply when it likes, or drops it. The tee keeps no reference to it."""
        if self._rejection is None:
            self._attempt.charge.outlast(
                lambda: self._usage()[0], lambda: None if self._pulling else self._chunks
            )
        weakref.finalize(response, self._end, None).atexit = False

    def follow(self, chunks: Iterator[bytes], hang_up: Callable[[], object]) -> Generator[bytes, None, None]:
        if self._deadline is not None and self._open:
            # A read timeout starts again with each byte, so it alone cannot end a reply on time.
            self._alarm = alarms.at(self._deadline, lambda: self._hang_up(hang_up))
        with self._following():
            for chunk in chunks:
                if passed := self._take(chunk):
                    self._pulling = False
                    yield passed
                    self._pulling = True
            if self._hung_up and self._open:
                self._attempt.check_time()
        if rest := self._rest():
            yield rest

    async def follow_async(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
        with self._following():
            while True:
                next_chunk = anext(chunks, None)
                timed = self._deadline is not None and self._open
                if (chunk := await (self._attempt.in_time(next_chunk) if timed else next_chunk)) is None:
                    break
                if passed := self._take(chunk):
                    self._pulling = False
                    yield passed
                    self._pulling = True
        if rest := self._rest():
            yield rest

    def closing(self) -> None:
        """The connection is being closed, or given back to its pool."""
        if self._alarm is not None:
            self._alarm.cancel()
        if not self._pulling:  # A library closes a reply at its end too, and then the reader has more to say.
            self._end(None)

    @contextmanager
    def _following(self) -> Iterator[None]:
        self._pulling = True
        try:
            yield
        except BaseException as error:
            try:
                if self._open and isinstance(error, Exception):
                    self._attempt.check_time(error)
            finally:
                self._end(error)
            raise
        finally:
            if self._alarm is not None:
                self._alarm.cancel()

    def _take(self, chunk: bytes) -> bytes:
        self._chunks += 1
        passed, dialect = self._last_output + self._reader.feed(chunk), self._reader.dialect
        if dialect.over:
            self._end(None)
        elif self._deadline is not None and self._pulling:
            self._attempt.check_time()
        # A caller may stop reading when it has the last output, so that waits for the usage just behind it.
        self._last_output = passed if dialect.ending and self._open else b""
        return b"" if self._last_output else passed

    def _rest(self) -> bytes:
        rest, self._last_output = self._last_output + self._reader.end(), b""
        self._end(None)
        return rest

    def _hang_up(self, hang_up: Callable[[], object]) -> None:
        self._hung_up = True
        with suppress(OSError, RuntimeError, ValueError):  # It has closed by itself.
            hang_up()

    def _usage(self) -> tuple[Spend, bool]:
        attempt, reader = self._attempt, self._reader
        reported, final = reader.spend()
        spend, metered = attempt.filled_in(reported, final, reader.received)
        if reader.dialect.detached and not metered:
            spend.output = attempt.longest_output()
        return spend, metered

    def _end(self, error: BaseException | None) -> None:
        try:
            self._open.pop()
        except IndexError:
            return
        try:
            spend, metered = self._usage()
            self._attempt.report(spend, metered=metered)
        finally:
            self._attempt.finish(error or self._rejection)
