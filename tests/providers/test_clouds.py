"""Gemini, Bedrock and Vertex, through their own SDKs, which nobody wraps."""

import asyncio
import functools
import json
import time

import anthropic
import boto3
import botocore.config
import pytest
from google import genai

from budget_otel import Budget, BudgetExceeded
from examples.scripted_model import ANSWER, Reply
from tests.support import holds

HAIKU = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
LLAMA = "meta.llama3-3-70b-instruct-v1:0"
SCHEMA = {"type": "object", "properties": {}}


def gemini_client(model):
    options = {
        "base_url": model.url,
        "retry_options": {"attempts": 3, "initial_delay": 0.001, "jitter": 0.001},
    }
    return genai.Client(api_key="test", vertexai=False, http_options=options)


@functools.lru_cache(maxsize=1)
def bedrock_client(model):
    session = boto3.Session("test", "test", region_name="us-east-1")
    config = botocore.config.Config(retries={"mode": "standard", "total_max_attempts": 2})
    return session.client("bedrock-runtime", endpoint_url=model.url, config=config)


# Each way asks one question with a tool on offer, reads all of the reply, and returns its text.


def gemini(model, *, stream=False, aio=False):
    config = {"tools": [{"function_declarations": [{"name": "search", "description": "Look."}]}]}
    request, client = {"model": "gemini-2.5-flash", "contents": "hi", "config": config}, gemini_client(model)

    async def ask():
        async with client.aio as service:
            if stream:
                return [chunk async for chunk in await service.models.generate_content_stream(**request)]
            return [await service.models.generate_content(**request)]

    if aio:
        chunks = asyncio.run(ask())
    else:
        chunks = (
            list(client.models.generate_content_stream(**request))
            if stream
            else [client.models.generate_content(**request)]
        )
    return "".join(part.text or "" for chunk in chunks for part in chunk.parts or ())


def converse(model, *, stream=False, name=HAIKU):
    calls = [{"toolUse": {"toolUseId": "a", "name": "search", "input": {}}}]
    results = [{"toolResult": {"toolUseId": "a", "content": [{"text": "nothing"}]}}]
    turns = [("user", [{"text": "hi"}]), ("assistant", calls), ("user", results)]
    request = {
        "modelId": name,
        "messages": [{"role": role, "content": content} for role, content in turns],
        "toolConfig": {"tools": [{"toolSpec": {"name": "search", "inputSchema": {"json": SCHEMA}}}]},
    }
    if stream:
        events = bedrock_client(model).converse_stream(**request)["stream"]
        return "".join(
            event.get("contentBlockDelta", {}).get("delta", {}).get("text", "") for event in events
        )
    content = bedrock_client(model).converse(**request)["output"]["message"]["content"]
    return "".join(block.get("text", "") for block in content)


CLAUDE = {
    "max_tokens": 4096,
    "messages": [{"role": "user", "content": "hi"}],
    "tools": [{"name": "search", "input_schema": SCHEMA}],
}


def invoke(model, *, stream=False):
    request = {"modelId": HAIKU, "body": json.dumps({"anthropic_version": "bedrock-2023-05-31", **CLAUDE})}
    if stream:
        events = bedrock_client(model).invoke_model_with_response_stream(**request)["body"]
        return "".join(json.loads(each["chunk"]["bytes"]).get("delta", {}).get("text", "") for each in events)
    content = json.load(bedrock_client(model).invoke_model(**request)["body"])["content"]
    return "".join(block.get("text", "") for block in content)


def claude(model, *, cloud, stream=False, aio=False):
    if cloud == "Bedrock":
        name, options = HAIKU, {"aws_access_key": "test", "aws_secret_key": "test", "aws_region": "us-east-1"}
    else:
        name, options = "claude-haiku-4-5", {"access_token": "test", "project_id": "p", "region": "global"}
    client = getattr(anthropic, f"{'Async' * aio}Anthropic{cloud}")(base_url=model.url, **options)
    if stream:
        with client.messages.stream(model=name, **CLAUDE) as events:
            return "".join(events.text_stream)
    reply = client.messages.create(model=name, **CLAUDE)
    return "".join(getattr(block, "text", "") for block in (asyncio.run(reply) if aio else reply).content)


WAYS = {
    "gemini": (gemini, {}),
    "gemini stream": (gemini, {"stream": True}),
    "gemini aiohttp": (gemini, {"aio": True}),
    "gemini aiohttp stream": (gemini, {"aio": True, "stream": True}),
    "converse": (converse, {}),
    "converse stream": (converse, {"stream": True}),
    "invoke": (invoke, {}),
    "invoke stream": (invoke, {"stream": True}),
    "claude on bedrock": (claude, {"cloud": "Bedrock"}),
    "claude on bedrock, async": (claude, {"cloud": "Bedrock", "aio": True}),
    "claude on bedrock, stream": (claude, {"cloud": "Bedrock", "stream": True}),
    "claude on vertex": (claude, {"cloud": "Vertex"}),
    "claude on vertex, stream": (claude, {"cloud": "Vertex", "stream": True}),
}


