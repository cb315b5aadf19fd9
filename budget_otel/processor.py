"""`BudgetSpanProcessor`, the front door for what other libraries trace."""

from opentelemetry.baggage import get_baggage
from opentelemetry.context import Context, get_current
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from budget_otel import settings, tool_spans
from budget_otel.context import MEMBER, bound, inbound_id
from budget_otel.joining import Joined
from budget_otel.models import watch
from budget_otel.run import RUN
from budget_otel.telemetry import guarded
from budget_otel.telemetry.spans import SCOPE


class BudgetSpanProcessor(SpanProcessor):
    """Ties each span that starts in a run to that run, stamps it, and charges what it reports.

    It never raises, and so never refuses: the next wrapped call does. With `charge_tool_spans` it
    also charges the tool spans that no wrapper claimed.
    """

    def __init__(self, *, charge_tool_spans: bool = False) -> None:
        self._charge_tool_spans = charge_tool_spans

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        context = get_current() if parent_context is None else parent_context
        if RUN in context:
            if (scope := span.instrumentation_scope) is None or scope.name != SCOPE:
                self._bind(span, context)
        elif context and get_baggage(MEMBER, context) is not None:
            self._bind(span, context)

    @guarded
    def _bind(self, span: Span, context: Context) -> None:
        run = bound(context)
        if run is None:
            if run_id := inbound_id(context):
                span.set_attribute("budget.run.id", run_id)
            return
        if isinstance(run, Joined) and run.found is None:
            run._store.soon(run.resolve)
        charges_tools = self._charge_tool_spans or settings.active.charge_tool_spans
        watch.started(span, run, context, tool_spans.charge if charges_tools else None)

    def on_end(self, span: ReadableSpan) -> None:
        if watch.watched:
            watch.ended(span)
