"""What is true of Claude's thinking in every format that carries it."""

import re
from typing import Any

from budget_otel.models.ask import USEFUL_REPLY
from budget_otel.models.spend import number
from budget_otel.providers.dialect import Json, obj, objs

_MIN_THINKING = 1_024
_NEVER_FORCED = re.compile(r"claude-((fable|mythos)-5-[1-9]|(opus|sonnet)-5-[5-9]|\w+-[6-9])\b")


def thinking_within(thinking: Any, cap: int) -> Json | None:
    """The thinking settings for a lowered cap, if they must change to leave room for a reply."""
    room = cap - USEFUL_REPLY
    if number(thinking, "budget_tokens") <= max(room, 0):
        return None
    if room < _MIN_THINKING:
        return {"type": "disabled"}
    # A new budget spoils the cached messages, so it moves in steps, and not with each turn's cap.
    return {**thinking, "budget_tokens": 1 << room.bit_length() - 1}


def without_thinking(fields: Json) -> Json:
    """The change that must go with turning thinking off: an edit that clears it is then an error."""
    edits = objs(obj(fields, "context_management").get("edits"))
    kept = [each for each in edits if not str(each.get("type")).startswith("clear_thinking")]
    return {} if kept == edits else {"context_management": {**fields["context_management"], "edits": kept}}


def can_be_forced(model: str) -> bool:
    """The newest models reject a `tool_choice` that forces a call."""
    return not _NEVER_FORCED.search(model)


class HiddenBlocks:
    """Takes content blocks out of a stream, and numbers the rest again.

    Thinking is bound to every message before it. A reply to a request that had words added would thus
    be rejected in the conversation's next turn, which lacks them, unless its thinking is left out.
    """

    def __init__(self) -> None:
        self._hidden: set[int] = set()

    def place(self, index: int, hide: bool) -> int | None:
        """The index that a block has for the caller, or `None` if it is hidden."""
        if hide:
            self._hidden.add(index)
        return None if index in self._hidden else index - sum(each < index for each in self._hidden)
