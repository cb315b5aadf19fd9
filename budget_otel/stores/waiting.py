"""What differs between waiting in a thread and waiting on an event loop."""

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    # Not the loop's own pool: sync tools may fill that, and wait there for the store.
    return ThreadPoolExecutor(32, thread_name_prefix="budget_otel")


async def in_thread(function: Callable[[], T]) -> T:
    """Call a store off the loop. A cancellation waits for the call, whose effect must not go unseen."""
    call = asyncio.get_running_loop().run_in_executor(
        _pool(os.getpid()), contextvars.copy_context().run, function
    )
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError:
        while not call.done():
            try:
                await asyncio.wait([call])
            except asyncio.CancelledError:
                continue
        call.exception()  # Read it, so that asyncio does not report it as lost.
        raise
