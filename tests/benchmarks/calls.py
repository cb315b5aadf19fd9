"""The cost of a wrapped call, of a run, and of the processor."""

import asyncio
import contextlib
from time import perf_counter

from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased

from budget_otel import Budget, BudgetExceeded, setup, traced_budget
from tests.benchmarks import handwritten, peers
from tests.benchmarks.timing import compare, heading, loop, within

MANY = 10**9
budget = Budget("question", tool_calls=MANY)


def search(query):
    return query


ours = within(budget.run, loop(traced_budget(search), "q"))


def by_hand(tracer):
    work = loop(handwritten.limited(tracer, search), "q")
    return within(lambda: handwritten.run(tracer, "question", MANY), work)


def bare(tracer):
    return loop(lambda: tracer.start_span("span").end())


def signals_alone(tracer):
    """The calls into OpenTelemetry and Prometheus that an admitted call needs, with no limiter at all."""
    counter = handwritten.calls.labels("question", "tool", "search", "charged")
    histogram = handwritten.duration.labels("question", "tool", "search")
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "search",
        "budget.name": "question",
        "budget.run.id": "0" * 32,
        "budget.outcome": "charged",
        "budget.tool_calls.used": 1,
        "budget.tool_calls.remaining": MANY,
    }

    def call():
        outer = context.get_current()
        span = tracer.start_span("execute_tool search", outer, attributes=attributes)
        counter.inc()
        context.detach(context.attach(trace.set_span_in_context(span, outer)))
        histogram.observe(0.00001)
        span.end()

    return within(lambda: tracer.start_as_current_span("question"), loop(call))


def empty_run():
    with budget.run():
        pass


def untraced():
    heading("No tracer provider")
    compare("Admitted call", ours, "hand-written limiter", by_hand(trace.get_tracer("hand")), 0.5)
    compare(
        "Admitted call",
        ours,
        "agentbudget, which has no telemetry",
        peers.agentbudget_call(search),
        n=20,
        rounds=301,
    )


def traced():
    heading("Traced")
    # The default sampler is one object, which setup changes for every provider that has it.
    plain = TracerProvider(ParentBased(ALWAYS_ON)).get_tracer("plain")
    provider = TracerProvider()
    handle = setup(tracer_provider=provider)
    compare("Admitted call", ours, "agentguard47, with its OTel sink", peers.agentguard_call(search), 1 / 2.2)
    compare("Admitted call", ours, "hand-written limiter", by_hand(plain), 0.85)
    compare("Its span and metrics alone", signals_alone(plain), "hand-written limiter", by_hand(plain))
    compare("Admitted call", ours, "bare span", bare(plain))
    compare(
        "Span outside any run", bare(provider.get_tracer("app")), "without our processor", bare(plain), 1.1
    )
    request = lambda: trace.use_span(plain.start_span("request"))  # noqa: E731
    outside = [within(request, bare(tracer)) for tracer in (provider.get_tracer("app"), plain)]
    compare("The same, with a parent", outside[0], "without our processor", outside[1], 1.1)
    compare("Opening and closing a run", loop(empty_run), "bare span", bare(plain), 5, n=300)
    for title, (work, n) in variants().items():
        compare(title, work, "plain admitted call", ours, n=n)
    handle.shutdown()


def variants():
    wrapped = traced_budget(search)

    @traced_budget
    async def fetch():
        pass

    @traced_budget
    def pages():
        yield

    async def awaited(n):
        start = perf_counter()
        for _ in range(n):
            await fetch()
        return perf_counter() - start

    def refused():
        with contextlib.suppress(BudgetExceeded):
            wrapped("q")

    def nested():
        stack = contextlib.ExitStack()
        for _ in range(5):
            stack.enter_context(budget.run())
        return stack

    repeats, timed = Budget("loop", repeats=MANY), Budget("timed", seconds=600)
    many = Budget("many", per_tool={traced_budget(name=f"t{n}")(search): 5 for n in range(200)})
    records = [{"id": n, "title": "x" * 70} for n in range(10_000)]
    return {
        "Async": (within(budget.run, lambda n: asyncio.run(awaited(n))), 500),
        "Async under a deadline": (within(timed.run, lambda n: asyncio.run(awaited(n))), 500),
        "Generator": (within(budget.run, loop(lambda: list(pages()))), 500),
        "Refused": (within(Budget("none", tool_calls=0).run, loop(refused)), 500),
        "Five nested runs": (within(nested, loop(wrapped, "q")), 500),
        "A budget on the tool": (within(budget.run, loop(traced_budget(timed)(search), "q")), 500),
        "200 `per_tool` limits": (within(many.run, loop(wrapped, "q")), 500),
        "`repeats`, short argument": (within(repeats.run, loop(wrapped, "q")), 500),
        "`repeats`, 1 MB string": (within(repeats.run, loop(wrapped, "x" * 2**20)), 10),
        "`repeats`, 1 MB in 10,000 dicts": (within(repeats.run, loop(wrapped, records)), 2),
    }
