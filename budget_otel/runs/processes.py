"""Carries the run into process pools. A forked worker would otherwise stay in the run of its birth."""

from collections.abc import Callable
from typing import Any

from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context, attach, detach, get_current
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from budget_otel.runs.context import bound, with_run
from budget_otel.runs.joining import joined
from budget_otel.runs.run import Run
from budget_otel.stores.memory import MemoryStore
from budget_otel.values.limits import UNSCOPED

# Not the global propagator: merely importing that fails if OTEL_PROPAGATORS names one that is not installed.
_CARRIER = CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])


class InRun:
    """A task that answers to its submitter's run, through the store. It pickles if its function does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        run = bound(get_current())
        self._function = function
        self._run_id = None if run is None or getattr(run, "_policy", None) is UNSCOPED else run.id
        self._headers: dict[str, str] = {}
        _CARRIER.inject(self._headers)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = _CARRIER.extract(self._headers, Context())
        if self._run_id is not None:
            context = with_run(_reached(self._run_id), context)
        token = attach(context)
        try:
            return self._function(*args, **kwargs)
        finally:
            detach(token)


def _reached(run_id: str) -> Run:
    if (run := joined(run_id)).resolve():
        return run
    # A task that charges nothing can run all the same. One that does is told why it cannot.
    elsewhere = MemoryStore()
    elsewhere.copied = True
    return Run(UNSCOPED, None, elsewhere, run_id=run_id)
