"""Budgets for the Anthropic SDK: `client = budgeted(Anthropic())`."""

from typing import TypeVar

from budget_otel.providers import over_httpx
from budget_otel.values.extras import needs_extra

with needs_extra("anthropic"):
    import anthropic  # noqa: F401

__all__ = ["budgeted"]

Client = TypeVar("Client")


def budgeted(client: Client) -> Client:
    """A copy of an Anthropic client, sync or async, that is governed even with `setup(intercept=False)`."""
    if not hasattr(client, "with_middleware"):
        raise TypeError(f"budgeted takes an Anthropic client, got {type(client).__name__}")
    return over_httpx.budgeted(client)
