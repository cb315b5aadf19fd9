"""Anthropic's tool runner under every kind of limit. Pass --live to use the real API."""

from anthropic import Anthropic, beta_tool
from shop import QUESTION, connection, find_order, question, report, track_parcel

from budget_otel import BudgetExceeded, setup

setup()

with connection() as options:
    client = Anthropic(**options)
    with question.run() as run:
        try:
            message = client.beta.messages.tool_runner(
                model="claude-haiku-4-5",
                max_tokens=4096,
                system=question.instructions(),
                messages=[{"role": "user", "content": QUESTION}],
                tools=[beta_tool(find_order), beta_tool(track_parcel)],
            ).until_done()
            answer = "".join(block.text for block in message.content if block.type == "text")
        except BudgetExceeded as refusal:  # After the deadline or an overrun, there is no last answer.
            answer = f"No answer: the {refusal.limit} limit ran out."

report(answer, run)
