"""What differs between asyncio and trio."""

import asyncio
import contextvars
import queue
import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from time import monotonic
from typing import Any, TypeVar

from budget_otel.stores import workers

T = TypeVar("T")


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _trio() -> Any:
    """The module, if this is one of its tasks."""
    trio = sys.modules.get("trio")
    return trio if trio is not None and trio.lowlevel.in_trio_task() else None


def on_event_loop() -> bool:
    return _asyncio_loop() is not None or _trio() is not None


def _signal() -> tuple[Any, Callable[[], None]]:
    """An event of this loop, and a function that sets it from any thread."""
    trio = _trio()
    event = (trio or asyncio).Event()
    call = (
        trio.lowlevel.current_trio_token().run_sync_soon
        if trio
        else asyncio.get_running_loop().call_soon_threadsafe
    )

    def wake() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            call(event.set)

    return event, wake


class Bell:
    """Wakes one thread or task. It may be rung from anywhere, even by the garbage collector."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake: Callable[[], object] = int

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)
        self._wake()

    def wait(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._rings.get(timeout=seconds)

    async def wait_async(self, seconds: float) -> None:
        event, self._wake = _signal()
        if self._rings.empty():
            with suppress(TimeoutError):
                await before(monotonic() + seconds, event.wait(), TimeoutError)
        self.wait(0)


async def before(deadline: float, work: Awaitable[T], expired: Callable[[], Exception]) -> T:
    """Await work, and cancel it at a time on the monotonic clock."""
    if trio := _trio():
        with trio.move_on_after(max(0, deadline - monotonic())) as scope:
            result = await work
        if scope.cancelled_caught:
            raise expired()
        return result
    try:
        async with asyncio.timeout(deadline - monotonic()) as timeout:
            result = await work
    except TimeoutError:
        if not timeout.expired():
            raise
    if not timeout.expired():  # The work may have swallowed its cancellation.
        return result
    raise expired()


async def in_thread(function: Callable[[], T]) -> T:
    """Call a function off the loop. A cancellation waits for the call, whose effect must not go unseen."""
    context, outcome = contextvars.copy_context(), list[tuple[Any, BaseException | None]]()
    done, wake = _signal()

    def call() -> None:
        try:
            outcome.append((context.run(function), None))
        except BaseException as error:
            outcome.append((None, error))
        wake()

    workers.submit(call)
    if trio := _trio():
        with trio.CancelScope(shield=True):
            await done.wait()
    else:
        await _through_cancellation(done)
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


async def _through_cancellation(done: asyncio.Event) -> None:
    try:
        await done.wait()
    except asyncio.CancelledError:
        anyio = sys.modules.get("anyio")  # It cancels over and over, unless it is asked not to.
        while not done.is_set():
            with suppress(asyncio.CancelledError), anyio.CancelScope(shield=True) if anyio else nullcontext():
                await done.wait()
        raise
