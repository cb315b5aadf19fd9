import asyncio
from decimal import Decimal

import pytest
from anthropic import Anthropic, AsyncAnthropic, beta_async_tool, beta_tool

from budget_otel import Budget, setup, traced_budget
from budget_otel.integrations.anthropic import budgeted
from examples.scripted_model import ANSWER, Reply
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
    results = [(block["content"], block.get("is_error", False)) for block in last["messages"][-1]["content"]]
    assert results == [("shipped", False)] * 2 + [(run.refusals[0].message, True)] * 2
    assert (last["tool_choice"], answer.content[0].text, run.cut_short) == ({"type": "none"}, ANSWER, True)
    assert (run.used.model_calls, run.used.usd, caplog.text) == (2, Decimal("0.00022"), "")
    if seen:
        assert (
            sum(span.attributes.get("gen_ai.operation.name") == "execute_tool" for span in seen.spans()) == 4
        )


def test_a_server_held_thread_is_estimated_from_its_last_usage(model):
    model.script = Reply(tools=[("find_order", {"order_id": "1"})], input_tokens=6000)
    client = budgeted(Anthropic(base_url=model.url, api_key="test"))
    with Budget("q", input_tokens=20_000).run() as run:
        client.beta.messages.tool_runner(**REQUEST, tools=[find_order]).until_done()
    assert "previous_message_id" in model.requests[-1]["thread"]
    assert (run.used.input_tokens, model.requests[-1]["tool_choice"]) == (18_000, {"type": "none"})


@pytest.mark.parametrize(
    ("allowed", "thinking"),
    [(3000, {"type": "enabled", "budget_tokens": 2744}), (1100, {"type": "disabled"})],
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
    text = {"type": "text", "text": "word " * 6000}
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
