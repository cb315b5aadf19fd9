import asyncio

import pytest
from anthropic import Anthropic, AsyncAnthropic, beta_async_tool, beta_tool

from budget_otel import Budget, setup, traced_budget
from budget_otel.integrations.anthropic import budgeted
from examples.scripted_model import ANSWER, Reply, Step
from tests.support import attempt
from tests.support.clients import PRICES, Messages

REQUEST = {
    "model": "claude-haiku-4-5",
    "max_tokens": 500,
    "messages": [{"role": "user", "content": "Where?"}],
}


@beta_tool
@traced_budget
def find_order(order_id: str) -> str:
    """Look up one order."""
    return "shipped"


@beta_async_tool(name="find_order")
@traced_budget(name="find_order")
async def find_order_async(order_id: str) -> str:
    """Look up one order."""
    return "shipped"


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kind", [Anthropic, AsyncAnthropic])
def test_the_tool_runner_gets_exact_refusals_and_ends_with_an_answer(
    request, model, caplog, kind, stream, traced
):
    seen = request.getfixturevalue("seen") if traced else None
    model.script = Reply(tools=[("find_order", {"order_id": str(n)}) for n in range(4)])
    client = Messages(model).sync if kind is Anthropic else Messages(model).aio
    with Budget("q", tool_calls=2, usd=1).run() as run:
        tools = [find_order if kind is Anthropic else find_order_async]
        answer = client.beta.messages.tool_runner(**REQUEST, tools=tools, stream=stream).until_done()
        answer = answer if kind is Anthropic else asyncio.run(answer)
    _, last = model.requests
    *blocks, words = last["messages"][-1]["content"]
    results = [(block["content"], block.get("is_error", False)) for block in blocks]
    assert ("give your final answer" in words["text"], model.rejected) == (True, [])
    assert results == [("shipped", False)] * 2 + [(run.refusals[0].message, True)] * 2
    assert (last["tool_choice"], answer.content[0].text, run.cut_short) == ({"type": "none"}, ANSWER, True)
    assert (run.used.model_calls, run.used.usd, caplog.text) == (2, model.bill, "")
    if seen:
        assert (
            sum(span.attributes.get("gen_ai.operation.name") == "execute_tool" for span in seen.spans()) == 4
        )


def test_a_server_held_thread_is_estimated_from_its_last_usage(model):
    model.script = Reply(tools=[("find_order", {"order_id": "1"})], input_tokens=6000)
    client = budgeted(Anthropic(base_url=model.url, api_key="test"))
    with Budget("q", input_tokens=20_000).run() as run:
        client.beta.messages.tool_runner(**REQUEST, tools=[find_order]).until_done()
    assert "previous_message_id" in model.requests[-2]["thread"]
    assert (run.used.input_tokens, model.requests[-1]["tool_choice"]) == (18_000, {"type": "none"})


@pytest.mark.parametrize(
    ("allowed", "thinking"),
    [(3000, {"type": "enabled", "budget_tokens": 2048}), (1100, {"type": "disabled"})],
)
def test_thinking_stays_valid_under_a_clamp(model, allowed, thinking):
    with Budget("q", output_tokens=allowed).run():
        Messages(model).ask(cap=8000, thinking={"type": "enabled", "budget_tokens": 4000})
    assert (model.requests[0]["max_tokens"], model.requests[0]["thinking"]) == (allowed, thinking)


def test_counting_tokens_spends_nothing_and_carries_no_run_id(model, seen):
    api, sent = Messages(model), []
    api.sync._client.event_hooks["request"].append(lambda request: sent.append(str(request.headers.raw)))
    with Budget("q", model_calls=0).run() as run:
        api.sync.messages.count_tokens(model="scripted", messages=REQUEST["messages"])
    assert (run.used.model_calls, run.refusals, run.id in sent[0]) == (0, [], False)


def test_a_request_that_writes_the_cache_is_held_at_that_price(model, seen):
    setup(prices=PRICES)
    model.counts_tokens, text = False, {"type": "text", "text": "word " * 6000}
    with Budget("q", usd="0.02").run():
        assert attempt(Messages(model).ask, [{**text, "cache_control": {"type": "ephemeral"}}]).limit == "usd"
        Messages(model).ask([text])


def test_the_stream_helper_is_charged(model):
    with Budget("q").run() as run, Messages(model).sync.messages.stream(**REQUEST) as stream:
        assert "".join(stream.text_stream) == ANSWER
    assert run.used.tokens == 30


def test_a_deadline_never_lengthens_a_copys_timeout(model):
    api, timeouts = Messages(model), []
    api.sync._client.event_hooks["request"].append(
        lambda request: timeouts.append(request.extensions["timeout"])
    )
    with Budget("q", seconds=60).run():
        api.ask(client=api.sync.with_options(timeout=7))
    assert set(timeouts[0].values()) == {7}


def run_tools(model, **options):
    client = Anthropic(base_url=model.url, api_key="test")
    return client.beta.messages.tool_runner(**REQUEST | options, tools=[find_order]).until_done()


WANTS = Reply(tools=[("find_order", {"order_id": "1"})], thinks=True, output_tokens=150)


