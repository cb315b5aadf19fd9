"""A railtracks flow under a budget. Pass --live to use the real API."""

import os

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Or litellm downloads its price list.

import railtracks as rt
from shop import QUESTION, connection, find_order, question, report, track_parcel

from budget_otel.integrations.railtracks import BudgetMiddleware

with connection() as options, question.run() as run:
    agent = rt.agent_node(
        "support",
        llm=rt.llm.OpenAILLM("gpt-4o", api_base=options.get("base_url"), api_key=options.get("api_key")),
        tool_nodes=[rt.function_node(find_order), rt.function_node(track_parcel)],
        system_message=question.instructions(),
        model_middleware=[BudgetMiddleware()],
    )
    answer = rt.Flow("support", agent).invoke(QUESTION).content

report(answer, run)
