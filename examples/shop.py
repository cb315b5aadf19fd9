"""What the agent examples share: a budget, two tools, a scripted model, and the report."""

import sys
from contextlib import contextmanager

from scripted_model import Reply, ScriptedModel

from budget_otel import Budget, traced_budget

QUESTION = "Which of my orders, 1001 to 1009, are late, and when will they arrive?"

question = Budget(
    "question",
    tool_calls=6,
    per_tool={"track_parcel": 2},
    repeats=1,
    model_calls=6,
    input_tokens=40_000,
    output_tokens=4_000,
    tokens=42_000,
    usd="0.25",
    seconds=60,
)


@traced_budget
def find_order(order_id: str) -> str:
    """Look up one order."""
    return f"Order {order_id} has shipped."


@traced_budget(usd="0.01")
def track_parcel(order_id: str) -> str:
    """Ask the carrier where an order's parcel is."""
    return f"Order {order_id} arrives on Friday."


def calls(tool, *orders):
    return Reply(
        tools=[(tool, {"order_id": str(order)}) for order in orders], input_tokens=900, output_tokens=120
    )


@contextmanager
def connection():
    """Options for an SDK's client: none with --live, and else those of a model that wants too much."""
    if "--live" in sys.argv:
        yield {}
        return
    script = [
        calls("track_parcel", 1001, 1002, 1003),
        calls("find_order", 1003, 1003, 1004),
        calls("find_order", *range(1005, 1010)),
        Reply("1001 and 1002 arrive on Friday, and 1003 to 1006 have shipped. I could not check the rest."),
    ]
    with ScriptedModel(script) as model:
        yield {"base_url": model.url, "api_key": "scripted"}


def report(answer, run):
    print(f"{answer}\n")
    if run.cut_short:
        print("This answer was cut short by its budget, and may be incomplete.")
    for refusal in run.refusals:
        print(f"  {refusal.name} was refused by {refusal.limit} ({refusal.used} of {refusal.allowed} used)")
    print(f"\n{run}")
