"""How servers that call themselves OpenAI-compatible differ from OpenAI."""

from dataclasses import dataclass
from decimal import Decimal


@dataclass(frozen=True)
class Habit:
    #: Request fields that have no effect, and ones that get a 422.
    ignores: tuple = ()
    rejects: tuple = ()
    #: It stops calling tools when a user's message follows the tool results.
    heeds_closing_message: bool = False
    #: A user's message right after a tool's gets a 400.
    rejects_closing_message: bool = False
    #: A stream's last chunk has the usage, asked for or not.
    always_streams_usage: bool = False
    #: `completion_tokens` leaves reasoning out.
    reasoning_apart: bool = False
    #: The bill is the list price times this, and is reported as `usage.cost`.
    markup: Decimal | None = None


HABITS = {
    None: Habit(),
    "deepseek": Habit(ignores=("max_completion_tokens",)),
    "ollama": Habit(
        ignores=("max_completion_tokens", "tool_choice", "parallel_tool_calls"), heeds_closing_message=True
    ),
    "mistral": Habit(
        rejects=("max_completion_tokens", "stream_options"),
        rejects_closing_message=True,
        always_streams_usage=True,
    ),
    "xai": Habit(reasoning_apart=True),
    "openrouter": Habit(always_streams_usage=True, markup=Decimal("1.05")),
}
