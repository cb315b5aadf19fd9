"""Carries the context, and so the run, into threads and pools."""

import threading
from collections.abc import Callable
from typing import Any

import wrapt
from opentelemetry import context
from opentelemetry.instrumentation.threading import ThreadingInstrumentor

from budget_otel.runs.processes import InRun
from budget_otel.runs.run import RUN

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
_instrumentor = ThreadingInstrumentor()
_lock = threading.Lock()
_gaps_closed = False


def follow() -> None:
    """Instrument threads. This is called when a run opens, so that importing patches nothing."""
    global _gaps_closed
    if not (_gaps_closed and _instrumentor.is_instrumented_by_opentelemetry):
        with _lock:
            if not _gaps_closed:
                _close_gaps()
                _gaps_closed = True
            if not _instrumentor.is_instrumented_by_opentelemetry:
                _instrumentor.instrument()


def _close_gaps() -> None:
    """The instrumentor misses `Thread` subclasses with a `run`, future callbacks and the other pools."""
    wrapt.wrap_function_wrapper(threading.Thread, "start", _start)
    wrapt.wrap_function_wrapper("concurrent.futures", "Future.add_done_callback", _add_callback)
    for method in _POOL_METHODS:
        wrapt.wrap_function_wrapper("multiprocessing.pool", f"Pool.{method}", _submit)
    wrapt.wrap_function_wrapper("concurrent.futures.process", "ProcessPoolExecutor.submit", _submit)


def _in_context(function: Callable[..., Any]) -> Callable[..., Any]:
    captured = context.get_current()

    def run(*args: Any, **kwargs: Any) -> Any:
        token = context.attach(captured)
        try:
            return function(*args, **kwargs)
        finally:
            context.detach(token)

    return run


def _start(start: Callable[..., Any], thread: Any, args: Any, kwargs: Any) -> Any:
    if RUN in context.get_current() and type(thread) is not threading.Thread:
        thread.run = _in_context(thread.run)
    return start(*args, **kwargs)


def _add_callback(add: Callable[..., Any], _future: Any, args: Any, kwargs: Any) -> Any:
    return add(_in_context(args[0] if args else kwargs["fn"]))


def _submit(submit: Callable[..., Any], pool: Any, args: Any, kwargs: Any) -> Any:
    from multiprocessing.pool import ThreadPool

    carry = _in_context if isinstance(pool, ThreadPool) else InRun
    if args:
        return submit(carry(args[0]), *args[1:], **kwargs)
    return submit(**{**kwargs, "func": carry(kwargs["func"])})
