"""What `budget.run()` returns: the `with` block and the decorator around a run."""

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from opentelemetry.context import Context, attach, detach, get_current

from budget_otel.runs.opening import Opening
from budget_otel.runs.run import RUN, Run
from budget_otel.runs.wrappers import check_wrappable, wrap
from budget_otel.values.limits import Policy

F = TypeVar("F", bound=Callable[..., Any])


def _local_run() -> Run | None:
    return get_current().get(RUN)  # type: ignore[return-value]


class RunScope:
    """What `budget.run()` returns: a context manager, sync or async, and a decorator."""

    def __init__(self, policy: Policy, window_key: str | None) -> None:
        self._policy, self._window_key = policy, window_key
        self._opening: Opening | None = None

    def __call__(self, function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(self(function.__func__))
        check_wrappable(function)
        if getattr(function, "__globals__", None) is vars(contextlib):
            raise TypeError("The decorators are in the wrong order: put @budget.run() below @contextmanager")
        wrapped: F = wrap(function, RunScope._begin, self)
        return wrapped

    def _begin(self, context: Context, *_arguments: object) -> Opening:
        return Opening(self._policy, self._window_key, context)

    def __enter__(self) -> Run:
        opening = self._prepare()
        try:
            opening.start()
        except BaseException as error:
            opening.finish(error)
            raise
        return self._attach(opening)

    async def __aenter__(self) -> Run:
        opening = self._prepare()
        try:
            await opening.start_async()
        except BaseException as error:
            await opening.finish_async(error)
            raise
        return self._attach(opening)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._detach().finish(error)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._detach().finish_async(error)

    def _prepare(self) -> Opening:
        if self._opening is not None:
            raise RuntimeError("This run is already open. Call budget.run() again for each `with` block.")
        return self._begin(get_current())

    def _attach(self, opening: Opening) -> Run:
        assert opening.run is not None
        self._opening, self._token = opening, attach(opening.context)
        return opening.run

    def _detach(self) -> Opening:
        opening, self._opening = self._opening, None
        assert opening is not None
        run, current = opening.run, _local_run()
        if run is not None and current is not None and current is not run and run in current._outward():
            # Interleaved generators leave their blocks out of order. The inner block detaches both.
            run._left = self._token
            return opening
        detach(self._token)
        while (run := _local_run()) is not None and run._left is not None:
            token, run._left = run._left, None
            detach(token)
        return opening
