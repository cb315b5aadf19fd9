"""Run by test_spans.py, under each family of instrumentors."""

import importlib
import itertools
import os

import pytest

from budget_otel import Budget, setup
from examples.scripted_model import Reply
from tests.support import attempt, holds
from tests.support.clients import PRICES, Chat, Messages, Responses

#: OpenLLMetry makes no span for a response whose id it has seen, even from another server.
IDS = itertools.count(1)

for family in os.environ["INSTRUMENTORS"].split():
    for sdk in ("Anthropic", "OpenAI"):
        getattr(importlib.import_module(f"{family}.{sdk.lower()}"), f"{sdk}Instrumentor")().instrument()


@pytest.fixture(autouse=True, params=["intercepted", "not intercepted"])
def priced(request, seen, model):
    model.ids = IDS
    setup(prices=PRICES, intercept=request.param == "intercepted")


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("kind", [Messages, Chat, Responses])
def test_each_request_is_charged_once_however_many_layers_see_it(seen, model, kind, wrap):
    model.script, api = Reply(input_tokens=100, cache_read=30), kind(model, wrap, max_retries=0)
    usage = {"stream_options": {"include_usage": True}} if kind is Chat else {}
    with Budget("q", usd=1).run() as run:
        for mode in ("sync", "async", "stream", "async stream"):
            api.whole(mode, **(usage if "stream" in mode else {}))
        model.script = Reply(status=400)
        with pytest.raises(Exception, match="400"):
            api.ask()
    assert (run.used.model_calls, run.used.tokens, run.used.usd) == (5, 480, model.bill)
    assert (seen.metric("budget_calls_total"), seen.metric("budget_unmetered_calls_total")) == (5, 0)


@pytest.mark.parametrize("kind", [Messages, Chat, Responses])
def test_a_refused_request_is_not_charged_through_its_spans(seen, model, kind):
    with Budget("q", model_calls=0).run() as run:
        attempt(kind(model).ask)
    assert (run.used.model_calls, run.used.tokens, len(seen.events("budget.refused"))) == (0, 0, 1)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("kind", [Messages, Chat])
def test_an_abandoned_stream_is_never_free(seen, model, kind, wrap):
    model.script = Reply(chunks=3000)
    with Budget("q", tokens=50_000).run() as run:
        stream = kind(model, wrap).ask(stream=True)
        next(iter(stream))
        stream.close()
    assert (run.used.model_calls, run.used.input_tokens > 0, run.used.output_tokens > 0) == (1, True, True)
    assert (seen.metric("budget_unmetered_calls_total"), holds(run)) == (1, [])


def test_embeddings_on_spans_are_not_model_calls(model):
    with Budget("q").run() as run:
        Chat(model, wrap=False).sync.embeddings.create(model="text-embedding-3-small", input="hi")
    assert (run.used.model_calls, run.used.tokens) == (0, 10)
