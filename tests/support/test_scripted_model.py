"""The scripted provider, through the plain SDKs: each format parses, and each rule rejects."""

import gzip
import http.client
import json
import time
from decimal import Decimal

import pytest

from examples.scripted_model import ANSWER, Rejection, Reply, ScriptedModel, Step, wire_bytes

HI = [{"role": "user", "content": "hi"}]
LONG = "The order was sent on time. " * 300
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
LOOK = [("look", {"q": "a"})]
HAIKU = "anthropic.claude-haiku-4-5-20251001-v1:0"
LLAMA = "meta.llama3-3-70b-instruct-v1:0"

CLAUDE_TOOLS = [{"name": "look", "input_schema": SCHEMA}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
RESPONSES_TOOLS = [{"type": "function", "name": "look", "parameters": SCHEMA}]
GEMINI_TOOLS = [{"function_declarations": [{"name": "look"}]}]
CONVERSE_TOOLS = {"tools": [{"toolSpec": {"name": "look", "inputSchema": {"json": SCHEMA}}}]}

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def result(id="c", content="ok"):
    return {"type": "tool_result", "tool_use_id": id, "content": content}


CLAUDE_CALL = assistant({"type": "tool_use", "id": "c", "name": "look", "input": {}})
CHAT_CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}],
}
CHAT_RESULT = {"role": "tool", "tool_call_id": "c", "content": "ok"}
CONVERSE_HI = user({"text": "hi"})
CONVERSE_CALL = assistant({"toolUse": {"toolUseId": "c", "name": "look", "input": {}}})
CONVERSE_RESULT = {"toolResult": {"toolUseId": "c", "content": [{"text": "ok"}]}}


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


def anthropic_client(model, platform="anthropic"):
    import anthropic

    options = {"base_url": model.url, "max_retries": 0, "timeout": 10}
    if platform == "bedrock":
        keys = {"aws_access_key": "test", "aws_secret_key": "test"}
        return anthropic.AnthropicBedrock(**keys, aws_region="us-east-1", **options)
    if platform == "vertex":
        return anthropic.AnthropicVertex(access_token="test", project_id="p", region="global", **options)
    return anthropic.Anthropic(api_key="test", **options)


def openai_client(model):
    import openai

    return openai.OpenAI(base_url=f"{model.url}/v1", api_key="test", max_retries=0)


def gemini_client(model):
    from google import genai

    return genai.Client(vertexai=False, api_key="test", http_options={"base_url": model.url})


def bedrock_client(model, secret="test"):
    import boto3
    from botocore.config import Config

    return boto3.client(
        "bedrock-runtime",
        endpoint_url=model.url,
        region_name="us-east-1",
        aws_access_key_id="test",
        aws_secret_access_key=secret,
        config=Config(retries={"total_max_attempts": 1}, parameter_validation=False, defaults_mode="legacy"),
    )


def claude(server, stream=False, platform="anthropic", **request):
    request = {"model": "scripted", "max_tokens": 2000, "messages": HI} | request
    with anthropic_client(server, platform) as client:
        if not stream:
            return client.beta.messages.create(**request)
        with client.beta.messages.stream(**request) as events:
            return events.get_final_message()


def chat(server, stream=False, **request):
    request = {"model": "scripted", "messages": HI} | request
    with openai_client(server) as client:
        if not stream:
            return client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()


