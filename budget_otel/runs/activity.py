"""Runs a function, coroutine or generator between a start and a finish. Calls and runs share this."""

import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeAlias, TypeVar

from opentelemetry.context import Context

from budget_otel import gate
from budget_otel.runs import loops
from budget_otel.runs.context import Entry, current, enter, leave, store_in

T = TypeVar("T")
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = Mapping[str, Any]

_DRIVERS = {CoroutineType: "call_async", GeneratorType: "iterate", AsyncGeneratorType: "iterate_async"}


class Activity:
    """Subclasses say what starting and finishing mean. `finish` is called even if `start` raised."""

    __slots__ = ("context",)

    #: The caller's context; after `start`, the context that the work runs in.
    context: Context

    def start(self) -> None:
        raise NotImplementedError

    def finish(self, error: BaseException | None, result: object = None) -> None:
        raise NotImplementedError

    async def start_async(self) -> None:
        await gate.off_loop(store_in(self.context), self.start)

    async def finish_async(self, error: BaseException | None, result: object = None) -> None:
        self.finish(error, result)

    def yielded(self, item: Any) -> None:
        """Called with each item of a generator."""

    def deadline(self) -> float | None:
        """When async work is cancelled, on the monotonic clock."""
        return None

    def expired(self) -> Exception:
        """The error for work that was cancelled at the deadline."""
        raise NotImplementedError

    def call(self, function: Callable[..., T], args: Args, kwargs: Kwargs) -> T:
        outer, entry = self.context, None
        try:
            self.start()
            if self.context is not outer:
                entry = enter(self.context)
            result = function(*args, **kwargs)
        except BaseException as error:
            self.finish(error)
            raise
        finally:
            if entry is not None:
                leave(entry)
        if type(result) in _DRIVERS:
            return self._continue(result)
        self.finish(None, result)
        return result

    def _continue(self, work: T) -> T:
        """A plain function, such as another decorator's wrapper, returned work that has yet to run."""

        def begun() -> T:
            dropped.detach()
            return work

        driven: T = getattr(self, _DRIVERS[type(work)])(begun, (), {}, started=True)
        dropped = weakref.finalize(driven, self.finish, None)
        return driven

    async def call_async(
        self, function: Callable[..., Awaitable[T]], args: Args, kwargs: Kwargs, started: bool = False
    ) -> T:
        entry = None
        try:
            if not started:
                await self.start_async()
            entry = enter(self.context)
            work = function(*args, **kwargs)
            result = await (work if self.deadline() is None else self.in_time(work))
        except BaseException as error:
            await self.finish_async(error)
            raise
        finally:
            if entry is not None:
                # A coroutine that is collected is closed in the collector's context.
                with suppress(ValueError):
                    leave(entry)
        await self.finish_async(None, result)
        return result

    async def in_time(self, work: Awaitable[T]) -> T:
        deadline = self.deadline()
        return await (work if deadline is None else loops.before(deadline, work, self.expired))

    def iterate(
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs, started: bool = False
    ) -> Generator[Any, Any, Any]:
        try:
            if not started:
                self.start()
            inner = function(*args, **kwargs)
            resume, value = inner.send, None
            while True:
                entry = enter(self.context)
                try:
                    item = resume(value)
                finally:
                    self._suspend(entry)
                self.yielded(item)
                try:
                    resume, value = inner.send, (yield item)
                except GeneratorExit:
                    with self._resumed():
                        inner.close()
                    raise
                except BaseException as thrown:
                    resume, value = inner.throw, thrown
        except StopIteration as stop:
            self.finish(None)
            return stop.value
        except BaseException as error:
            self.finish(error)
            raise

    async def iterate_async(
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs, started: bool = False
    ) -> AsyncGenerator[Any, Any]:
        try:
            if not started:
                await self.start_async()
            inner = function(*args, **kwargs)
            resume, value = inner.asend, None
            deadline = self.deadline()
            while True:
                if deadline is not None and monotonic() >= deadline:
                    with self._resumed():
                        await inner.aclose()
                    raise self.expired()
                entry = enter(self.context)
                try:
                    item = await (resume(value) if deadline is None else self.in_time(resume(value)))
                finally:
                    self._suspend(entry)
                self.yielded(item)
                try:
                    resume, value = inner.asend, (yield item)
                except GeneratorExit:
                    with self._resumed():
                        await inner.aclose()
                    raise
                except BaseException as thrown:
                    resume, value = inner.athrow, thrown
        except StopAsyncIteration:
            await self.finish_async(None)
        except BaseException as error:
            await self.finish_async(error)
            raise

    def _suspend(self, entry: Entry) -> None:
        # What the generator attached stays with it for its next step, and does not leak to its consumer.
        self.context = current()
        with suppress(ValueError):
            leave(entry)

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        entry = enter(self.context)
        try:
            yield
        finally:
            self._suspend(entry)
