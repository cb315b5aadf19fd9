"""Carries the context, and so the run, into threads and pools."""

from collections.abc import Callable
from typing import Any

from opentelemetry import context

from budget_otel.runs.patches import Patches
from budget_otel.runs.processes import InRun

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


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
    if context.get_current() and thread.ident is None:
        work = _in_context(thread.run)

        def run() -> None:
            del thread.run  # It refers to the thread, and would keep the run alive until a collection.
            work()

        thread.run = run
    return start(*args, **kwargs)


def _add_callback(add: Callable[..., Any], _future: Any, args: Any, kwargs: Any) -> Any:
    return add(_in_context(args[0] if args else kwargs["fn"]))


def _submit_to_threads(submit: Callable[..., Any], _pool: Any, args: Any, kwargs: Any) -> Any:
    return submit(_in_context(args[0]), *args[1:], **kwargs)


def _submit(submit: Callable[..., Any], pool: Any, args: Any, kwargs: Any) -> Any:
    from multiprocessing.pool import ThreadPool

    carry = _in_context if isinstance(pool, ThreadPool) else InRun
    if args:
        return submit(carry(args[0]), *args[1:], **kwargs)
    return submit(**{**kwargs, "func": carry(kwargs["func"])})


#: They go on when a run opens, so that importing patches nothing.
hooks = Patches(with_runs=True)
hooks.add("threading", "Thread.start", _start)
hooks.add("concurrent.futures", "Future.add_done_callback", _add_callback)
hooks.add("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit_to_threads)
hooks.add("concurrent.futures.process", "ProcessPoolExecutor.submit", _submit)
for _method in _POOL_METHODS:
    hooks.add("multiprocessing.pool", f"Pool.{_method}", _submit)


def follow() -> None:
    hooks.apply()
