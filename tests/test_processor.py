import gc

from opentelemetry import baggage, context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider

from budget_otel import Budget, BudgetSpanProcessor
from budget_otel.models import watch
from budget_otel.testing import capture
from tests.support import attempt, tool

tracer = trace.get_tracer("framework")


def tool_span(name):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return tracer.start_as_current_span(f"running {name}", attributes=attributes)


def test_every_span_in_a_run_is_stamped_and_no_other(seen):
    with Budget("outer").run(), Budget("inner").run() as run:
        tracer.start_span("inside").end()
    tracer.start_span("outside").end()
    assert dict(seen.spans("inside")[0].attributes) == {"budget.name": "inner", "budget.run.id": run.id}
    assert not seen.spans("outside")[0].attributes


def test_baggage_carries_the_run_id_and_nothing_else(seen):
    headers = {}
    with Budget("q", tool_calls=1).run() as run:
        propagate.inject(headers)
    assert headers["baggage"] == f"budget.run={run.id}"
    assert len(bytes.fromhex(run.id)) == 16
    assert not baggage.get_all()


def test_a_span_under_inbound_baggage_gets_a_well_formed_id_only(seen):
    for value in ("ab" * 16, "<script>"):
        tracer.start_span("served", baggage.set_baggage("budget.run", value, context.Context())).end()
    assert [dict(span.attributes) for span in seen.spans()] == [{"budget.run.id": "ab" * 16}, {}]


def test_a_frameworks_span_for_the_same_call_is_used(seen):
    search = tool()
    with Budget("q", tool_calls=1).run():
        for _ in range(2):
            with tool_span("search"):
                attempt(search)
    assert not seen.spans("execute_tool")
    charged, refused = seen.spans("running")
    assert (charged.attributes["budget.outcome"], refused.attributes["budget.outcome"]) == (
        "charged",
        "refused",
    )
    assert ([event.name for event in refused.events], refused.status.is_ok) == (["budget.refused"], False)


def test_other_calls_under_a_frameworks_span_get_their_own(seen):
    with Budget("q").run(), tool_span("search"):
        tool("helper")()
        tool("search")()
        tool("search")()
    assert [span.name for span in seen.spans("execute_tool")] == [
        "execute_tool helper",
        "execute_tool search",
    ]


def test_unclaimed_tool_spans_are_charged_only_when_asked(seen):
    with Budget("q").run() as run, tool_span("search"):
        pass
    assert run.used.tool_calls == 0


def test_unclaimed_tool_spans_are_charged_once_and_can_overrun():
    with capture(charge_tool_spans=True) as seen, Budget("q", per_tool={"bare": 1}).run() as run:
        with tool_span("search"), tool_span("search"):
            tool("search")()
        for _ in range(2):
            with tool_span("bare"), tool_span("bare"):
                pass
        refusal = attempt(tool("other"))
    assert run.used.per_tool == {"search": 1, "bare": 2}
    assert seen.metric("budget_calls_total", outcome="charged") == 3
    assert "1 call to bare" in str(refusal)


def test_a_shadow_budget_can_be_tried_on_spans_alone():
    with capture(charge_tool_spans=True) as seen, Budget("q", tool_calls=1, shadow=True).run():
        for _ in range(3):
            with tool_span("bare"):
                pass
    assert seen.metric("budget_refusals_total", mode="shadow") == 2


def test_a_span_is_charged_to_the_run_that_it_started_in_by_two_processors_once():
    provider = TracerProvider()
    for _ in range(2):
        provider.add_span_processor(BudgetSpanProcessor(charge_tool_spans=True))
    with Budget("first").run() as first:
        span = provider.get_tracer("app").start_span(
            "t", attributes={"gen_ai.operation.name": "execute_tool"}
        )
    with Budget("second").run() as second:
        span.end()
    assert (first.used.tool_calls, second.used.tool_calls) == (1, 0)


def test_a_span_that_never_ends_is_forgotten(seen):
    with Budget("q").run():
        tracer.start_span("lost")
    gc.collect()
    assert not watch.watched


def test_a_tool_span_is_claimed_across_the_spans_that_lie_between():
    with capture(charge_tool_spans=True) as seen, Budget("q").run() as run:
        with tool_span("search"), tracer.start_as_current_span("validate"):
            tool()()
        with tool_span("search"):
            Budget("call").run()(tool())()
    assert (run.used.tool_calls, seen.spans("execute_tool")) == (2, [])


def test_repeats_are_found_in_spans_that_record_arguments():
    with capture(charge_tool_spans=True), Budget("q", repeats=1, shadow=True).run() as run:
        for arguments in "aab":
            with tool_span("bare") as span:
                span.set_attribute("gen_ai.tool.call.arguments", arguments)
    assert [refusal.limit for refusal in run.refusals] == ["repeats"]
