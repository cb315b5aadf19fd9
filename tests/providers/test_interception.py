"""What the hooks touch, and what they leave alone."""

import asyncio
import json
import pickle
import threading

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
from websockets.sync.client import connect
from websockets.sync.server import serve

from budget_otel import Budget, BudgetExceeded, traced_budget
from examples.scripted_model import Reply
from tests.support import holds, script

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "hi"}]}


def post(library, url, headers=None, **options):
    """The body of the reply. `data` may be bytes, or an iterable of them."""
    data = options.get("data")

    async def parts():
        for part in data:
            yield part

    async def post_async():
        if data is not None and not isinstance(data, bytes):
            options["data"] = parts()
        if library == "aiohttp":
            async with (
                aiohttp.ClientSession() as session,
                session.post(url, headers=headers, **options) as reply,
            ):
                return await reply.read()
        async with httpx.AsyncClient() as client:
            return (
                await client.post(url, headers=headers, content=options.pop("data", None), **options)
            ).content

    if library in ("aiohttp", "async httpx"):
        return asyncio.run(post_async())
    if library == "requests":
        return requests.post(url, headers=headers, **options).content
    module = httpx if library == "httpx" else httpx2
    return module.post(url, headers=headers, content=options.pop("data", None), **options).content


LIBRARIES = pytest.mark.parametrize("library", ["httpx", "httpx2", "async httpx", "aiohttp", "requests"])


@LIBRARIES
@pytest.mark.parametrize("body", ["json", "streamed"])
def test_a_request_with_no_sdk_is_clamped_charged_and_refused(model, library, body):
    model.script = Reply(output_tokens=900, gzip=True)

    def ask():
        options = {"json": CHAT} if body == "json" else {"data": iter([json.dumps(CHAT).encode()])}
        return post(library, f"{model.url}/v1/chat/completions", headers, **options)

    with Budget("q", model_calls=1, output_tokens=300).run() as run:
        headers = {"baggage": f"user=7,budget.run={run.id},plan=free", "content-type": "application/json"}
        assert json.loads(ask())["usage"]["completion_tokens"] == 300
        with pytest.raises(BudgetExceeded):
            ask()
    assert (run.used.usd, holds(run)) == (model.bill, [])
    assert {name.lower(): value for name, value in model.headers[0].items()}["baggage"] == "user=7,plan=free"


@LIBRARIES
def test_a_stream_with_no_sdk_is_charged_and_shows_no_chunk_of_ours(model, library):
    with Budget("q", usd=1).run() as run:
        data = post(library, f"{model.url}/v1/chat/completions", json=CHAT | {"stream": True})
    assert (b"prompt_tokens" in data, data.endswith(b"[DONE]\n\n"), run.used.usd) == (False, True, model.bill)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/surveys/7/responses", {"model": "T-1000", "score": 5}),
        ("/cars/responses", {"model": "Civic", "input": "It drives well."}),
        ("/rooms/3/messages", {"messages": ["hello"]}),
        ("/agent/invoke", {"messages": ["hello"]}),
        ("/v1/sessions", {"project": "browser"}),
        ("/images/upload", {"model": "camera"}),
    ],
)
def test_other_traffic_is_left_alone_with_its_baggage(path, body):
    sent = []
    client = httpx.Client(
        transport=httpx.MockTransport(lambda request: sent.append(request) or httpx.Response(200))
    )
    with Budget("q", usd=0, model_calls=0).run() as run:
        headers = {"baggage": f"budget.run={run.id}", "x-stainless-lang": "python"}
        request = client.build_request("POST", f"http://127.0.0.1{path}", json=body, headers=headers)
        client.send(request)
    assert (sent, run.id in request.headers["baggage"], run.refusals) == ([request], True, [])


@pytest.mark.parametrize(("path", "agent"), [("/v1/files", "OpenAI/Python"), ("/surveys/7/responses", "app")])
def test_an_upload_that_is_no_model_request_is_not_read(path, agent):
    class Unread(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200)

    upload, headers = iter([b"{}"]), {"content-type": "application/json", "user-agent": agent}
    with Budget("q", usd=1).run():
        httpx.Client(transport=Unread()).post(f"http://127.0.0.1{path}", content=upload, headers=headers)
    assert list(upload) == [b"{}"]


@pytest.mark.parametrize(
    ("sdk", "path", "limit"),
    [
        (openai.OpenAI, "/agents/sessions/s/events", "tokens"),
        (openai.OpenAI, "/threads/t/runs", "model_calls"),
        (openai.OpenAI, "/videos/edits", "usd"),
        (openai.OpenAI, "/containers", "usd"),
        (openai.OpenAI, "/audio/speech", "usd"),
        (anthropic.Anthropic, "/v1/sessions", "usd"),
    ],
)
def test_a_paid_endpoint_is_rejected_under_a_limit_unless_a_fixed_price_pays_for_it(model, sdk, path, limit):
    def call():
        sdk(base_url=model.url, api_key="test").post(path, cast_to=object, body={"model": "gpt-4o"})

    with Budget("q", **{limit: 5}).run():
        with pytest.raises(RuntimeError, match="cannot be metered"):
            call()
        assert model.others == []
        traced_budget(usd=1)(call)()
    assert len(model.others) == 1