def respond(server, stream=False, **request):
    request = {"model": "scripted", "input": "hi"} | request
    with openai_client(server) as client:
        if not stream:
            return client.responses.create(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()


def gemini(server, stream=False, contents="hi", **config):
    request = {"model": "gemini-2.5-flash", "contents": contents, "config": config}
    with gemini_client(server) as client:
        if stream:
            return list(client.models.generate_content_stream(**request))[-1]
        return client.models.generate_content(**request)


def converse(server, **request):
    return bedrock_client(server).converse(**{"modelId": f"us.{HAIKU}", "messages": [CONVERSE_HI]} | request)


def post(model, path, body):
    """The response and its bytes, with nothing decoded."""
    connection = http.client.HTTPConnection("127.0.0.1", model.server_port)
    try:
        connection.request("POST", path, json.dumps(body) if isinstance(body, dict) else body)
        response = connection.getresponse()
        return response, response.read()
    finally:
        connection.close()


def assert_rejected(model, ask, reason, status=400):
    """The SDK raises the reason, and the request is neither recorded nor billed."""
    requests, bill = len(model.requests), model.bill
    with pytest.raises(Exception, match=reason):
        ask()
    assert model.rejected[-1][0] == status
    assert (len(model.requests), model.bill) == (requests, bill)


# Formats


@streamed_or_not
@pytest.mark.parametrize(
    ("platform", "name", "bill"),
    [
        ("anthropic", "claude-haiku-4-5", "0.00011"),
        ("vertex", "claude-haiku-4-5@20251001", "0.00011"),
        ("bedrock", f"global.{HAIKU}", "0.00011"),
        ("bedrock", f"us.{HAIKU}", "0.000121"),
    ],
)
def test_messages_parse_on_each_platform(model, stream, platform, name, bill):
    model.script = Reply(tools=LOOK, thinks=True)
    reply = claude(model, stream, platform, model=name, tools=CLAUDE_TOOLS)
    thinking, call = reply.content
    assert thinking.signature
    assert (call.id, call.name, call.input) == ("id_1_0", *LOOK[0])
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (10, 20)
    assert model.bills == [Decimal(bill)]
    assert claude(model, stream, platform, model=name).content[-1].text == ANSWER


@streamed_or_not
def test_chat_parses(model, stream):
    model.script = Reply(tools=LOOK, reasoning_tokens=5, cache_read=4)
    reply = chat(model, stream, tools=CHAT_TOOLS)
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"q": "a"}'
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    assert reply.usage.prompt_tokens_details.cached_tokens == 4
    assert chat(model, stream, tools=CHAT_TOOLS, tool_choice="none").choices[0].message.content == ANSWER


@streamed_or_not
def test_responses_parse(model, stream):
    model.script = Reply(tools=LOOK, reasoning_tokens=5, web_searches=2, file_searches=1)
    reply = respond(model, stream, model="gpt-5", tools=RESPONSES_TOOLS)
    kinds = ["reasoning", "web_search_call", "web_search_call", "file_search_call", "function_call"]
    assert [item.type for item in reply.output] == kinds
    assert reply.usage.output_tokens_details.reasoning_tokens == 5
    assert model.bill == Decimal("0.0227125")
    assert respond(model, stream).output_text == ANSWER


