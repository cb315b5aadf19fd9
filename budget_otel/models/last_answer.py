"""When a request must be the last, and what the model is told."""

import math
from collections.abc import Collection, Sequence

from budget_otel.models.worst_case import WorstCase
from budget_otel.runs.state import TOOLS_OFF, RunState
from budget_otel.stores.account import Account

#: The tools through which frameworks take an agent's answer, for those that no adapter speaks for.
ANSWER_TOOLS = frozenset({"final_answer", "final_result", "set_model_response"})


def is_due(run: RunState, accounts: Sequence[Account], worst: WorstCase | None, useful: int) -> bool:
    """Whether the request that was just admitted must be answered without tools."""
    stuck = run.turns.next(run.own.tally.used["tool_calls"])
    for account in accounts:
        if account.shadow:
            continue
        if (
            account.tools_off == account.tally.ends
            or account.tally.used.get(TOOLS_OFF)
            or account.limits.get("model_calls", math.inf) <= account.tally.used["model_calls"]
        ):
            return True
    return stuck or (worst is not None and not worst.leaves_room_for_another(accounts, useful))


def words(answer_tools: Collection[str]) -> str:
    """A provider may keep these in the conversation, so they speak of this reply alone."""
    how = (
        f"by calling {' or '.join(answer_tools)} and no other tool"
        if answer_tools
        else "without calling a tool"
    )
    return (
        f"The budget for this task has run out. In this reply give your final answer, {how}. "
        "Use what you already have, and say what you could not check."
    )
