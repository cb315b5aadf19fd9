"""`BudgetSpanProcessor`, the front door for what other libraries trace."""

from opentelemetry.context import Context, get_current
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from budget_otel import settings, telemetry, tool_spans
from budget_otel.context import inbound_id
from budget_otel.joining import joined
from budget_otel.models import watch
from budget_otel.run import RUN, Run
from budget_otel.telemetry.spans import SCOPE


class BudgetSpanProcessor(SpanProcessor):
    """Ties each span that starts in a run to that run, stamps it, and charges what it reports.

    It never raises, and so never refuses: the next wrapped call does. With `charge_tool_spans` it
    also charges the tool spans that no wrapper claimed.
    """

    def __init__(self, *, charge_tool_spans: bool = False) -> None:
        self._charge_tool_spans = charge_tool_spans

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            context = get_current() if parent_context is None else parent_context
            if not context:
                return
            run: Run | None = context.get(RUN)  # type: ignore[assignment]
            if run is None:
                if (run_id := inbound_id(context)) is None:
                    return
                if not settings.active.join_baggage:
                    span.set_attribute("budget.run.id", run_id)
                    return
                run = remote = joined(run_id)
                if remote.found is None:
                    remote._store.soon(remote.resolve)
            scope = span.instrumentation_scope
            if scope is None or scope.name != SCOPE:
                charges_tools = self._charge_tool_spans or settings.active.charge_tool_spans
                watch.started(span, run, context, tool_spans.charge if charges_tools else None)
        except Exception as error:
            telemetry.failed(error)

    def on_end(self, span: ReadableSpan) -> None:
        if watch.watched:
            watch.ended(span)
