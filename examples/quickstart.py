"""A small agent runs into its limit. No API key and no network are needed."""

from urllib.request import urlopen

from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from budget_otel import Budget, BudgetExceeded, setup, traced_budget

exporter = InMemorySpanExporter()  # In production, set OTEL_EXPORTER_OTLP_ENDPOINT instead.
telemetry = setup(metrics_port=0, exporter=exporter)
question = Budget("question", tool_calls=3, usd="0.25")


@traced_budget(usd="0.02")
def find_order(order_id: str) -> str:
    """Look up one order."""
    return f"order {order_id} has shipped"


print("== The agent wants to look up every order")
with question.run() as run:
    for number in range(1001, 2000):
        try:
            print(find_order(str(number)))
        except BudgetExceeded as refusal:
            print(refusal)  # A real agent sends this text to the model as the tool's result.
            break

print(f"\n== The run\n{run}")

print(f"\n== Scraped from {telemetry.metrics_url}")
with urlopen(telemetry.metrics_url) as reply:
    for line in reply.read().decode().splitlines():
        if line.startswith("budget_") and "_total" in line and not line.endswith(" 0.0"):
            print(line)

telemetry.shutdown()  # This exports the spans that are waiting.
spans = exporter.get_finished_spans()


def show(parent=None, indent=""):
    for span in (span for span in spans if span.parent == parent):
        events = [f"[{event.name}]" for event in span.events]
        print("  ".join(filter(None, [indent + span.name, span.attributes.get("budget.outcome"), *events])))
        show(span.context, indent.replace("└─", "  ") + "└─ ")


print(f"\n== Trace {spans[0].context.trace_id:032x}")
show()