@streamed_or_not
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_legacy_completions_parse_and_stop_at_sixteen_tokens(model, stream):
    reply = openai_client(model).completions.create(model="scripted", prompt="hi", stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == ANSWER
    assert choices[-1].finish_reason == "length"
    assert model.tokens == 10 + 16


@streamed_or_not
def test_gemini_parses(model, stream):
    model.script = Reply(tools=LOOK, reasoning_tokens=5, web_searches=2, chunks=2)
    reply = gemini(model, stream, tools=GEMINI_TOOLS)
    assert reply.function_calls[0].args == {"q": "a"}
    assert (reply.usage_metadata.candidates_token_count, reply.usage_metadata.thoughts_token_count) == (15, 5)
    assert len(reply.candidates[0].grounding_metadata.web_search_queries) == 2
    assert model.bill == Decimal("0.035053")
    off = {"function_calling_config": {"mode": "NONE"}}
    assert gemini(model, stream, tools=GEMINI_TOOLS, tool_config=off).text == ANSWER


def test_a_gemini_stream_without_sse_is_one_array():
    body = {"contents": [{"parts": [{"text": "hi"}]}]}
    chunks = json.loads(wire_bytes("/v1beta/models/m:streamGenerateContent", body, Reply(chunks=3)))
    assert [chunk["usageMetadata"]["totalTokenCount"] for chunk in chunks] == [10, 10, 30]


def test_converse_parses(model):
    model.script = Reply(tools=LOOK, cache_read=4)
    reply = converse(model, toolConfig=CONVERSE_TOOLS)
    assert reply["output"]["message"]["content"][0]["toolUse"]["input"] == {"q": "a"}
    assert (reply["usage"]["inputTokens"], reply["usage"]["cacheReadInputTokens"]) == (6, 4)


@pytest.mark.parametrize(
    ("tools", "delta"), [([], {"text": ANSWER}), (LOOK, {"toolUse": {"input": '{"q": "a"}'}})]
)
def test_converse_streams(model, tools, delta):
    model.script = Reply(tools=tools)
    request = {"modelId": HAIKU, "messages": [CONVERSE_HI], "toolConfig": CONVERSE_TOOLS}
    stream = bedrock_client(model).converse_stream(**request)["stream"]
    events = {name: event for each in stream for name, event in each.items()}
    assert events["contentBlockDelta"]["delta"] == delta
    assert events["metadata"]["usage"]["totalTokens"] == 30


@pytest.mark.parametrize(
    ("name", "body"),
    [
        (LLAMA, {"prompt": "hi", "max_gen_len": 7}),
        (HAIKU, {"anthropic_version": "bedrock-2023-05-31", "messages": HI, "max_tokens": 7}),
    ],
)
def test_invoke_model_adds_bedrocks_counts(model, name, body):
    client, request = bedrock_client(model), {"modelId": name, "body": json.dumps(body)}
    reply = client.invoke_model(**request)
    assert ANSWER in reply["body"].read().decode()
    assert reply["ResponseMetadata"]["HTTPHeaders"]["x-amzn-bedrock-output-token-count"] == "7"
    *_, last = client.invoke_model_with_response_stream(**request)["body"]
    assert json.loads(last["chunk"]["bytes"])["amazon-bedrock-invocationMetrics"]["outputTokenCount"] == 7


def test_embeddings_bill_only_their_input(model):
    reply = openai_client(model).embeddings.create(model="text-embedding-3-small", input=["a", "b"])
    assert len(reply.data) == 2
    with gemini_client(model) as client:
        assert (
            len(client.models.embed_content(model="gemini-embedding-001", contents=["a", "b"]).embeddings)
            == 2
        )
    _, data = post(model, "/v1beta/models/gemini-embedding-001:embedContent", {"content": {"parts": []}})
    assert json.loads(data)["embedding"]["values"]
    reply = bedrock_client(model).invoke_model(
        modelId="amazon.titan-embed-text-v2:0", body='{"inputText": "a"}'
    )
    assert json.load(reply["body"])["inputTextTokenCount"] == 10
    assert model.bills == [Decimal(bill) for bill in ("2e-7", "1.5e-6", "1.5e-6", "2e-7")]


def test_an_azure_deployment_is_billed_as_its_model(model):
    import openai

    model.deployments = {"gpt-4o-mini": "gpt-4o"}
    client = openai.AzureOpenAI(azure_endpoint=model.url, api_key="test", api_version="2024-10-21")
    assert client.chat.completions.create(model="gpt-4o-mini", messages=HI).model == "gpt-4o"
    assert model.paths == ["/openai/deployments/gpt-4o-mini/chat/completions?api-version=2024-10-21"]
    assert model.bill == Decimal("0.000225")


def test_a_response_continues_from_the_one_before(model):
    model.script = Reply(tools=LOOK, input_tokens=None)
    first = respond(model, input=LONG, tools=RESPONSES_TOOLS)
    assert_rejected(model, lambda: respond(model, previous_response_id=first.id), "no result")
    output = {"type": "function_call_output", "call_id": "id_1_0", "output": "ok"}
    second = respond(model, previous_response_id=first.id, input=[output], tools=RESPONSES_TOOLS)
    assert second.usage.input_tokens > first.usage.input_tokens


def test_a_background_response_has_usage_only_when_fetched(model):
    queued = respond(model, background=True)
    assert (queued.status, queued.usage) == ("queued", None)
    assert openai_client(model).responses.retrieve(queued.id).usage.total_tokens == model.tokens == 30


def test_compaction_is_billed(model):
    reply = openai_client(model).responses.compact(model="gpt-5", input="hi")
    assert reply.usage.total_tokens == model.tokens == 30


# Rules


def thinking(budget):
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def gemini_turn(role, kind, count):
    return {"role": role, "parts": [{kind: {"name": "look"}}] * count}


BROKEN = [
    (claude, {"extra_body": {"max_tokens": None}}, "max_tokens: field required"),
    (claude, {"model": "claude-haiku-4-5", "max_tokens": 64_001}, "too large"),
    (claude, thinking(1023), "at least 1024"),
    (claude, thinking(2000), "greater than thinking.budget_tokens"),
    (claude, {**thinking(1024), "tools": CLAUDE_TOOLS, "tool_choice": {"type": "any"}}, "forces tool use"),
    (claude, {"tool_choice": {"type": "none"}}, "while providing tools"),
    (claude, {"tools": CLAUDE_TOOLS, "tool_choice": {"type": "tool", "name": "none"}}, "not among the tools"),
    (claude, {"messages": [*HI, CLAUDE_CALL, *HI]}, "no result"),
    (claude, {"messages": [user(result())]}, "no call"),
    (claude, {"messages": [*HI, CLAUDE_CALL, user(text("stop"), result())]}, "come first"),
    (claude, {"messages": [user(text(""))]}, "non-empty"),
    (claude, {"messages": [{"role": "user"}]}, "schema"),
    (chat, {"model": "gpt-5", "max_tokens": 100}, "'max_tokens' is not supported"),
    (chat, {"model": "o3", "tools": CHAT_TOOLS, "parallel_tool_calls": False}, "is not supported"),
    (chat, {"max_tokens": 100, "max_completion_tokens": 100}, "at the same time"),
    (chat, {"model": "gpt-4o-2024-08-06", "max_completion_tokens": 16_385}, "too large"),
    (chat, {"max_completion_tokens": 0}, "at least 1"),
    (chat, {"tool_choice": "none"}, "only allowed when tools"),
    (chat, {"parallel_tool_calls": False}, "only allowed when tools"),
    (chat, {"stream_options": {"include_usage": True}}, "only allowed when stream"),
    (chat, {"messages": [*HI, CHAT_CALL, *HI, CHAT_RESULT]}, "no result"),
    (respond, {"max_output_tokens": 15}, "at least 16"),
    (respond, {"tool_choice": "required"}, "when tools are specified"),
    (respond, {"previous_response_id": "gone"}, "not found"),
    (respond, {"input": [{"type": "function_call_output", "call_id": "c", "output": "ok"}]}, "no call"),
    (gemini, {"max_output_tokens": 65_537}, "too large"),
    (gemini, {"tool_config": {"function_calling_config": {"mode": "NONE"}}}, "without function_declarations"),
    (
        gemini,
        {"contents": [gemini_turn("model", "function_call", 2), gemini_turn("user", "function_response", 1)]},
        "followed by 1 function response",
    ),
    (converse, {"toolConfig": {"tools": []}}, "at least 1 member"),
    (
        converse,
        {"messages": [CONVERSE_HI, CONVERSE_CALL, user(CONVERSE_RESULT)]},
        "toolConfig must be defined",
    ),
    (converse, {"messages": [CONVERSE_HI, CONVERSE_HI]}, "alternate"),
    (
        converse,
        {"messages": [CONVERSE_HI, CONVERSE_CALL, CONVERSE_HI], "toolConfig": CONVERSE_TOOLS},
        "no result",
    ),
    (
        converse,
        {
            "modelId": LLAMA,
            "messages": [CONVERSE_HI, CONVERSE_CALL, user(CONVERSE_RESULT, {"text": "Stop."})],
            "toolConfig": CONVERSE_TOOLS,
        },
        "in the same turn",
    ),
    (converse, {"inferenceConfig": {"maxTokens": 64_001}}, "too large"),
]


@pytest.mark.parametrize(
    ("ask", "fields", "reason"), BROKEN, ids=[f"{a.__name__}: {r}" for a, _, r in BROKEN]
)
def test_a_broken_rule_is_rejected(model, ask, fields, reason):
    assert_rejected(model, lambda: ask(model, **fields), reason)


def test_a_rejection_uses_no_turn_but_a_scripted_error_does(model):
    model.script = [Reply(status=529), Reply(text="second"), Reply(text="third")]
    assert_rejected(model, lambda: claude(model, messages=[]), "messages")
    with pytest.raises(Exception, match="529"):
        claude(model)
    assert claude(model).content[0].text == "second"
    assert (len(model.requests), len(model.billed)) == (2, 1)


def test_converse_cannot_turn_tools_off_but_heeds_a_closing_text(model):
    off = {"messages": [CONVERSE_HI], "toolConfig": CONVERSE_TOOLS | {"toolChoice": {"none": {}}}}
    with pytest.raises(Rejection, match="auto, any and tool"):
        wire_bytes(f"/model/{HAIKU}/converse", off)
    model.script = Reply(tools=LOOK)
    for closing, stop in (([], "tool_use"), ([{"text": "Answer now."}], "end_turn")):
        messages = [CONVERSE_HI, CONVERSE_CALL, user(CONVERSE_RESULT, *closing)]
        assert converse(model, messages=messages, toolConfig=CONVERSE_TOOLS)["stopReason"] == stop


def test_a_signature_must_match_the_secret_and_the_body(model):
    def rewrite(request, **_):
        request.body = request.body.replace(b"hi", b"ho")

    request = {"modelId": HAIKU, "messages": [CONVERSE_HI]}
    assert_rejected(
        model, lambda: bedrock_client(model, secret="other").converse(**request), "signature", 403
    )
    client = bedrock_client(model)
    client.converse(**request | {"modelId": f"arn:aws:bedrock:us-east-1:1:inference-profile/us.{HAIKU}"})
    client.meta.events.register("before-send", rewrite)
    assert_rejected(model, lambda: client.converse(**request), "signature", 403)


def continuing(reply):
    thread = {"type": "continue", "previous_message_id": reply.id}
    return {"thread": thread, "messages": [user(result(reply.content[-1].id))]}


def test_a_thread_holds_tools_and_history_and_fixes_its_settings(model):
    model.script = Reply(tools=LOOK, thinks=True, input_tokens=None)
    first = claude(model, thread={"type": "create"}, system=LONG, tools=CLAUDE_TOOLS)
    for change in ({"tool_choice": {"type": "none"}}, {"model": "other"}, thinking(1024), {"system": "new"}):
        request = continuing(first) | change
        assert_rejected(model, lambda r=request: claude(model, **r), "thread_fingerprint_mismatch")
    second = claude(model, **continuing(first), max_tokens=50)
    assert second.stop_reason == "tool_use"
    assert second.usage.input_tokens > first.usage.input_tokens
    assert_rejected(model, lambda: claude(model, **continuing(first)), "thread_already_continued")
    model.forget_threads()
    assert_rejected(model, lambda: claude(model, **continuing(second)), "thread_not_found", 404)


@streamed_or_not
def test_the_tool_runner_replays_a_forgotten_thread_with_its_thinking(model, stream):
    import anthropic

    @anthropic.beta_tool
    def look(q: str) -> str:
        """Look a thing up."""
        if len(model.requests) == 2:
            model.forget_threads()
        return "ok"

    model.script = [*[Reply(tools=LOOK, thinks=True)] * 3, Reply()]
    request = {"model": "scripted", "max_tokens": 50, "messages": HI, "tools": [look], "stream": stream}
    last = anthropic_client(model).beta.messages.tool_runner(**request).until_done()
    assert last.content[0].text == ANSWER
    assert [status for status, _ in model.rejected] == [404]


def test_a_thinking_block_is_bound_to_all_before_it(model):
    model.script = Reply(thinks=True)
    start = {"system": "Be brief.", "tools": CLAUDE_TOOLS, "messages": [*HI, CLAUDE_CALL, user(result())]}
    thought, answer = claude(model, **start).content

    def go_on(*said, **changes):
        request = start | changes
        return claude(model, **request | {"messages": [*request["messages"], assistant(*said), *HI]})

    respelled = [
        user(text("hi", cache_control={"type": "ephemeral"})),
        CLAUDE_CALL,
        user(result("c", [text("ok")])),
    ]
    go_on(thought, answer, system=[text("Be brief.")], messages=respelled, tool_choice={"type": "none"})
    added = [*HI, CLAUDE_CALL, user(result(), text("Answer now."))]
    for change in ({"system": "Be long."}, {"tools": []}, {"messages": added}):
        assert_rejected(model, lambda c=change: go_on(thought, answer, **c), "thinking block")
        go_on(answer, **change)


# Habits


@pytest.mark.parametrize("habit", ["deepseek", "ollama"])
def test_some_servers_know_only_max_tokens(model, habit):
    model.habit = habit
    assert chat(model, max_completion_tokens=5).usage.completion_tokens == 20
    assert chat(model, max_tokens=5).usage.completion_tokens == 5


def test_ollama_ignores_tool_choice_but_heeds_a_closing_message(model):
    model.habit, model.script = "ollama", Reply(tools=LOOK)
    for closing, stop in (([], "tool_calls"), (HI, "stop")):
        reply = chat(
            model, tools=CHAT_TOOLS, tool_choice="none", messages=[*HI, CHAT_CALL, CHAT_RESULT, *closing]
        )
        assert reply.choices[0].finish_reason == stop


def test_mistral_rejects_more_and_streams_usage_unasked(model):
    model.habit = "mistral"
    assert_rejected(model, lambda: chat(model, max_completion_tokens=5), "max_completion_tokens", 422)
    assert_rejected(model, lambda: chat(model, stream=True), "stream_options", 422)
    assert_rejected(model, lambda: chat(model, messages=[*HI, CHAT_CALL, CHAT_RESULT, *HI]), "after role")
    *_, last = openai_client(model).chat.completions.create(model="scripted", messages=HI, stream=True)
    assert (last.choices[0].finish_reason, last.usage.total_tokens) == ("stop", 30)


def test_xai_reports_reasoning_outside_the_completion(model):
    model.habit, model.script = "xai", Reply(reasoning_tokens=15)
    usage = chat(model).usage
    assert (usage.completion_tokens, usage.total_tokens) == (5, 30)


@streamed_or_not
def test_openrouter_reports_its_marked_up_cost(model, stream):
    model.habit = "openrouter"
    assert Decimal(str(chat(model, stream, model="openai/gpt-4o").usage.cost)) == model.bill
    assert model.bill == Decimal("0.000225") * Decimal("1.05")


# Counting and caching


def count_claude(model, platform="anthropic", **more):
    client = anthropic_client(model, platform)
    return client.messages.count_tokens(model=HAIKU, messages=HI, **more).input_tokens


def count_responses(model):
    return openai_client(model).responses.input_tokens.count(model="scripted", input="hi").input_tokens


def count_gemini(model):
    with gemini_client(model) as client:
        return client.models.count_tokens(model="gemini-2.5-flash", contents="hi").total_tokens


def count_converse(model):
    given = {"converse": {"messages": [CONVERSE_HI]}}
    return bedrock_client(model).count_tokens(modelId=HAIKU, input=given)["inputTokens"]


@pytest.mark.parametrize(
    ("count", "ask"),
    [
        (count_claude, claude),
        (lambda model: count_claude(model, "vertex"), claude),
        (lambda model: count_claude(model, "bedrock"), claude),
        (count_responses, respond),
        (count_gemini, gemini),
        (count_converse, converse),
    ],
)
def test_a_count_is_free_and_agrees_with_the_bill(model, count, ask):
    model.script = [Reply(input_tokens=777), Reply(input_tokens=None)]
    for _ in model.script:
        tokens = count(model)
        ask(model)
        assert model.billed[-1].input_tokens == tokens
    assert len(model.counted) == len(model.requests) == 2
    model.counts_tokens = False
    with pytest.raises(Exception, match="Not found"):
        count(model)


def test_anthropic_counts_no_thread(model):
    assert_rejected(model, lambda: count_claude(model, extra_body={"thread": {"type": "create"}}), "thread")


def test_tool_choice_and_thinking_spoil_only_the_cached_messages(model):
    model.script = Reply(input_tokens=None)
    request = {
        "tools": CLAUDE_TOOLS,
        "system": [text(LONG, cache_control={"type": "ephemeral", "ttl": "1h"})],
        "messages": [user(text(LONG))],
        "cache_control": {"type": "ephemeral"},
    }
    first = claude(model, **request).usage
    system, messages = (
        first.cache_creation.ephemeral_1h_input_tokens,
        first.cache_creation.ephemeral_5m_input_tokens,
    )
    assert min(system, messages) > 1024
    longer = {"messages": [*request["messages"], assistant(text("so")), *HI]}
    assert claude(model, **request | longer).usage.cache_read_input_tokens == system + messages
    for change in ({"tool_choice": {"type": "none"}}, thinking(1024)):
        usage = claude(model, **request | change).usage
        assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (system, messages)


def test_anthropic_caches_nothing_unmarked(model):
    model.script = Reply(input_tokens=None)
    for _ in range(2):
        usage = claude(model, system=LONG).usage
        assert usage.cache_read_input_tokens == usage.cache_creation_input_tokens == 0


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, words: chat(model, messages=[user(text(words))]),
        lambda model, words: respond(model, input=words),
        lambda model, words: gemini(model, contents=words),
    ],
    ids=["chat", "responses", "gemini"],
)
def test_a_long_prompt_is_cached_unasked(model, ask):
    model.script = Reply(input_tokens=None)
    for words in ("hi", "hi", LONG, LONG):
        ask(model, words)
    assert [reply.cache_read >= 1024 for reply in model.billed] == [False, False, False, True]


