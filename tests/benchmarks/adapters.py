"""What a run's limits add to an SDK's own time, against a model in another process on loopback."""

import multiprocessing
import time
from contextlib import contextmanager
from types import SimpleNamespace

from budget_otel import Budget
from examples.scripted_model import Reply, ScriptedModel
from tests.benchmarks.timing import compare, heading, loop, within
from tests.support.clients import Chat, Messages

ROOMY = Budget("question", model_calls=10**9, tokens=10**12, usd=100_000)
TIMED = Budget("timed", model_calls=10**9, tokens=10**12, usd=100_000, seconds=600)
SENTENCE = "Order 1001 left the Leeds depot on Friday, and the carrier expects it to arrive by noon. "


def serve(pipe):
    def script(body):
        model.requests.clear()
        if body.get("tools") and "found" not in str(body):
            return Reply(tools=[("search", {"query": str(n)}) for n in range(4)])
        return Reply("word ", chunks=10_000)

    with ScriptedModel(script) as model:
        pipe.send(model.url)
        time.sleep(3600)


@contextmanager
def remote_model():
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=[theirs])
    server.start()
    try:
        yield ours.recv()
    finally:
        server.kill()


def adapters():
    heading("Model requests, with token and dollar limits")
    turn = {"role": "user", "content": SENTENCE * 11}
    cases = {
        "1 kB": (ROOMY, {"messages": [turn]}, 40),
        "1 kB, deadline": (TIMED, {"messages": [turn]}, 40),
        "1 MB in one message": (ROOMY, {"messages": [{**turn, "content": SENTENCE * 11_000}]}, 3),
        "1 MB in 1,000 messages": (ROOMY, {"messages": [turn] * 1000}, 2),
        "1 MB in 1,000 messages, deadline": (TIMED, {"messages": [turn] * 1000}, 2),
        "10,000 chunks": (ROOMY, {"messages": [turn], "stream": True}, 1),
    }
    with remote_model() as url:
        for kind, name in ((Messages, "claude-haiku-4-5"), (Chat, "gpt-5-mini")):
            api = kind.__new__(kind)
            plain = api.kinds()[0](base_url=url, api_key="test")
            for title, (budget, request, n) in cases.items():
                request = {"model": name, api.cap: 1000, **request}
                ours = theirs = loop(read, api.endpoint(plain), request)
                label = f"{type(plain).__name__}, {title}"
                compare(
                    label,
                    within(budget.run, ours),
                    "the SDK alone",
                    theirs,
                    1.15,
                    n=n,
                    rounds=31 if n > 1 else 7,
                )


def read(create, request):
    reply = create(**request)
    for _ in reply if request.get("stream") else ():
        pass


def frameworks():
    from tests.frameworks.scenarios import make
    from tests.frameworks.test_langchain import LangChain
    from tests.frameworks.test_mcp import call, serving
    from tests.frameworks.test_openai_agents import Agents
    from tests.frameworks.test_pydantic_ai import PydanticAI

    heading("Framework adapters: an agent's run of two requests and four tool calls")
    search, _ = make()
    with remote_model() as url:
        model = SimpleNamespace(url=url)
        harnesses = {
            "LangChain": LangChain(model, "openai", "sync"),
            "pydantic-ai": PydanticAI(model, "chat", "sync"),
            "OpenAI Agents": Agents(model, "responses", "sync"),
        }
        for name, harness in harnesses.items():
            ours, theirs = (
                loop(harness.run, harness.build([search], adapter=each)) for each in (True, False)
            )
            compare(name, within(ROOMY.run, ours), "without the adapter", theirs, n=3)
    charged, plain = serving(search), serving(search)
    plain.middleware.pop()
    compare("MCP, 20 calls", loop(call, charged, 20), "without the adapter", loop(call, plain, 20), n=1)