@pytest.fixture
def sockets():
    """An address that echoes on WebSockets."""
    with serve(lambda line: [line.send(each) for each in line], "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.socket.getsockname()[1]}"


@pytest.mark.parametrize("service", ["responses", "realtime"])
def test_a_websocket_to_a_model_is_rejected_under_a_limit(sockets, service):
    options = {"api_key": "test", "websocket_base_url": f"ws://{sockets}/v1"}
    model = {"model": "gpt-realtime"} if service == "realtime" else {}

    async def connect_async():
        await getattr(openai.AsyncOpenAI(**options), service).connect(**model).enter()

    with getattr(openai.OpenAI(**options), service).connect(**model) as early, Budget("q", usd=1).run():
        for use in (
            getattr(openai.OpenAI(**options), service).connect(**model).enter,
            lambda: asyncio.run(connect_async()),
            lambda: early.send({"type": "response.create"}),
        ):
            with pytest.raises(RuntimeError, match="cannot be metered"):
                use()
        with connect(f"ws://{sockets}/{service}") as unrelated:
            unrelated.send("hello")
            assert unrelated.recv() == "hello"


def test_a_signed_request_whose_signer_is_unknown_is_sent_as_it_is_or_not_at_all(model):
    sent, signature = (
        [],
        "AWS4-HMAC-SHA256 Credential=a/b/c/bedrock/aws4_request, SignedHeaders=host, Signature=0",
    )
    client = httpx.Client(
        transport=httpx.MockTransport(lambda request: sent.append(request) or httpx.Response(200))
    )

    def ask(cap):
        body = {"messages": [], "inferenceConfig": {"maxTokens": cap}}
        client.post(f"{model.url}/model/m/converse", json=body, headers={"authorization": signature})

    with Budget("q", output_tokens=1000).run():
        with pytest.raises(BudgetExceeded, match="output_tokens"):
            ask(2000)
        ask(900)
    assert [json.loads(each.content)["inferenceConfig"] for each in sent] == [{"maxTokens": 900}]


def test_hooks_import_nothing_wait_for_their_libraries_and_come_off():
    printed = script("""
        import sys, threading
        from budget_otel import Budget, setup

        def hooked():
            methods = [httpx.Client.send, aiohttp.ClientSession._request, threading.Thread.start]
            return [hasattr(method, "_self_wrapper") for method in methods]

        handle = setup()
        print(sorted({"httpx", "httpx2", "aiohttp", "botocore", "requests", "websockets"} & set(sys.modules)))
        import aiohttp, httpx
        with Budget("q").run():
            print(hooked())
        handle.shutdown()
        print(hooked())
        with Budget("q", tool_calls=1).run():
            print(hooked())
        with Budget("q", seconds=9).run():
            print(hooked())
        setup().shutdown()
        setup(intercept=False)
        with Budget("q", usd=9).run():
            print(hooked())
    """)
    all_on, only_threads = str([True] * 3), str([False, False, True])
    assert printed.splitlines() == ["[]", all_on, str([False] * 3), only_threads, all_on, only_threads]


def test_a_reply_still_pickles_and_reads_by_lines(model):
    url = f"{model.url}/v1/chat/completions"
    with Budget("q", usd=1).run() as run:
        assert pickle.loads(pickle.dumps(httpx.post(url, json=CHAT))).json()["choices"]
        assert b"data: [DONE]\n" in list(requests.post(url, json=CHAT | {"stream": True}, stream=True).raw)
    assert run.used.usd == model.bill


def test_a_field_of_ours_is_taken_back_for_a_client_that_raises_for_an_error(model):
    model.habit, client = "mistral", httpx.Client(event_hooks={"response": [httpx.Response.raise_for_status]})
    with Budget("q", tool_calls=1).run() as run:
        client.post(f"{model.url}/v1/chat/completions", json=CHAT | {"stream": True})
    assert (run.used.model_calls, run.used.usd) == (1, model.bill)


def test_a_providers_other_format_is_rejected_unless_a_wrapper_counts_it(model):
    def ask():
        httpx.post(f"{model.url}/api/chat", json=CHAT, headers={"user-agent": "litellm/1"})

    with Budget("q", model_calls=1).run() as run:
        with pytest.raises(RuntimeError, match='kind="model"'):
            ask()
        traced_budget(kind="model")(ask)()
    assert (len(model.others), run.used.model_calls) == (1, 1)
