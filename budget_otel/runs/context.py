"""How a run travels: as an object in the OpenTelemetry context, and as an id in baggage."""

import re
from collections.abc import Sequence
from typing import Any

from opentelemetry import baggage, context
from opentelemetry.context import Context

from budget_otel.runs import patches, settings
from budget_otel.runs.joining import Joined, joined
from budget_otel.runs.run import RUN, Run
from budget_otel.stores.account import Account
from budget_otel.stores.waiting import in_thread

MEMBER = "budget.run"
_MODEL_ACCOUNTS = context.create_key("budget_otel.model_accounts")

_RUN_ID = re.compile("[0-9a-f]{32}")


def current_run() -> Run | None:
    """The innermost run, or `None`."""
    return run_in(context.get_current())


def run_in(ctx: Context) -> Run | None:
    """The run of a context. Joining one through baggage may wait for the store."""
    run = bound(ctx)
    return None if isinstance(run, Joined) and not run.resolve() else run


async def look_up(ctx: Context) -> None:
    """Ask the store off the event loop, so that `run_in` will not have to."""
    run = bound(ctx)
    if isinstance(run, Joined) and run.found is None and run._store.blocking:
        await in_thread(run.resolve)


def bound(ctx: Context) -> Run | None:
    """The run of a context, without waiting: one that is joined may yet turn out not to exist."""
    run: Run | None = ctx.get(RUN)  # type: ignore[assignment]
    if run is None and settings.active.join_baggage and (run_id := inbound_id(ctx)):
        return joined(run_id)
    return run


def blocking(ctx: Context) -> bool:
    """Whether a call in this context will wait on I/O."""
    run: Run | None = ctx.get(RUN)  # type: ignore[assignment]
    return (settings.store() if run is None else run._store).blocking


def with_model_accounts(accounts: Sequence[Account], ctx: Context) -> Context:
    """Make the model spend within a tool answer to that tool's own budgets."""
    if any(account.policy._governs_requests for account in accounts):
        patches.intercept()
    outer: Any = ctx.get(_MODEL_ACCOUNTS, ())
    return context.set_value(_MODEL_ACCOUNTS, (*outer, *accounts), ctx)


def model_accounts(run: Run, ctx: Context) -> Sequence[Account]:
    """The accounts that model spend in this context is charged to."""
    within: Any = ctx.get(_MODEL_ACCOUNTS)
    if not within:
        return run._accounts
    kept = run._home()._tool_accounts.values()
    return tuple(dict.fromkeys((*run._accounts, *(account for account in within if account in kept))))


def with_run(run: Run, ctx: Context) -> Context:
    return baggage.set_baggage(MEMBER, run.id, context.set_value(RUN, run, ctx))


def without_run_id(ctx: Context) -> Context:
    """The id lets its bearer spend the run, so it must not reach a provider."""
    return baggage.remove_baggage(MEMBER, ctx)


def inbound_id(ctx: Context) -> str | None:
    """The run id in baggage, if it is well formed."""
    value = baggage.get_baggage(MEMBER, ctx)
    return value if isinstance(value, str) and _RUN_ID.fullmatch(value) else None