def test_clamped_thinking_on_a_thread_is_accepted_and_keeps_its_budget(model):
    model.script = [WANTS, WANTS, Reply(thinks=True)]
    with Budget("q", output_tokens=4000).run() as run:
        answer = run_tools(model, max_tokens=8000, thinking={"type": "enabled", "budget_tokens": 6000})
    assert (answer.content[-1].text, model.rejected, run.used.model_calls) == (ANSWER, [], 3)
    assert [request["thinking"]["budget_tokens"] for request in model.requests] == [2048] * 3


def test_the_replay_of_a_lost_thread_is_the_same_model_call(model):
    model.script = lambda _: (model.forget_threads(), WANTS if len(model.requests) < 3 else Reply())[1]
    lost = beta_tool(name="find_order")(lambda order_id: model.forget_threads() or "shipped")
    with Budget("q", model_calls=9).run() as run:
        Anthropic(base_url=model.url, api_key="test").beta.messages.tool_runner(
            **REQUEST, tools=[lost]
        ).until_done()
    assert model.rejected[0][0] == 404
    assert (run.used.model_calls, run.used.usd) == (3, model.bill)


def test_a_thread_that_its_caller_cannot_replay_keeps_its_fixed_fields(model):
    model.script, create = WANTS, Anthropic(base_url=model.url, api_key="test").beta.messages.create
    request = REQUEST | {"betas": ["message-threads-2026-08-12"]}
    with Budget("q", model_calls=2).run():
        first = create(**request, tools=[find_order.to_dict()], thread={"type": "create"})
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "shipped"}
        thread = {"type": "continue", "previous_message_id": first.id}
        create(**request | {"messages": [{"role": "user", "content": [result]}]}, thread=thread)
    assert (model.rejected, "tool_choice" in model.requests[1]) == ([], False)
    assert "give your final answer" in model.requests[1]["messages"][-1]["content"][-1]["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_conversation_goes_on_after_a_last_answer_outside_any_run(model, stream):
    model.script, messages = WANTS, Anthropic(base_url=model.url, api_key="test").messages
    request = REQUEST | {"tools": [find_order.to_dict()]}
    with Budget("q", model_calls=1).run():
        if stream:
            with messages.stream(**request) as events:
                answer = events.get_final_message()
        else:
            answer = messages.create(**request)
    later = [{"role": "assistant", "content": answer.content}, {"role": "user", "content": "And the other?"}]
    messages.create(**request | {"messages": [*REQUEST["messages"], *later]})
    assert ([block.text for block in answer.content], model.rejected) == ([ANSWER], [])


@pytest.mark.parametrize("mode", ["sync", "async stream"])
@pytest.mark.parametrize(
    ("options", "reply"),
    [
        ({"speed": "fast"}, Reply(input_tokens=5000)),
        ({"inference_geo": "us"}, Reply(input_tokens=5000, cache_write_1h=1000, web_searches=1)),
        ({}, Reply(steps=[Step("compaction", 150_000, 3000)])),
        ({}, Reply(steps=[Step("advisor_message", 20_000, 2000, "claude-haiku-4-5", cache_read=500)])),
        ({}, Reply(input_tokens=700, steps=[Step("fallback_message", 400, 260, "claude-sonnet-4-5")])),
    ],
    ids=["fast", "regional", "compaction", "advisor", "fallback"],
)
def test_every_step_and_fee_is_charged_at_its_own_price(model, mode, options, reply):
    model.script = reply
    with Budget("q", usd=50).run() as run:
        Messages(model, wrap=False).whole(mode, model="claude-opus-5", extra_body=options)
    assert (run.used.usd, run.used.tokens) == (model.bill, model.tokens)


@pytest.mark.parametrize(("category", "billed"), [("cyber", False), ("bio", True)])
def test_a_request_that_is_declined_before_any_output_costs_by_its_category(model, category, billed):
    declined = {"content": [], "stop_reason": "refusal", "stop_details": {"category": category}}
    model.script = Reply(output_tokens=0, edit=lambda body: body | declined)
    with Budget("q", usd=1).run() as run:
        Messages(model).ask(model="claude-opus-5")
    assert (run.used.tokens, run.used.usd) == (10, model.bill * billed)


def test_a_fallback_is_held_beside_the_attempt_before_it(model):
    fallbacks = [{"model": "claude-opus-5", "max_tokens": 9000}]
    with Budget("q", output_tokens=1000).run():
        Messages(model).ask(extra_body={"fallbacks": fallbacks})
    assert (model.requests[0]["max_tokens"], model.requests[0]["fallbacks"][0]["max_tokens"]) == (500, 500)


def test_tools_that_the_provider_runs_stay_on_in_the_last_request(model):
    with Budget("q", model_calls=1).run() as run:
        Messages(model).ask(extra_body={"tools": [{"type": "web_search_20250305", "name": "web_search"}]})
    assert ("tool_choice" in model.requests[0], run.cut_short) == (False, False)


def test_an_edit_that_clears_thinking_goes_when_thinking_does(model):
    edits = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919"}]
    options = {"thinking": {"type": "enabled", "budget_tokens": 4000}, "context_management": {"edits": edits}}
    with Budget("q", output_tokens=1100).run():
        Messages(model).ask(cap=8000, extra_body=options)
    assert model.requests[0]["context_management"] == {"edits": edits[1:]}
