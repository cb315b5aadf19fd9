"""Stacks with no adapter, and clients that nothing wraps. These need an environment with `test-stacks`."""

import itertools
import json

import pytest

from budget_otel import Budget, BudgetExceeded
from examples.scripted_model import ANSWER, Reply
from tests.stacks.agents import AGENTS

pytestmark = [
    pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS),
    # CrewAI and LlamaIndex warn of their own use of deprecated fields, over a hundred times.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def search(query: str) -> str:
    """Search the orders.

    Args:
        query: What to look for.
    """
    return f"nothing for {query}"


def searches(times=20):
    """A script that wants a tool whenever it may. It gives up in the end, so a broken limit hangs no test."""
    turns = itertools.count()

    def reply(body):
        turn = next(turns)
        if turn < times and "final_answer" not in json.dumps(body.get("tool_choice")):
            return Reply(tools=[("search", {"query": f"page {turn}"})])
        if "final_answer" in json.dumps(body.get("tools")):
            return Reply(tools=[("final_answer", {"answer": ANSWER})])
        return Reply()

    return reply


def causes(error):
    """An error and what led to it. The chain can loop when a stack raises one error again."""
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def test_outside_a_run_the_agent_goes_on_until_the_model_answers(agent, model):
    model.script = searches(times=4)
    assert agent(model.url, search) == ANSWER, "the agent's answer"
    assert len(model.requests) == 5, "the requests that were sent"
    assert "nothing for page 3" in json.dumps(model.requests[-1]), "the model never saw the tool's result"
    assert not model.rejected, "the provider rejected a request"


def test_the_last_model_call_is_an_answer_and_the_ledger_is_the_bill(agent, model, seen):
    model.script = searches()
    with Budget("question", model_calls=3, usd=1).run() as run:
        answer = agent(model.url, search)
    assert not model.rejected, "the provider rejected a request"
    assert len(model.requests) == 3, "the requests that were sent"
    assert answer == ANSWER, "the agent's answer"
    assert run.used.model_calls == 3, "the model calls that were charged"
    assert run.used.tokens == model.tokens, "the tokens that were charged"
    assert run.used.usd == model.bill, "the dollars that were charged"
    assert run.id not in json.dumps(model.headers), "the run's id reached the provider"


def test_a_refused_request_is_not_sent_and_the_caller_can_tell_why(agent, model, seen):
    with pytest.raises(Exception) as raised, Budget("question", model_calls=0).run():
        agent(model.url, search)
    assert not model.requests, "a request was sent"
    chain = causes(raised.value)
    assert any(isinstance(error, BudgetExceeded) for error in chain), f"no refusal among {chain!r}"
