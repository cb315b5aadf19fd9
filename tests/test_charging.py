import asyncio
import decimal
import gc
import time
import tracemalloc
from decimal import Decimal

import pytest

from budget_otel import Budget, BudgetExceeded, current_run, traced_budget
from budget_otel.testing import capture
from tests.support import admitted, attempt, tool


def test_a_tools_budget_is_fresh_in_each_run():
    search = tool("search", Budget("search", tool_calls=3))
    for _ in range(2):
        with Budget("request").run() as run:
            assert admitted(search, 4) == 3
        assert len(run.refusals) == 1


def test_a_refusal_by_one_tools_cap_leaves_the_total_to_others():
    first, second = tool("first"), tool("second")
    with Budget("q", tool_calls=4, per_tool={first: 2}).run() as run:
        assert (admitted(first, 3), admitted(second, 3)) == (2, 2)
    assert [refusal.limit for refusal in run.refusals] == ["per_tool", "tool_calls"]
    assert run.used.per_tool == {"first": 2, "second": 2}
    assert (run.remaining.tool_calls, run.remaining.per_tool, run.remaining.usd) == (0, {"first": 0}, None)


def test_nested_runs_spend_the_outer_allowance():
    search = tool()
    with Budget("outer", tool_calls=5).run() as outer:
        for _ in range(100):
            with Budget("inner", tool_calls=1).run():
                attempt(search)
    assert len(search.calls) == outer.used.tool_calls == 5
    assert outer.cut_short


def test_one_budget_on_several_tools_is_one_allowance_at_any_depth():
    shared = Budget("shared", tool_calls=3)
    inner = tool("inner", shared)

    @traced_budget(shared)
    def outer():
        with Budget("sub").run():
            return admitted(inner, 5)

    with Budget("request").run():
        assert outer() == 2
        assert shared.call_count == 3
        assert tool("free")() == "ok"


def test_a_budget_on_the_run_and_on_the_tool_is_charged_once():
    budget = Budget("both", tool_calls=2)
    with budget.run() as run:
        assert admitted(tool("search", budget, budget), 3) == run.used.tool_calls == 2


def test_a_call_that_raises_is_charged():
    @traced_budget
    def broken():
        raise KeyError("x")

    with Budget("q", tool_calls=2).run():
        for expected in (KeyError, KeyError, BudgetExceeded):
            with pytest.raises(expected):
                broken()


def test_a_priced_tool_is_checked_before_it_runs():
    with Budget("q", usd=1).run() as run:
        assert admitted(tool(usd="0.60"), 5) == 1
    assert (run.used.usd, run.remaining.usd) == (Decimal("0.60"), Decimal("0.40"))


@pytest.mark.parametrize(
    ("price", "cap"), [(0.1, 0.3), ("0.10", "0.30"), (Decimal("0.1234567"), "0.3703701")]
)
def test_money_is_exact_whatever_the_decimal_context(price, cap):
    with decimal.localcontext(prec=2), Budget("q", usd=cap).run() as run:
        assert admitted(tool(usd=price), 4) == 3
        assert run.used.usd == Decimal(str(cap))


def test_a_tiny_price_is_not_free():
    with Budget("q", usd=0).run():
        assert admitted(tool(usd="1e-20"), 1) == 0


@pytest.mark.parametrize("limit", ["tool_calls", "repeats", "seconds"])
def test_a_limit_of_zero_refuses_the_first_call(limit):
    with Budget("q", **{limit: 0}).run():
        assert attempt(tool()).limit == limit


def test_a_refused_call_charges_no_account():
    own = Budget("own", tool_calls=9)
    with Budget("outer", tool_calls=9).run() as outer, Budget("inner", tool_calls=0).run():
        attempt(tool("search", own, usd=1))
        assert (outer.used.tool_calls, outer.used.usd, own.call_count) == (0, 0, 0)


def test_a_tool_with_its_own_budget_needs_a_run():
    search = tool("search", Budget("own", tool_calls=1))
    with pytest.raises(RuntimeError, match=r"outside any run.*with Budget\(.*\.run\(\)"):
        search()
    assert search.calls == []
    assert admitted(Budget("call").run()(search), 3) == 3


def test_another_call_outside_a_run_is_a_run_of_its_own(seen):
    inner = tool("inner", Budget("own", tool_calls=2))
    outer = traced_budget(lambda: admitted(inner, 3))
    assert (outer(), outer()) == (2, 2)
    assert seen.metric("budget_unscoped_calls_total") == 2
    assert seen.metric("budget_runs_total") == 0
    assert current_run() is None


def test_require_run_makes_every_bare_call_an_error():
    with capture(require_run=True), pytest.raises(RuntimeError, match="outside any run"):
        tool()()


def test_two_budgets_of_one_name_cannot_share_an_account():
    loose, tight = tool("a", Budget("same", tool_calls=9)), tool("b", Budget("same", tool_calls=1))
    with Budget("q").run():
        loose()
        with pytest.raises(ValueError, match="rename one"):
            tight()


def test_an_async_tool_is_cancelled_at_the_deadline(seen):
    @traced_budget
    async def slow():
        await asyncio.sleep(30)
        return "finished"

    async def main():
        async with Budget("q", seconds=1).run() as run:
            with pytest.raises(BudgetExceeded) as refusal:
                await slow()
            await asyncio.sleep(0.01)  # The body itself goes on.
        return run, refusal.value

    run, refusal = asyncio.run(main())
    assert (refusal.limit, refusal.allowed) == ("seconds", 1)
    assert refusal.used >= 0.99
    assert (run.cut_short, run.used.tool_calls, run.remaining.seconds) == (True, 1, 0)
    assert len(seen.events("budget.refused")) == seen.metric("budget_refusals_total") == 1


def test_a_tools_own_timeout_is_not_a_refusal():
    @traced_budget
    async def impatient():
        raise TimeoutError

    with Budget("q", seconds=60).run() as run, pytest.raises(TimeoutError):
        asyncio.run(impatient())
    assert not run.cut_short


def test_a_sync_tool_finishes_past_the_deadline_and_the_next_is_refused():
    nap = traced_budget(lambda: time.sleep(0.3) or "done")
    with Budget("q", seconds=0.25).run():
        assert nap() == "done"
        assert attempt(nap).limit == "seconds"


def test_nesting_is_bounded():
    @Budget("q").run()
    def recurse():
        recurse()

    with pytest.raises(RuntimeError, match="nested more than 100 deep"):
        recurse()
    assert current_run() is None


def test_finished_runs_leave_nothing_behind():
    search = tool()

    def traffic(runs):
        for n in range(runs):
            with Budget("per-request", tool_calls=n % 3).run():
                admitted(search, 2)
        search.calls.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = traffic(300)
        assert traffic(3000) - before < 30_000
    finally:
        tracemalloc.stop()


def test_a_shadow_budget_on_a_tool_breaks_no_bare_call():
    assert tool("search", Budget("trial", tool_calls=0, shadow=True))() == "ok"