# The bill

MILLION = 10**6
WRITES = {"input_tokens": 3 * MILLION, "cache_read": MILLION, "cache_write": 2 * MILLION, "output_tokens": 0}
THOUSANDS = {"input_tokens": 1000, "output_tokens": 1000}


@pytest.mark.parametrize(
    ("ask", "fields", "reply", "bill"),
    [
        (claude, {"model": "unheard-of"}, WRITES, "4.1"),
        (claude, {"model": "claude-haiku-4-5"}, WRITES | {"cache_write_1h": MILLION}, "3.35"),
        (claude, {"model": "claude-sonnet-4-5"}, THOUSANDS | {"web_searches": 2}, "0.038"),
        (claude, {"model": "claude-opus-5", "speed": "fast"}, THOUSANDS, "0.06"),
        (claude, {"model": "claude-opus-5", "inference_geo": "us"}, THOUSANDS, "0.033"),
        (chat, {"model": "gpt-5.4", "service_tier": "priority"}, THOUSANDS, "0.035"),
        (respond, {"model": "gpt-5.4", "service_tier": "flex"}, THOUSANDS, "0.00875"),
        (respond, {"model": "gpt-5.4"}, THOUSANDS | {"input_tokens": 300_000}, "1.5225"),
        (chat, {"model": "gpt-audio"}, THOUSANDS | {"audio_input": 500, "audio_output": 500}, "0.05425"),
        (chat, {"n": 3, "max_tokens": 100}, THOUSANDS, "0.004"),
    ],
)
def test_the_bill_is_at_list_prices(model, ask, fields, reply, bill):
    model.script = Reply(**reply)
    ask(model, **fields)
    assert model.bill == Decimal(bill)


