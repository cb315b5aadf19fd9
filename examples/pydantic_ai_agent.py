"""A pydantic-ai agent under a budget. Pass --live to use the real API."""

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from shop import QUESTION, connection, find_order, question, report, track_parcel

from budget_otel.integrations.pydantic_ai import BudgetCapability

with connection() as options, question.run() as run:
    agent = Agent(
        AnthropicModel("claude-haiku-4-5", provider=AnthropicProvider(**options)),
        tools=[find_order, track_parcel],
        instructions=question.instructions(),
        capabilities=[BudgetCapability()],
    )
    answer = agent.run_sync(QUESTION).output

report(answer, run)
