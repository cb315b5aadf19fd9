import asyncio
import contextlib
import copy
import functools
import inspect
import pickle
import typing

import pytest
from anthropic import beta_tool
from opentelemetry import trace

from budget_otel import Budget, BudgetExceeded, current_run, traced_budget
from tests.support import attempt, tool


def plain(order_id: str, verbose: bool = False) -> str:
    """Look up one order.

    Args:
        order_id: The order's id.
    """
    return order_id


async def coroutine(order_id: "typing.Literal['a']") -> str:
    """A coroutine."""


def generator(order_id: "typing.Literal['a']"):
    """A generator."""
    yield order_id


async def async_generator(order_id: str):
    """An async generator."""
    yield order_id


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
@pytest.mark.parametrize("decorate", [traced_budget, traced_budget(usd=1), Budget("q").run()])
def test_the_wrapper_looks_like_the_function(function, decorate):
    wrapper = decorate(function)
    assert (wrapper.__name__, wrapper.__doc__) == (function.__name__, function.__doc__)
    for look in (
        inspect.signature,
        typing.get_type_hints,
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    ):
        assert look(wrapper) == look(function)
    assert vars(function) == {}


def test_beta_tool_builds_the_same_schema():
    assert beta_tool(traced_budget(plain)).to_dict() == beta_tool(plain).to_dict()


