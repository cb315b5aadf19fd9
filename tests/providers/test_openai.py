import time
from decimal import Decimal

import openai
import pytest

from budget_otel import Budget, setup
from budget_otel.integrations.openai import budgeted
from examples.scripted_model import ANSWER, Reply
from examples.scripted_model.wire import Response
from tests.support import attempt, holds, tool
from tests.support.clients import Chat, Responses


@pytest.mark.parametrize("asked", [False, True])
def test_the_usage_chunk_reaches_only_a_caller_who_asked_for_it(model, asked):
    with Budget("q").run() as run:
        chunks = list(Chat(model).ask(stream=True, stream_options={"include_usage": True} if asked else None))
    assert ([len(chunk.choices) for chunk in chunks], run.used.tokens) == ([1, 1, 0] if asked else [1, 1], 30)


@pytest.mark.parametrize(
    ("name", "allowed", "sent"),
    [
        ("gpt-4o", 900, 900),
        ("gpt-4o", 20_000, None),
        ("gpt-5", 50_000, 50_000),
        ("other", 50_000, 16_384),
        ("other", 200_000, None),
    ],
)
def test_a_request_without_a_cap_gets_one_only_if_it_could_overrun(model, name, allowed, sent):
    with Budget("q", output_tokens=allowed).run():
        Chat(model).ask(cap=None, model=name)
    assert model.requests[0].get("max_tokens" if name == "other" else "max_completion_tokens") == sent


def test_the_older_cap_field_is_lowered_in_place_and_shared_among_choices(model):
    with Budget("q", output_tokens=1200).run():
        Chat(model).ask(cap=None, max_tokens=1000, n=3)
    assert (model.requests[0]["max_tokens"], "max_completion_tokens" in model.requests[0]) == (400, False)


def test_embeddings_spend_tokens_and_dollars_but_are_not_model_calls(model):
    with Budget("q", model_calls=0, usd=1).run() as run:
        Chat(model).sync.embeddings.create(model="text-embedding-3-small", input="hi")
    assert (run.used.model_calls, run.used.tokens, run.used.usd > 0) == (0, 10, True)


def test_a_continued_response_is_estimated_from_its_history(model):
    model.script, api = Reply(input_tokens=3000), Responses(model)
    with Budget("q", input_tokens=5000).run():
        first = api.ask()
        assert attempt(api.ask, previous_response_id=first.id).limit == "input_tokens"
        assert attempt(api.ask, previous_response_id="from another process").limit == "input_tokens"


def test_a_background_response_is_charged_its_worst_case(model):
    model.script = Reply(usage=False)
    with Budget("q").run() as run:
        Responses(model).ask(background=True)
    assert run.used.output_tokens == 1000


def test_with_interception_off_only_the_budgeted_copy_is_governed(model, seen):
    setup(intercept=False)
    api = Chat(model, wrap=False)
    with Budget("q", model_calls=0).run():
        assert attempt(api.ask, client=budgeted(api.sync)).limit == "model_calls"
        assert api.ask().choices
    with pytest.raises(TypeError, match="takes an OpenAI client"):
        budgeted("client")


def test_a_copy_with_a_new_http_client_keeps_its_budget(model, seen):
    setup(intercept=False)
    api = Chat(model)
    client = api.sync.with_options(timeout=5).with_options(http_client=openai.DefaultHttpxClient())
    with Budget("q", model_calls=0).run():
        assert attempt(api.ask, client=client).limit == "model_calls"


def test_the_older_functions_field_gets_a_last_answer(model):
    with Budget("q", model_calls=1).run():
        Chat(model).ask(functions=[{"name": "search"}])
    assert model.requests[0]["function_call"] == "none"


def test_a_compaction_that_might_not_fit_is_refused_since_it_takes_no_cap(model):
    with Budget("q", output_tokens=300).run():
        assert (
            attempt(Chat(model).sync.responses.compact, model="gpt-5", input="word " * 900).limit
            == "output_tokens"
        )


@pytest.mark.parametrize("cap", [None, 900])
@pytest.mark.parametrize("habit", ["deepseek", "ollama"])
def test_a_cap_holds_on_a_server_that_ignores_the_newer_field(model, habit, cap):
    model.habit, model.script = habit, Reply(output_tokens=8000)
    with Budget("q", output_tokens=1000).run() as run:
        Chat(model).ask(cap=cap, model="deepseek-chat")
    assert run.used.output_tokens == model.billed[0].output_tokens == (cap or 1000)


@pytest.mark.parametrize("mode", ["stream", "async stream"])
def test_a_field_that_a_server_rejects_is_left_out_from_then_on(model, mode):
    model.habit = "mistral"
    with Budget("q", model_calls=2, usd=1).run() as run:
        for _ in range(2):
            Chat(model).whole(mode, cap=None, model="mistral-large-latest")
    assert (len(model.rejected), run.used.model_calls, run.used.usd) == (1, 2, model.bill)


