"""What happens to a model request, over Messages, Chat Completions and Responses."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from budget_otel import Budget, BudgetExceeded, record_usage, setup, traced_budget
from budget_otel.models import prices
from examples.scripted_model import Reply
from tests.support import attempt, holds, tool
from tests.support.clients import PRICES, Chat, Messages, Responses

MODES = pytest.mark.parametrize("mode", ["sync", "async", "stream", "async stream"])


@pytest.fixture(params=[Messages, Chat, Responses])
def api(request, model, seen):
    setup(prices=PRICES)
    return request.param(model, wrap=False)


@MODES
def test_a_request_is_charged_what_was_billed(api, model, seen, mode):
    model.script = Reply(input_tokens=1000, cache_read=600, output_tokens=50)
    with Budget("q", usd=1, seconds=60).run() as run:
        api.whole(mode)
    used = run.used
    assert (used.model_calls, used.input_tokens, used.output_tokens, used.tokens) == (1, 1000, 50, 1050)
    assert used.usd == model.bill == Decimal("0.00096")
    assert [seen.metric("budget_tokens_total", type=each) for each in ("input", "cache_read", "output")] == [
        400,
        600,
        50,
    ]
    assert seen.metric("budget_calls_total", kind="model", name="scripted") == 1
    assert (seen.metric("budget_unmetered_calls_total"), holds(run), run.cut_short) == (0, [], False)
    (span,) = [span for span in seen.spans() if span.attributes.get("gen_ai.operation.name") == "chat"]
    assert (span.attributes["budget.cost.usd"], span.attributes["gen_ai.usage.output_tokens"]) == (
        0.00096,
        50,
    )
    assert run.id not in str(model.headers)


def test_a_shared_limit_ends_the_run_with_an_answer(api, model):
    model.script, search = Reply(tools=[("search", {})] * 4), tool()
    with Budget("q", tool_calls=2).run() as run:
        (results,) = api.agent(search)
    assert [result[:7] for result in results] == ["ok", "ok", "Refused", "Refused"]
    assert [request.get("tool_choice") for request in model.requests] == [None, api.off]
    assert run.cut_short


def test_the_last_model_call_has_tools_off(api, model):
    model.script = Reply(tools=[("search", {})])
    with Budget("q", model_calls=3).run() as run:
        api.agent(tool())
    assert [request.get("tool_choice") for request in model.requests] == [None, None, api.off]
    assert (run.cut_short, run.refusals) == (True, [])


def test_tools_go_off_after_two_turns_of_nothing_but_refusals(api, model):
    model.script = Reply(tools=[("search", {})])
    with Budget("q", per_tool={"search": 1}).run():
        assert len(api.agent(tool())) == 3
        api.ask(tools=["search"])  # A new conversation starts with tools on.
    assert [request.get("tool_choice") for request in model.requests] == [None, None, None, api.off, None]


@pytest.mark.parametrize("limits", [{"tokens": 6000}, {"output_tokens": 1200}, {"usd": "0.02"}])
def test_tokens_and_dollars_leave_room_for_an_answer(api, model, limits):
    model.script = Reply(tools=[("search", {})], input_tokens=600, output_tokens=200)
    with Budget("q", **limits).run() as run:
        api.agent(tool())
    ((name, allowed),) = limits.items()
    assert (model.requests[-1]["tool_choice"], run.cut_short, run.refusals) == (api.off, True, [])
    assert getattr(run.used, name) <= Decimal(allowed)


@MODES
@pytest.mark.parametrize(("wanted", "cut"), [(100, False), (5000, True)])
def test_a_cap_is_lowered_and_only_a_truncated_reply_is_cut_short(api, model, mode, wanted, cut):
    model.script = Reply(output_tokens=wanted)
    with Budget("q", output_tokens=4000).run() as run:
        api.whole(mode, cap=4096)
    assert (model.requests[0][api.cap], run.used.output_tokens, run.cut_short) == (
        4000,
        min(wanted, 4000),
        cut,
    )


def test_less_than_a_useful_reply_is_refused_unless_that_was_asked_for(api, model):
    with Budget("q", output_tokens=1255).run():
        record_usage(output_tokens=1000)
        assert attempt(api.ask).limit == "output_tokens"
        api.ask(cap=50)
    assert [request[api.cap] for request in model.requests] == [50]


def at_once(api, how):
    if how == "threads":
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(lambda _: attempt(api.ask, cap=2000), range(32)))

    async def main():
        return await asyncio.gather(*(api.ask_async(cap=2000) for _ in range(32)), return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize("how", ["threads", "tasks"])
def test_concurrent_requests_stay_under_a_dollar_cap(api, model, how):
    model.script = Reply(output_tokens=1999, delay=0.03)
    with Budget("q", usd="0.10").run() as run:
        results = at_once(api, how)
    assert Decimal("0.08") <= run.used.usd == model.bill <= Decimal("0.10")
    assert sum(isinstance(result, BudgetExceeded) for result in results) == 32 - len(model.requests)
    assert not holds(run)


@pytest.mark.parametrize("how", ["threads", "tasks"])
def test_cheap_requests_wait_for_holds_and_are_not_clamped(api, model, how):
    model.script = Reply(output_tokens=29, delay=0.01)
    with Budget("q", usd="0.10").run() as run:
        at_once(api, how)
    assert [request[api.cap] for request in model.requests] == [2000] * 32
    assert run.used.usd == 32 * Decimal("0.0003")


def test_cancelled_requests_leave_no_hold(api, model, seen):
    model.script = Reply(delay=1)

    async def main():
        sent, waiting = (asyncio.create_task(api.ask_async()) for _ in range(2))
        while not model.requests:
            await asyncio.sleep(0.01)
        waiting.cancel()
        sent.cancel()
        await asyncio.wait([sent, waiting])

    with Budget("q", output_tokens=1500).run() as run:
        asyncio.run(main())
    assert (holds(run), run.used.model_calls, seen.metric("budget_unmetered_calls_total")) == ([], 1, 1)
    assert (run.used.input_tokens > 0, run.used.output_tokens >= 256) == (True, True)


@MODES
def test_a_retry_is_the_same_model_call(api, model, seen, mode):
    model.script = [Reply(status=429), Reply(status=500), Reply(tools=[("search", {})])]
    with Budget("q", model_calls=1, tokens=5000).run() as run:
        api.whole(mode, tools=["search"])
    assert [request["tool_choice"] for request in model.requests] == [api.off] * 3
    assert (run.used.model_calls, run.used.tokens, holds(run)) == (1, 30, [])
    assert (
        seen.metric("budget_calls_total")
        == sum("budget.outcome" in span.attributes for span in seen.spans())
        == 1
    )


def test_a_rejected_request_is_a_call_that_spends_no_tokens(api, model, seen):
    model.script = Reply(status=400)
    with Budget("q", tokens=5000).run() as run:
        for _ in range(2):
            with pytest.raises(Exception, match="400"):
                api.ask()
    assert (run.used.model_calls, run.used.tokens, holds(run)) == (2, 0, [])
    assert seen.metric("budget_unmetered_calls_total") == 0


@pytest.mark.parametrize("ending", ["closed", "collected", "no usage"])
def test_a_stream_without_usage_is_charged_an_estimate(api, model, seen, ending):
    go = threading.Event()
    model.script = Reply(
        chunks=20, usage=False, after_event=lambda n: ending == "no usage" or n < 8 or go.wait(5)
    )
    with Budget("q", tokens=9000).run() as run:
        stream = api.ask(stream=True)
        for _ in range(6):
            next(stream)
        if ending == "closed":
            stream.close()
        elif ending == "no usage":
            list(stream)
        del stream
        gc.collect()
        assert not holds(run)
    go.set()
    assert (run.used.model_calls, seen.metric("budget_unmetered_calls_total")) == (1, 1)
    assert run.used.input_tokens >= 10
    assert run.used.output_tokens >= 7 * (20 if ending == "no usage" else 3)


def test_a_stream_that_outlives_its_run_keeps_its_hold_and_is_charged_in_the_end(api, model, seen):
    model.script = Reply(output_tokens=700)
    with Budget("outer", output_tokens=5000).run() as outer:
        with Budget("inner").run() as inner:
            stream = api.ask(stream=True)
        assert (inner.used.model_calls, inner.used.input_tokens > 0, bool(holds(outer))) == (1, True, True)
        list(stream)
    assert inner.used.tokens == outer.used.tokens == seen.metric("budget_tokens_total") == 710
    assert not holds(outer)


def test_a_stream_is_passed_on_as_it_arrives(api, model):
    got, waited = threading.Event(), []
    model.script = Reply(after_event=lambda n: waited.append(got.wait(5)))
    with Budget("q", tokens=9000).run():
        for _ in api.ask(stream=True):
            got.set()
    assert all(waited)


def test_a_request_does_not_wait_for_its_own_callers_open_stream(api, model):
    with Budget("q", output_tokens=1500).run(), api.ask(stream=True):
        api.ask()
        assert model.requests[1][api.cap] == 500


def test_a_sync_request_on_an_event_loop_takes_what_is_free(api, model):
    model.script = [Reply(delay=0.5), Reply()]

    async def main():
        other = asyncio.create_task(api.ask_async())
        while not model.requests:
            await asyncio.sleep(0.01)
        api.ask()
        await other

    with Budget("q", output_tokens=1500).run():
        asyncio.run(main())
    assert model.requests[1][api.cap] == 500


def test_waiting_is_bounded(api, model, monkeypatch):
    monkeypatch.setattr("budget_otel.models.holder.MAX_STALL", 0.05)
    with Budget("q", output_tokens=1100).run(), ThreadPoolExecutor(2) as pool:
        unread = pool.submit(api.ask, stream=True).result()
        assert "is busy" in str(attempt(api.ask))
        unread.close()
    assert len(model.requests) == 1


@MODES
def test_a_refusal_is_not_retried_or_wrapped_and_gets_a_span(api, model, seen, mode):
    with Budget("q", model_calls=0).run() as run, pytest.raises(BudgetExceeded, match="0 model calls"):
        api.whole(mode)
    assert (model.requests, run.used.model_calls) == ([], 0)
    assert len(seen.events("budget.refused")) == seen.metric("budget_calls_total", outcome="refused") == 1


@MODES
@pytest.mark.parametrize("slow", ["to answer", "in the middle"])
def test_a_request_times_out_at_the_deadline(api, model, seen, mode, slow):
    if slow == "in the middle" and "stream" not in mode:
        model.script = [Reply(status=500), Reply(delay=5)]
    else:
        stall = Reply(chunks=9, after_event=lambda n: time.sleep(0.05 if n < 3 else 5))
        model.script = Reply(delay=5) if slow == "to answer" else stall
    with Budget("q", seconds=0.3, tokens=9000).run() as run, pytest.raises(BudgetExceeded, match="seconds"):
        api.whole(mode)
    assert (holds(run), len(run.refusals), len(seen.events("budget.refused"))) == ([], 1, 1)
    assert run.used.input_tokens > 0


def test_after_an_overrun_there_is_no_last_answer(api):
    with Budget("q", usd=1).run():
        record_usage(usd=2)
        assert attempt(api.ask, tools=["search"]).limit == attempt(tool()).limit == "usd"


def test_a_model_with_no_price_is_rejected_under_a_dollar_limit_only(api, model):
    with Budget("q", usd=1).run() as run, pytest.raises(RuntimeError, match=r"'mystery'.*setup\(prices="):
        api.ask(model="mystery")
    assert (model.requests, run.used.model_calls) == ([], 0)
    with Budget("q", tokens=5000).run() as run:
        api.ask(model="mystery")
    assert (run.used.tokens, run.used.usd) == (30, 0)


def test_a_forced_tool_stays_forced_on_the_last_request(api, model):
    model.script = Reply(tools=[("answer", {})])
    with Budget("q", model_calls=1).run() as run:
        assert api.calls(api.ask(tools=["search", "answer"], tool_choice=api.forcing("answer"))) == ["answer"]
    assert not run.cut_short


def test_parallel_tools_sets_the_providers_flag(api, model):
    with Budget("q", parallel_tools=False).run():
        api.ask(tools=["search"])
        api.ask()
    flags = [
        (r.get("parallel_tool_calls"), r.get("tool_choice", {}).get("disable_parallel_tool_use"))
        for r in model.requests
    ]
    assert flags[0] in [(False, None), (None, True)]
    assert flags[1] == (None, None)


@MODES
def test_a_shadow_budget_and_no_budget_send_the_same_request(api, model, seen, mode):
    api.whole(mode, tools=["search"])
    with Budget(
        "q", model_calls=0, output_tokens=1, parallel_tools=False, seconds=0, shadow=True
    ).run() as run:
        api.whole(mode, tools=["search"])
    assert model.requests[0] == model.requests[1]
    assert (run.cut_short, len(run.refusals)) == (False, 1)


def test_outside_a_run_only_a_budgeted_client_is_counted_or_required_to_have_one(api, seen):
    client = api.budgeted(api.sync)
    api.ask(client=client)
    setup(require_run=True)
    api.ask()
    assert seen.metric("budget_unscoped_calls_total") == 1
    with pytest.raises(RuntimeError, match="outside any run"):
        api.ask(client=client)


def test_budgeting_twice_or_copying_the_client_counts_once(api):
    with Budget("q").run() as run:
        api.ask(client=api.budgeted(api.budgeted(api.sync).with_options(timeout=9)))
    assert (run.used.model_calls, run.used.tokens) == (1, 30)


@pytest.mark.parametrize("requests", [1, 3])
def test_a_wrapper_around_a_client_agrees_with_it(api, model, requests):
    own = Budget("own", output_tokens=300)
    ask = traced_budget(own, kind="model")(lambda: [api.ask(cap=100) for _ in range(requests)][-1])
    with Budget("q").run() as run:
        ask()
    assert (run.used.model_calls, run.used.tokens, own.used.tokens) == (
        requests,
        30 * requests,
        30 * requests,
    )


def test_a_raw_streaming_response_is_charged(api, model):
    with Budget("q").run() as run, api.ask(client=api.sync.with_streaming_response) as response:
        assert response.json() == response.json()
    assert run.used.tokens == 30


def test_dropped_streams_keep_no_finished_runs_alive(api):
    runs, streams = weakref.WeakSet(), []
    for _ in range(20):
        with Budget("q", tokens=9000).run() as run:
            streams.append(api.ask(stream=True))
            next(streams[-1])
        runs.add(run)
    streams.clear()
    for _ in range(2):
        gc.collect()
        with Budget("q").run():
            api.ask()
    gc.collect()
    assert len(runs) <= 2


@pytest.mark.parametrize("wrapped", [False, True])
def test_requests_wait_for_each_other_beside_an_unrelated_stream(api, model, wrapped):
    async def several():
        await asyncio.gather(*(api.ask_async() for _ in range(5)))

    with Budget("earlier", tokens=9000).run():
        stream = api.ask(stream=True)
    with stream, Budget("q", output_tokens=2000).run() as run:
        asyncio.run((traced_budget(kind="model")(several) if wrapped else several)())
    assert ([request[api.cap] for request in model.requests], run.used.output_tokens) == ([1000] * 6, 100)


def test_a_retry_does_not_sleep_past_the_deadline(api, model, monkeypatch):
    model.script, model.retry_after_ms, slept = Reply(status=429), 50_000, []

    def sleep(seconds, real=time.sleep):
        if threading.current_thread() is threading.main_thread():
            slept.append(seconds)
        real(min(seconds, 1))

    monkeypatch.setattr(time, "sleep", sleep)
    with Budget("q", seconds=0.3).run(), pytest.raises(BudgetExceeded, match="seconds"):
        api.ask()
    assert max(slept) <= 0.31


def test_a_batch_is_rejected_under_a_limit_that_it_would_escape(api, seen):
    def batch():
        if isinstance(api, Messages):
            return api.sync.messages.batches.create(requests=[])
        return api.sync.batches.create(input_file_id="f", endpoint="/v1/responses", completion_window="24h")

    with Budget("q", tokens=9000).run(), pytest.raises(RuntimeError, match="batches cannot be metered"):
        batch()
    with Budget("q").run(), pytest.raises(RuntimeError, match="the limits of 'own' could not hold"):
        traced_budget(Budget("own", tokens=9000))(batch)()
    with Budget("q", tool_calls=1).run():
        batch()
    with Budget("q", usd=1).run():
        traced_budget(usd="0.5")(batch)()
    assert seen.metric("budget_unmetered_calls_total") == 1


def test_a_stream_that_is_collected_just_as_its_run_closes_is_charged_once(api, seen, monkeypatch):
    cost = prices.cost
    with Budget("q", tokens=9000).run() as run:
        streams = [api.ask(stream=True)]
        monkeypatch.setattr(prices, "cost", lambda *args: (streams.clear(), gc.collect(), cost(*args))[-1])
    assert (run.used.tokens, holds(run)) == (seen.metric("budget_tokens_total"), [])
    assert run.used.tokens > 0


def test_a_request_that_is_made_while_a_wrapped_stream_is_read_is_another(api, model):
    @traced_budget(kind="model")
    def events():
        yield from api.ask(stream=True)

    with Budget("q", model_calls=1).run():
        stream = events()
        next(stream)
        assert attempt(api.ask).limit == "model_calls"
        list(stream)
    assert len(model.requests) == 1


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_keep_alive_bytes_do_not_stretch_the_deadline(api, model, mode):
    model.script = Reply(keep_alive=30)
    with Budget("q", seconds=0.3).run(), pytest.raises(BudgetExceeded, match="seconds"):
        api.whole(mode)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_compressed_reply_is_read(api, model, mode):
    model.script = Reply(gzip=True, tools=[("search", {})], thinks=True)
    with Budget("q", model_calls=1).run() as run:
        assert api.calls(api.whole(mode, tools=["search"])) == []
    assert run.used.usd == model.bill


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_slow_error_does_not_stretch_the_deadline(api, model, mode):
    model.script = Reply(status=503, keep_alive=30)
    with Budget("q", seconds=0.3).run() as run, pytest.raises(BudgetExceeded, match="seconds"):
        api.whole(mode)
    assert run.used.tokens == 0
