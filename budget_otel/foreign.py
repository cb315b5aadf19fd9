"""Follows other libraries' spans from start to end, and charges what they report."""

import weakref

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span

from budget_otel import gate
from budget_otel.call import Tool
from budget_otel.context import run_in
from budget_otel.run import Run
from budget_otel.telemetry import guarded, spans


class Watch:
    """A span that is open. It is bound to its run at the start, since it may end under another."""

    def __init__(self, run: Run, span: Span, charge_tool: bool) -> None:
        self.run = run
        self.charge_tool = charge_tool
        self.attributes = span.attributes or {}
        self.parent = watched.get(span.parent.span_id) if span.parent else None
        span_id = span.get_span_context().span_id
        # Some instrumentors never end a span.
        self._span = weakref.ref(span, lambda _: watched.pop(span_id, None))


watched: dict[int, Watch] = {}


def started(span: Span, context: Context, charge_tool: bool) -> None:
    run = run_in(context)
    assert run is not None
    span_id = span.get_span_context().span_id
    if span_id in watched:  # Two processors are installed.
        watched[span_id].charge_tool |= charge_tool
    else:
        span.set_attributes(run._stamp)
        watched[span_id] = watch = Watch(run, span, charge_tool)
        if spans.tool_name(watch.attributes):
            spans.last_tool_span.set(span)


@guarded
def ended(span: ReadableSpan) -> None:
    watch = watched.pop(span.context.span_id, None) if span.context else None
    if watch is None or not watch.charge_tool:
        return
    attributes, parent = span.attributes or {}, watch.parent
    name = attributes.get("gen_ai.tool.name")
    if parent is not None and name is not None and parent.attributes.get("gen_ai.tool.name") == name:
        # Two layers traced one call. The inner speaks for both, since a wrapper may have claimed it.
        parent.charge_tool = False
        if "budget.outcome" in parent.attributes:
            return
    if tool := spans.tool_name(attributes):
        run = watch.run
        run._store.soon(lambda: _charge_tool(run, Tool(tool)))


def _charge_tool(run: Run, tool: Tool) -> None:
    """The tool has already run, so it is charged even if it does not fit."""
    denials = gate.admit(run, run._accounts, tool.amounts)
    if denials and denials[0].account.shadow:
        spans.refused(run._span, gate.refuse(run, denials, tool.name, run._span))
    elif denials:
        gate.settle(run, run._accounts, tool.amounts)
    run._meter.charged(tool.key)
