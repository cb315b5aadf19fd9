"""An OpenAI Agents agent under a budget. Pass --live to use the real API."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from shop import QUESTION, connection, find_order, question, report, track_parcel

from budget_otel.integrations.openai_agents import budgeted

tools = [function_tool(find_order), function_tool(track_parcel)]
agent = Agent("support", model="gpt-5-mini", instructions=question.instructions(), tools=tools)

with connection() as options, question.run() as run:
    config = RunConfig(model_provider=OpenAIProvider(**options), tracing_disabled=True)
    answer = Runner.run_sync(budgeted(agent), QUESTION, run_config=config).final_output

report(answer, run)