@pytest.mark.parametrize(
    ("name", "deployed", "limits", "sent"),
    [
        ("prod", "o3", {"output_tokens": 900}, {"max_completion_tokens": 900}),
        ("deepseek-chat", None, {"output_tokens": 50_000}, {"max_tokens": 8192}),
        ("o3", None, {"parallel_tools": False}, {}),
    ],
)
def test_a_rewrite_that_a_model_rejects_is_corrected(model, name, deployed, limits, sent):
    model.deployments, api = {"prod": deployed}, Chat(model)
    client = api.sync.with_options(base_url=f"{model.url}/openai/deployments/prod") if deployed else api.sync
    with Budget("q", **limits).run() as run:
        api.ask(cap=None, model=name, tools=["search"], client=client)
    added = {
        field: v for field, v in model.requests[0].items() if field not in ("model", "messages", "tools")
    }
    assert (added, run.used.model_calls) == (sent, 1)


@pytest.mark.parametrize("habit", ["ollama", "mistral"])
def test_the_words_of_a_last_answer_go_where_the_server_takes_them(model, habit):
    model.habit, model.script, api = habit, Reply(tools=[("search", {})]), Chat(model)
    messages = [{"role": "user", "content": "hi"}]
    with Budget("q", model_calls=2).run():
        asked = api.ask(cap=None, tools=["search"], messages=messages).choices[0].message
        messages += [asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": tool()()}]
        assert api.ask(cap=None, tools=["search"], messages=messages).choices[0].message.content == ANSWER
    assert "give your final answer" in model.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize("mode", ["sync", "stream"])
@pytest.mark.parametrize(
    ("kind", "habit", "options", "reply"),
    [
        (Chat, "xai", {"model": "grok-4-fast-reasoning"}, Reply(output_tokens=900, reasoning_tokens=800)),
        (Chat, "openrouter", {"model": "openai/gpt-4o"}, Reply(input_tokens=1000)),
        (Chat, None, {"model": "gpt-audio"}, Reply(input_tokens=900, audio_input=800, audio_output=15)),
        (Chat, None, {"model": "gpt-5.4", "service_tier": "priority"}, Reply(input_tokens=1000)),
        (Chat, None, {"model": "gpt-4o", "extra_body": {"n": 3, "model": "gpt-5"}}, Reply()),
        (Responses, None, {"model": "gpt-5", "service_tier": "flex"}, Reply(web_searches=2, file_searches=1)),
    ],
    ids=["reasoning apart", "a gateway's cost", "audio", "priority", "extra_body", "hosted tools"],
)
def test_the_charge_is_the_bill(model, mode, kind, habit, options, reply):
    model.habit, model.script = habit, reply
    with Budget("q", usd=5).run() as run:
        kind(model, wrap=False).whole(mode, **options)
    assert (run.used.usd, run.used.tokens) == (model.bill, model.tokens)


@pytest.mark.parametrize("cause", ["default tier", "deployment", "markup"])
def test_a_reply_that_was_dearer_than_asked_is_held_at_that_rate_next_time(model, cause):
    model.default_tier = "priority" if cause == "default tier" else "default"
    model.habit = "openrouter" if cause == "markup" else None
    model.deployments = {"gpt-4o-mini": "gpt-5.4"} if cause == "deployment" else {}
    api, model.script = Chat(model), [Reply(), Reply(output_tokens=16_000)]
    path = "/openai/deployments/gpt-4o-mini" if cause == "deployment" else ""
    for _ in range(2):
        with Budget("q", usd="0.005").run() as run:
            api.ask(cap=None, model="gpt-4o-mini", client=api.sync.with_options(base_url=model.url + path))
    assert Decimal("0.004") < run.used.usd == model.bills[1] <= Decimal("0.005")


@pytest.mark.parametrize(
    "options",
    [{"model": "gpt-5.4", "service_tier": "auto"}, {"model": "gpt-audio", "modalities": ["text", "audio"]}],
)
@pytest.mark.parametrize("usd", ["0.05", "0.0165"])
def test_the_first_request_is_held_at_the_dearest_rate_that_may_apply(model, options, usd):
    model.default_tier, model.script = (
        "priority",
        Reply(output_tokens=16_000, audio_output=16_000 * ("modalities" in options)),
    )
    with Budget("q", usd=usd).run():
        attempt(Chat(model).ask, cap=None, **options)
    assert model.bill <= Decimal(usd)
    assert model.requests or usd != "0.05"


def test_a_request_that_only_the_standard_tier_can_pay_for_asks_for_that(model):
    model.default_tier, model.script = "priority", Reply(output_tokens=16_000)
    with Budget("q", usd="0.006").run() as run:
        Chat(model).ask(model="gpt-5.4", service_tier="auto")
    assert model.requests[0]["service_tier"] == "default"
    assert run.used.usd == model.bill <= Decimal("0.006")


@pytest.mark.parametrize("mode", ["sync", "stream"])
@pytest.mark.parametrize(
    ("count", "readable"), [(None, False), (0, False), (-1, False), (10**15, False), ("200", True)]
)
def test_counts_are_read_if_they_can_be_and_else_estimated_high(model, seen, mode, count, readable):
    usage = {"prompt_tokens": count, "completion_tokens": count}
    model.script = Reply("word " * 200, input_tokens=200, output_tokens=200, usage_override=usage)
    with Budget("q", usd=1).run() as run:
        Chat(model).whole(mode, text="word " * 200, model="gpt-4o")
    assert model.bill <= run.used.usd <= (1 if readable else 3) * model.bill
    assert seen.metric("budget_unmetered_calls_total") == (not readable)


@pytest.mark.parametrize("kind", [Chat, Responses])
def test_a_dropped_stream_of_a_reasoning_model_is_charged_for_what_it_may_have_thought(model, kind):
    model.script = Reply(output_tokens=3000, reasoning_tokens=2900, chunks=3000)
    with Budget("q", usd=1).run() as run, kind(model).ask(cap=8000, model="gpt-5", stream=True) as stream:
        next(stream)
    assert model.bill <= run.used.usd


@pytest.mark.parametrize(
    "odd", [{"choices": [None]}, {"model": 7}, {"usage": []}, {"id": {}}, {"choices": 3, "service_tier": 1}]
)
def test_an_odd_reply_reaches_the_caller_and_leaves_no_hold(model, odd):
    model.script = Reply(edit=lambda body: body | odd)
    with Budget("q", usd=1).run() as run:
        assert Chat(model).ask(model="gpt-4o").created == 1
    assert (holds(run), run.used.usd > 0) == ([], True)


@pytest.mark.parametrize("kind", [Chat, Responses])
def test_the_last_request_forces_a_frameworks_answer_tool(model, kind):
    model.script, api = Reply(tools=[("search", {}), ("final_answer", {})]), kind(model)
    with Budget("q", model_calls=1).run():
        assert api.calls(api.ask(tools=["search", "final_answer"], tool_choice="required")) == [
            "final_answer"
        ]


def test_the_older_completions_are_clamped_for_each_prompt(model):
    model.script = Reply(output_tokens=900)
    with Budget("q", output_tokens=1000).run() as run:
        Chat(model).sync.completions.create(model="gpt-3.5-turbo-instruct", prompt=["a", "b"], max_tokens=900)
    assert (model.requests[0]["max_tokens"], run.used.tokens) == (500, model.tokens)


def rejecting(model, *errors):
    """The server answers its next requests with these errors, and then as scripted."""
    post, waiting = model.post, list(errors)
    model.post = lambda *request: Response(400, waiting.pop(0).encode()) if waiting else post(*request)


def test_a_cap_that_was_too_large_once_is_still_sent_later(model):
    model.habit, model.script = "deepseek", Reply(output_tokens=8000)
    for allowed, cap in ((50_000, 16_000), (1000, 16_000)):
        with Budget("q", output_tokens=allowed).run() as run:
            Chat(model).ask(cap=cap, model="deepseek-chat")
    assert ([request["max_tokens"] for request in model.requests], run.used.output_tokens) == (
        [8192, 1000],
        1000,
    )


def test_a_rejection_that_was_not_our_doing_changes_no_later_request(model):
    rejecting(model, *["bad temperature in {stream_options, tool_choice}"] * 3)
    with Budget("q", model_calls=1).run(), pytest.raises(openai.BadRequestError):
        Chat(model).whole("stream", tools=["search"])
    with Budget("q", model_calls=1).run():
        Chat(model).whole("stream", tools=["search"])
    assert (model.requests[0]["tool_choice"], "stream_options" in model.requests[0]) == ("none", True)


def test_a_rejection_that_names_no_field_is_tried_without_ours(model):
    rejecting(model, "bad request")
    with Budget("q", tool_calls=1).run():
        Chat(model).whole("stream")
    assert "stream_options" not in model.requests[0]


def test_a_server_that_ignores_the_cap_under_an_openai_name_is_found_out(model):
    model.habit, model.script = "ollama", Reply(output_tokens=8000)
    for _ in range(2):
        with Budget("q", output_tokens=1000).run() as run:
            Chat(model).ask(cap=None, model="gpt-4o")
    assert run.used.output_tokens == 1000


def test_a_cheap_reply_does_not_erase_a_dear_one(model):
    model.script = [Reply(), Reply(), Reply(output_tokens=16_000)]
    for behind in ("gpt-4o", "gpt-4o-mini", "gpt-4o"):
        model.deployments = {"gpt-4o-mini": behind}
        with Budget("q", usd="0.01").run():
            Chat(model).ask(cap=None, model="gpt-4o-mini")
    assert Decimal("0.009") < model.bills[2] <= Decimal("0.01")


def test_a_caller_who_stops_at_the_finish_reason_is_charged_the_bill_and_holds_nothing(model):
    model.script = Reply(output_tokens=6000, reasoning_tokens=5900, after_event=lambda _: time.sleep(0.01))
    with Budget("q", usd="0.10").run() as run:
        stream = Chat(model).ask(cap=None, model="gpt-5", stream=True)
        next(chunk for chunk in stream if chunk.choices[0].finish_reason)
        assert (run.used.usd, holds(run)) == (model.bill, [])
