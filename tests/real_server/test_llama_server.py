"""The limits against a server that we did not write, with a real model and tokenizer.

These need `llama-server` on the PATH (conda-forge's llama.cpp), and the model that smol.py makes.
"""

from decimal import Decimal

import anthropic
import openai
import pytest

from budget_otel import Budget, BudgetExceeded, setup
from tests.real_server.llama import CONTEXT, MODEL
from tests.real_server.sdks import MODES, Chat, Messages, Responses
from tests.support import attempt

#: Dollars for a million tokens.
INPUT, CACHED, OUTPUT = 10, 1, 100
CAP = 4
LONG = CONTEXT - 200

every_api = pytest.mark.parametrize("api", [Chat, Responses, Messages])
every_mode = pytest.mark.parametrize("mode", MODES)
# Each has room for a few replies of CAP tokens, but not for ten.
every_limit = pytest.mark.parametrize(
    ("limit", "allowed"),
    [("model_calls", 3), ("output_tokens", 14), ("tokens", 180), ("usd", Decimal("0.003"))],
    ids=["model_calls", "output_tokens", "tokens", "usd"],
)


@pytest.fixture(autouse=True)
def prices(seen):
    setup(prices={MODEL: {"input_mtok": INPUT, "cache_read_mtok": CACHED, "output_mtok": OUTPUT}})


def check_outcomes(llama, run, outcomes, limit, allowed):
    """Some requests were served, this limit refused the rest, and the ledger is the server's own bill."""
    refusals = [outcome for outcome in outcomes if isinstance(outcome, BudgetExceeded)]
    served = len(outcomes) - len(refusals)
    assert served, "no request was served"
    assert {refusal.limit for refusal in refusals} == {limit}, "the limits that refused"
    assert getattr(run.used, limit) <= allowed, f"{limit} passed its limit"

    work, whole_input = llama.work(), served * llama.count_tokens(Messages.question)
    cached = whole_input - work.uncached_input
    bill = {
        "model_calls": served,
        "input_tokens": whole_input,
        "output_tokens": work.output,
        "tokens": whole_input + work.output,
        "usd": Decimal(INPUT * work.uncached_input + CACHED * cached + OUTPUT * work.output) / 10**6,
    }
    assert {name: getattr(run.used, name) for name in bill} == bill, "the ledger is not the server's bill"


@every_limit
@every_mode
@every_api
def test_a_limit_holds_and_the_ledger_is_the_servers_bill(llama, api, mode, limit, allowed):
    sdk, outcomes = api(llama.url, mode), []
    with Budget("story", **{limit: allowed}).run() as run:
        for _ in range(10):
            outcomes.append(attempt(sdk.ask, CAP))
            if isinstance(outcomes[-1], BudgetExceeded):
                break
    check_outcomes(llama, run, outcomes, limit, allowed)


@every_limit
@pytest.mark.parametrize(("api", "mode"), [(Chat, "async-stream"), (Responses, "sync"), (Messages, "async")])
def test_a_limit_holds_for_requests_made_at_once(llama, api, mode, limit, allowed):
    with Budget("story", **{limit: allowed}).run() as run:
        outcomes = api(llama.url, mode).ask_at_once(10, CAP)
    check_outcomes(llama, run, outcomes, limit, allowed)


@pytest.mark.parametrize(
    ("api", "mode", "cap"),
    [(Chat, "sync-stream", None), (Responses, "async", None), (Messages, "async-stream", LONG)],
)
def test_requests_with_no_cap_or_too_high_a_cap_are_cut_at_the_limit(llama, api, mode, cap):
    with Budget("story", output_tokens=260).run() as run:
        outcomes = api(llama.url, mode).ask_at_once(3, cap)
    check_outcomes(llama, run, outcomes, "output_tokens", 260)
    assert run.used.output_tokens >= 256, "most of the limit should be spent"
    assert run.cut_short, "the run should say that it was cut"


@pytest.mark.parametrize(
    ("api", "field"), [(Chat, "n_predict"), (Responses, "n_predict"), (Chat, "max_completion_tokens")]
)
def test_a_field_that_overrides_the_cap_cannot_pass_the_limit(llama, api, field):
    sdk = api(llama.url, "sync")
    sdk.cap_field = "max_tokens" if api is Chat else sdk.cap_field
    with Budget("story", output_tokens=14).run() as run:
        outcomes = [attempt(sdk.ask, 2, extra_body={field: 10}) for _ in range(10)]
    check_outcomes(llama, run, outcomes, "output_tokens", 14)


@pytest.mark.parametrize("mode", ["sync", "sync-stream"])
def test_every_choice_is_charged_though_the_server_reports_each_alone(llama, mode):
    sdk = Chat(llama.url, mode)
    with Budget("story", output_tokens=100).run() as run:
        sdk.ask(CAP, n=2)
    assert llama.work().output == 2 * CAP, "the server should write two replies"
    assert run.used.output_tokens >= 2 * CAP, "a choice was not charged"


@pytest.mark.parametrize("mode", ["sync-stream", "async-stream"])
@every_api
def test_a_dropped_stream_is_charged_at_least_what_arrived(llama, api, mode):
    with Budget("story", usd=1).run() as run:
        pieces = api(llama.url, mode).ask(LONG, drop_after=12)
    assert len(pieces) == 12, "the pieces that arrived, each of at least one token"
    assert 12 <= run.used.output_tokens < LONG, "the output that was charged"
    assert run.used.input_tokens >= llama.count_tokens(Messages.question), "the input that was charged"
    assert llama.work().output < LONG, "the server should stop writing"


@pytest.mark.parametrize(
    ("api", "mode"), [(Chat, "sync"), (Chat, "async-stream"), (Responses, "async"), (Messages, "sync-stream")]
)
def test_the_deadline_ends_a_reply_that_is_being_written(llama, api, mode):
    with pytest.raises(BudgetExceeded) as refused, Budget("story", seconds=0.5).run():
        api(llama.url, mode).ask(LONG)
    assert refused.value.limit == "seconds", "the limit that refused"
    assert llama.work().output < LONG, "the server should stop writing"


@pytest.mark.parametrize("mode", ["sync", "async-stream"])
@every_api
def test_the_server_accepts_the_request_for_a_last_answer(llama, api, mode):
    with Budget("story", model_calls=1).run() as run:
        pieces = api(llama.url, mode).ask(CAP, tools=[api.tool])
    assert "".join(pieces).strip(), "there is no answer"
    assert run.cut_short, "the only request should be the last answer"
    assert run.used.output_tokens == llama.work().output, "the output that was charged"


@pytest.mark.parametrize("mode", ["sync", "async-stream"])
@every_api
def test_a_request_that_the_server_rejects_spends_no_tokens(llama, api, mode):
    too_long = "dragon " * 2 * CONTEXT
    question = (
        {"input": too_long} if api is Responses else {"messages": [{"role": "user", "content": too_long}]}
    )
    with (
        Budget("story", usd=1).run() as run,
        pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="context size"),
    ):
        api(llama.url, mode).ask(CAP, **question)
    assert run.used.tokens == 0, "the tokens that were charged"
    assert run.used.usd == 0, "the dollars that were charged"
