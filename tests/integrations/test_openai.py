import openai
import pytest

from budget_otel import Budget
from budget_otel.integrations.openai import budgeted
from examples.scripted_model import Reply
from tests.support import attempt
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
    assert model.requests[0].get("max_completion_tokens") == sent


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


def test_the_original_client_is_left_alone(model):
    api = Chat(model, wrap=False)
    budgeted(api.sync)
    with Budget("q", model_calls=0).run():
        assert api.ask().choices
    with pytest.raises(TypeError, match="takes an OpenAI client"):
        budgeted("client")


def test_a_copy_with_a_new_http_client_keeps_its_budget(model):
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