@pytest.mark.parametrize("decorate", [traced_budget, traced_budget(Budget("q"))])
def test_outside_beta_tool_it_says_that_the_order_is_wrong(decorate):
    with pytest.raises(TypeError, match=r"wrong order.*directly on the function"):
        decorate(beta_tool(plain))


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: traced_budget("search"), "use name="),
        (lambda: traced_budget(Budget("q").run()), r"without \.run\(\)"),
        (lambda: traced_budget(3), "wraps a function"),
        (lambda: traced_budget(Budget("q"))(), "argument"),
        (lambda: traced_budget(traced_budget(plain)), "count twice"),
        (lambda: traced_budget(functools.partial(traced_budget(plain), "a")), "count twice"),
        (lambda: Budget("q").run(plain), "parentheses"),
        (lambda: contextlib.ExitStack().enter_context(Budget("q")), r"budget\.run\(\)"),
        (lambda: Budget("q").run()(contextlib.contextmanager(generator)), "below @contextmanager"),
        (lambda: traced_budget(Budget("q", tool_calls=1), kind="model"), "model_calls="),
        (lambda: traced_budget(usd=-1), "usd must"),
        (lambda: traced_budget(name=""), "name must"),
        (lambda: Budget("q").run()(beta_tool(plain)), "wrong order"),
    ],
)
def test_a_mistake_fails_when_decorating(mistake, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        mistake()


def test_methods_partials_and_callable_objects_are_wrapped():
    class Shop:
        @traced_budget
        def method(self):
            return self

        @traced_budget
        def stream(self, n):
            yield self, n

        @traced_budget
        @classmethod
        def of_class(cls):
            return cls

        @traced_budget
        @staticmethod
        def static():
            yield 1

        async def __call__(self):
            return 2

    shop = Shop()
    with Budget("q").run() as run:
        assert (shop.method(), shop.of_class(), list(shop.static())) == (shop, Shop, [1])
        assert list(shop.stream(1)) == list(Shop.stream(shop, 1)) == [(shop, 1)]
        assert traced_budget(functools.partial(plain, "a"))() == "a"
        assert asyncio.run(traced_budget(shop)()) == 2
    assert run.used.per_tool == {"method": 1, "stream": 2, "of_class": 1, "static": 1, "plain": 1, "Shop": 1}


def test_a_generator_keeps_its_run_and_leaks_no_context(seen):
    @traced_budget
    def pages():
        with trace.get_tracer("app").start_as_current_span("inner") as span:
            for _ in range(2):
                yield current_run(), trace.get_current_span() is span

    with Budget("first").run() as first:
        stream = pages()
    with Budget("second").run() as second:
        for item in stream:
            assert (item, current_run()) == ((first, True), second)
            assert trace.get_current_span().name == "budget.run second"
    assert (first.used.tool_calls, second.used.tool_calls) == (1, 0)


def test_a_generator_takes_send_throw_and_close(seen):
    log = []

    @traced_budget
    def echo():
        try:
            try:
                yield (yield "ready")
            except KeyError:
                yield "caught"
            return "end"
        finally:
            log.append(current_run())

    with Budget("q").run() as run:
        first, second = echo(), echo()
    assert (next(first), first.send("hi"), first.throw(KeyError())) == ("ready", "hi", "caught")
    with pytest.raises(StopIteration, match="end"):
        next(first)
    next(second)
    second.close()
    assert log == [run, run]
    assert [span.status.is_ok for span in seen.spans("execute_tool")] == [True, True]


def test_an_async_generator_keeps_its_run_and_stops_at_the_deadline():
    @traced_budget
    async def pages():
        yield current_run()
        await asyncio.sleep(30)
        yield "late"

    async def main():
        async with Budget("q", seconds=0.3).run() as run:
            stream = pages()
        assert (await anext(stream), current_run()) == (run, None)
        with pytest.raises(BudgetExceeded, match="seconds"):
            await anext(stream)

    asyncio.run(main())


def test_a_run_on_a_generator_is_open_until_it_closes(seen):
    search = tool()

    @Budget("q", tool_calls=1).run()
    def answer():
        while True:
            yield attempt(search)

    stream = answer()
    assert (next(stream), next(stream).limit, current_run()) == ("ok", "tool_calls", None)
    assert seen.metric("budget_active_runs") == 1
    stream.close()
    assert (seen.metric("budget_active_runs"), seen.metric("budget_runs_total")) == (0, 1)


def logged(function):
    """An ordinary decorator, which hides its function's kind."""
    return functools.wraps(function)(lambda *args: function(*args))


def test_a_run_stays_open_over_work_that_a_plain_wrapper_returns(seen):
    search, scope = tool(), Budget("q", tool_calls=1).run()

    class Agent:
        @scope
        @staticmethod
        @logged
        async def ask():
            return [attempt(search) == "ok" for _ in range(2)]

    @scope
    @logged
    def stream():
        yield from (attempt(search) == "ok" for _ in range(2))

    assert asyncio.run(Agent().ask()) == list(stream()) == [True, False]
    stream()  # It is dropped before its first step.
    assert (seen.metric("budget_runs_total"), seen.metric("budget_active_runs")) == (3, 0)


def test_the_deadline_holds_behind_a_plain_wrapper_and_against_a_swallowed_cancellation():
    @traced_budget
    @logged
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(30)

    with Budget("q", seconds=0.1).run() as run, pytest.raises(BudgetExceeded):
        asyncio.run(stubborn())
    assert run.cut_short


def test_blocks_that_generators_leave_out_of_order_leave_no_run_behind():
    def stream(name):
        with Budget(name).run() as run:
            yield
            yield run._state in current_run()._state.outward()

    first, second = stream("first"), stream("second")
    next(first), next(second)
    assert (list(first), list(second), current_run()) == ([True], [True], None)


@traced_budget
def wrapped_generator():
    yield


def test_a_wrapped_generator_copies_and_pickles_as_a_function_does():
    assert (
        copy.deepcopy(wrapped_generator) is pickle.loads(pickle.dumps(wrapped_generator)) is wrapped_generator
    )


def test_a_generators_run_is_inside_the_run_that_it_was_called_in():
    @Budget("sub").run()
    def answer():
        yield from (attempt(tool()) == "ok" for _ in range(3))

    with Budget("q", tool_calls=1).run():
        stream = answer()
    assert list(stream) == [True, False, False]
