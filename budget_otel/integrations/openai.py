"""Budgets for the OpenAI SDK: `client = budgeted(OpenAI())`."""

from typing import TypeVar

from budget_otel.providers import over_httpx
from budget_otel.values.extras import needs_extra

with needs_extra("openai"):
    import openai

__all__ = ["budgeted"]

Client = TypeVar("Client", bound="openai.OpenAI | openai.AsyncOpenAI")


def budgeted(client: Client) -> Client:
    """A copy of an OpenAI client, sync or async, that is governed even with `setup(intercept=False)`."""
    if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI):
        raise TypeError(f"budgeted takes an OpenAI client, got {type(client).__name__}")
    return over_httpx.budgeted(client)