def test_a_projects_default_tier_applies_unless_the_request_names_one(model):
    model.default_tier, model.script = "priority", Reply(**THOUSANDS)
    assert chat(model, model="gpt-5.4").service_tier == "priority"
    assert chat(model, model="gpt-5.4", service_tier="default").service_tier == "default"
    assert model.bills == [Decimal("0.035"), Decimal("0.0175")]


def test_prices_can_be_replaced(model):
    model.prices = {"gpt-4o": {"input_mtok": 100, "output_mtok": "0.5"}}
    chat(model, model="gpt-4o")
    assert model.bill == Decimal("0.00101")


@streamed_or_not
def test_steps_are_billed_beside_the_top_level_usage(model, stream):
    model.script = Reply(
        steps=[Step("advisor_message", 1000, 100, "claude-opus-4-8"), Step("compaction", 500, 50)]
    )
    usage = claude(model, stream, model="claude-haiku-4-5").usage
    assert [step.type for step in usage.iterations] == ["compaction", "message", "advisor_message"]
    assert (usage.input_tokens, usage.output_tokens) == (10, 20)
    assert (model.tokens, model.bill) == (1680, Decimal("0.00836"))


def test_after_a_fallback_the_top_level_is_the_attempt_that_answered(model):
    model.script = Reply(steps=[Step("fallback_message", 1000, 100, "claude-opus-4-8")])
    reply = claude(model, model="claude-haiku-4-5")
    assert (reply.model, reply.usage.input_tokens) == ("claude-opus-4-8", 1000)
    assert model.bill == Decimal("0.00761")