@pytest.fixture(params=WAYS)
def ask(request, model, seen):
    way, options = WAYS[request.param]
    return lambda: way(model, **options)


def test_a_request_is_charged_what_was_billed(ask, model, seen):
    model.script = Reply(input_tokens=3000, cache_read=2000, output_tokens=90, reasoning_tokens=40)
    with Budget("q", usd=1, seconds=60).run() as run:
        assert ask() == ANSWER
    assert (run.used.model_calls, run.used.tokens, run.used.usd) == (1, model.tokens, model.bill)
    assert (holds(run), seen.metric("budget_unmetered_calls_total")) == ([], 0)
    assert run.id not in str(model.headers)


def test_the_last_answer_is_accepted_with_its_signature(ask, model):
    model.script = Reply(tools=[("search", {})], thinks=True)
    with Budget("q", model_calls=1).run() as run:
        assert ask() == ANSWER
    assert (model.rejected, run.cut_short, run.used.usd) == ([], True, model.bill)
    assert "give your final answer" in json.dumps(model.requests[0])


def test_a_request_near_its_limit_is_counted_by_its_own_client(ask, model):
    with Budget("q", input_tokens=300).run():
        assert ask() == ANSWER
    assert (len(model.counted), model.rejected, model.others) == (1, [], [])


def test_the_output_is_clamped(ask, model):
    model.script = Reply(output_tokens=4000)
    with Budget("q", output_tokens=700).run() as run:
        ask()
    assert (model.billed[0].output_tokens, run.used.output_tokens, run.cut_short) == (700, 700, True)


def test_a_refusal_is_not_retried_or_wrapped(ask, model):
    with Budget("q", model_calls=0).run() as run, pytest.raises(BudgetExceeded):
        ask()
    assert (model.requests, len(run.refusals)) == ([], 1)


def test_a_retry_is_the_same_model_call(ask, model):
    model.script = [Reply(status=503), Reply()]
    with Budget("q", model_calls=1, usd=1).run() as run:
        assert ask() == ANSWER
    assert (len(model.requests), run.used.usd) == (2, model.bill)


@pytest.mark.parametrize("slow", ["to answer", "to finish"])
def test_the_deadline_holds(ask, model, slow):
    ask()  # The first call loads the SDK.
    model.script = (
        Reply(delay=9) if slow == "to answer" else Reply(keep_alive=9, after_event=lambda _: time.sleep(9))
    )
    with Budget("q", seconds=0.6, usd=1).run() as run, pytest.raises(BudgetExceeded, match="seconds"):
        ask()
    assert holds(run) == []
    assert (
        run.used.usd > 0 or len(model.requests) == 1
    )  # On a busy machine the time may be up before it is sent.


def test_a_model_that_takes_no_text_beside_results_is_told_inside_them(model):
    with Budget("q", model_calls=1).run():
        converse(model, name=LLAMA)
    (block,) = model.requests[0]["messages"][-1]["content"]
    assert "give your final answer" in block["toolResult"]["content"][-1]["text"]


@pytest.mark.parametrize("method", ["invoke_model", "invoke_model_with_response_stream"])
def test_another_familys_own_body_is_clamped_and_charged(model, method):
    model.script = Reply(output_tokens=2000)
    with Budget("q", output_tokens=400).run() as run:
        reply = getattr(bedrock_client(model), method)(modelId=LLAMA, body=json.dumps({"prompt": "hi"}))
        assert list(reply["body"])
    assert (run.used.output_tokens, run.used.usd) == (400, model.bill)


def test_embeddings_spend_dollars_but_are_not_model_calls(model):
    client = gemini_client(model)
    with Budget("q", model_calls=0, usd=1).run() as run:
        bedrock_client(model).invoke_model(
            modelId="amazon.titan-embed-text-v2:0", body='{"inputText": "hi"}'
        )["body"].read()
        assert run.used.usd == model.bill
        client.models.embed_content(model="gemini-embedding-001", contents="word " * 10)
    assert (run.used.model_calls, run.used.usd >= model.bill) == (0, True)


def test_grounding_is_charged_its_fee(model):
    model.script = Reply(web_searches=3)
    with Budget("q", usd=1).run() as run:
        gemini(model)
    assert run.used.usd == model.bill


def test_our_span_follows_the_genai_conventions(model, seen):
    with Budget("q").run():
        converse(model)
    (span,) = seen.spans("chat ")
    about = [
        span.attributes[f"gen_ai.{name}"]
        for name in ("provider.name", "request.model", "usage.output_tokens")
    ]
    assert (span.kind.name, about) == ("CLIENT", ["aws.bedrock", HAIKU, 20])
