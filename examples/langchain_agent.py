"""A LangChain agent under a budget. Pass --live to use the real API."""

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from shop import QUESTION, connection, find_order, question, report, track_parcel

from budget_otel.integrations.langchain import BudgetMiddleware

with connection() as options, question.run() as run:
    agent = create_agent(
        ChatAnthropic(model="claude-haiku-4-5", max_tokens=4096, **options),
        [find_order, track_parcel],
        system_prompt=question.instructions(),
        middleware=[BudgetMiddleware()],
    )
    answer = agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].text

report(answer, run)
