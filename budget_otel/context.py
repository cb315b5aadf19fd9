"""How a run travels: as an object in the OpenTelemetry context, and as an id in baggage."""

import re

from opentelemetry import baggage, context
from opentelemetry.context import Context

from budget_otel.run import Run

# A key of the OpenTelemetry context, since thread instrumentation carries no other context variable.
RUN = context.create_key("budget_otel.run")
MEMBER = "budget.run"

_RUN_ID = re.compile("[0-9a-f]{32}")


def current_run() -> Run | None:
    """The innermost run, or `None`."""
    return run_in(context.get_current())


def run_in(ctx: Context) -> Run | None:
    return ctx.get(RUN)  # type: ignore[return-value]


def with_run(run: Run, ctx: Context) -> Context:
    return baggage.set_baggage(MEMBER, run.id, context.set_value(RUN, run, ctx))


def inbound_id(ctx: Context) -> str | None:
    """The run id in baggage, if it is well formed."""
    value = baggage.get_baggage(MEMBER, ctx)
    return value if isinstance(value, str) and _RUN_ID.fullmatch(value) else None
