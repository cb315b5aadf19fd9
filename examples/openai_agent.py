"""A tool loop on OpenAI's Responses API under every kind of limit. Pass --live to use the real API."""

import json

from openai import OpenAI
from shop import QUESTION, connection, find_order, question, report, track_parcel

from budget_otel import BudgetExceeded, setup

TOOLS = {tool.__name__: tool for tool in (find_order, track_parcel)}
PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
SCHEMAS = [
    {"type": "function", "name": name, "description": tool.__doc__, "parameters": PARAMETERS}
    for name, tool in TOOLS.items()
]


def ask(client):
    items = [{"role": "user", "content": QUESTION}]
    while True:
        response = client.responses.create(
            model="gpt-5-mini", instructions=question.instructions(), input=items, tools=SCHEMAS
        )
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            try:
                result = TOOLS[call.name](**json.loads(call.arguments))
            except BudgetExceeded as refusal:
                result = str(refusal)
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


setup()

with connection() as options:
    client = OpenAI(**options)
    with question.run() as run:
        try:
            answer = ask(client)
        except BudgetExceeded as refusal:  # After the deadline or an overrun, there is no last answer.
            answer = f"No answer: the {refusal.limit} limit ran out."

report(answer, run)