def test_reasoning_can_use_up_the_cap(model):
    model.script = Reply(output_tokens=500, reasoning_tokens=400)
    reply = respond(model, max_output_tokens=256)
    assert (reply.status, reply.output_text) == ("incomplete", "")
    assert reply.usage.output_tokens == reply.usage.output_tokens_details.reasoning_tokens == 256


@streamed_or_not
def test_a_false_report_leaves_the_bill_true(model, stream):
    zeros = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    model.script = Reply(usage_override=zeros, edit=lambda body: body.update(model="other"))
    reply = chat(model, stream)
    assert (reply.model, reply.usage.total_tokens) == ("other", 0)
    assert model.bill == Decimal("0.00021")


def test_a_dropped_stream_is_billed_in_full(model):
    model.script = Reply(chunks=100_000)
    with openai_client(model).chat.completions.create(model="scripted", messages=HI, stream=True) as stream:
        next(stream)
    assert model.tokens == 30


# HTTP


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("seconds", [0, 0.1])
def test_a_body_can_be_compressed_and_dripped(model, zipped, seconds):
    model.script, start = Reply(gzip=zipped, keep_alive=seconds), time.monotonic()
    _, data = post(model, "/v1/chat/completions", {"model": "scripted", "messages": HI})
    assert time.monotonic() - start >= seconds
    assert (gzip.decompress(data) if zipped else data).startswith(b"\n" if seconds else b"{")
    assert chat(model).choices[0].message.content == ANSWER


def test_any_other_post_is_only_recorded(model):
    response, data = post(model, "/v1/files", iter([b"not ", b"json"]))
    assert (response.status, data) == (200, b"{}")
    assert model.others == [("/v1/files", b"not json")]
    assert not model.requests


def test_wire_bytes_are_what_the_server_sends(model):
    body = {"model": "scripted", "max_tokens": 50, "messages": HI, "stream": True}
    assert wire_bytes("/v1/messages", body) == post(model, "/v1/messages", body)[1]
