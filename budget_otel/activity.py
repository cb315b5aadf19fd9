"""Runs a function, coroutine or generator between a start and a finish. Calls and runs share this."""

import asyncio
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import Any, TypeAlias, TypeVar

import wrapt
from opentelemetry.context import Context, attach, detach, get_current

T = TypeVar("T")
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = Mapping[str, Any]


class Activity:
    """Subclasses say what starting and finishing mean. `finish` is called even if `start` raised."""

    __slots__ = ("context",)

    #: The caller's context; after `start`, the context that the work runs in.
    context: Context

    def start(self) -> None:
        raise NotImplementedError

    def finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    async def start_async(self) -> None:
        self.start()

    async def finish_async(self, error: BaseException | None) -> None:
        self.finish(error)

    def deadline(self) -> float | None:
        """When async work is cancelled, on the monotonic clock."""
        return None

    def expired(self) -> Exception:
        """The error for work that was cancelled at the deadline."""
        raise NotImplementedError

    def call(self, function: Callable[..., T], args: Args, kwargs: Kwargs) -> T:
        outer, token = self.context, None
        try:
            self.start()
            if self.context is not outer:
                token = attach(self.context)
            result = function(*args, **kwargs)
        except BaseException as error:
            self.finish(error)
            raise
        finally:
            if token is not None:
                detach(token)
        self.finish(None)
        return result

    async def call_async(self, function: Callable[..., Awaitable[T]], args: Args, kwargs: Kwargs) -> T:
        token = None
        try:
            await self.start_async()
            token = attach(self.context)
            work = function(*args, **kwargs)
            result = await (work if self.deadline() is None else self.in_time(work))
        except BaseException as error:
            await self.finish_async(error)
            raise
        finally:
            if token is not None:
                detach(token)
        await self.finish_async(None)
        return result

    async def in_time(self, work: Awaitable[T]) -> T:
        deadline = self.deadline()
        if deadline is None:
            return await work
        try:
            async with asyncio.timeout(deadline - monotonic()) as timeout:
                return await work
        except TimeoutError:
            if not timeout.expired():
                raise
        raise self.expired()

    def iterate(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Generator[Any, Any, Any]:
        try:
            self.start()
            inner = function(*args, **kwargs)
            resume, value = inner.send, None
            while True:
                token = attach(self.context)
                try:
                    item = resume(value)
                finally:
                    self._suspend(token)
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
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> AsyncGenerator[Any, Any]:
        try:
            await self.start_async()
            inner = function(*args, **kwargs)
            resume, value = inner.asend, None
            deadline = self.deadline()
            while True:
                if deadline is not None and monotonic() >= deadline:
                    with self._resumed():
                        await inner.aclose()
                    raise self.expired()
                token = attach(self.context)
                try:
                    item = await (resume(value) if deadline is None else self.in_time(resume(value)))
                finally:
                    self._suspend(token)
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

    def _suspend(self, token: Any) -> None:
        # What the generator attached stays with it for its next step, and does not leak to its consumer.
        self.context = get_current()
        detach(token)

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        token = attach(self.context)
        try:
            yield
        finally:
            self._suspend(token)


def check_wrappable(function: object) -> None:
    kind = type(function).__name__
    is_tool = hasattr(function, "name") and (hasattr(function, "description") or hasattr(function, "func"))
    if is_tool or hasattr(function, "node_type"):
        raise TypeError(
            f"The decorators are in the wrong order: ours got a {kind}. Put @traced_budget and "
            "@budget.run() directly on the function, below the framework's own, such as @beta_tool."
        )
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"A budget's decorator wraps a function, got {kind}")


def wrap(function: Callable[..., Any], begin: Callable[[Context, Args, Kwargs], Activity]) -> Any:
    """A function of the same kind, name and signature, each of whose calls is an activity."""
    is_function = inspect.isroutine(function) or isinstance(function, functools.partial)
    target = function if is_function else type(function).__call__

    def plain(*args: Any, **kwargs: Any) -> Any:
        return begin(get_current(), args, kwargs).call(function, args, kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await begin(get_current(), args, kwargs).call_async(function, args, kwargs)

    if inspect.iscoroutinefunction(target):
        return functools.wraps(function)(coroutine)
    if inspect.isgeneratorfunction(target):
        return _generator(
            function, _yields, lambda *call: begin(get_current(), *call).iterate(function, *call)
        )
    if inspect.isasyncgenfunction(target):
        return _generator(
            function, _yields_async, lambda *call: begin(get_current(), *call).iterate_async(function, *call)
        )
    return functools.wraps(function)(plain)


def _generator(function: Callable[..., Any], shape: Any, make: Callable[[Args, Kwargs], Any]) -> Any:
    """A generator function's body starts too late to see its caller's run, so a proxy stands before one."""

    def call(_wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        return make(args if instance is None else (instance, *args), kwargs)

    face = type(shape)(shape.__code__, getattr(function, "__globals__", {}))
    return wrapt.FunctionWrapper(functools.wraps(function)(face), call)


def _yields(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


async def _yields_async(*args: Any, **kwargs: Any) -> AsyncGenerator[None, None]:
    yield
