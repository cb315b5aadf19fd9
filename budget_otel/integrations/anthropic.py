"""Budgets for the Anthropic SDK: `client = budgeted(Anthropic())`."""

import copy
import re
from typing import Any, TypeVar

from opentelemetry.context import attach, detach, get_current

from budget_otel.models import estimate, prices
from budget_otel.models.call import outside_any_run
from budget_otel.models.http import Exchange, shortened, unmeterable, with_budgeted_copies
from budget_otel.models.policy import Ask, Grant, thinking_within
from budget_otel.models.spend import Model, number, variant_of
from budget_otel.runs import settings
from budget_otel.runs.context import look_up, run_in, without_run_id
from budget_otel.values.extras import needs_extra

with needs_extra("anthropic"):
    import anthropic
    from anthropic.lib.tools import ToolError

__all__ = ["budgeted"]

Client = TypeVar("Client")

_SPENDS = re.compile(r"/v1/messages(/batches)?/?$")


# The tool runner sends a ToolError's text to the model as it is, and logs no traceback.
settings.tool_mixin = ToolError


def budgeted(client: Client) -> Client:
    """A copy of an Anthropic client, sync or async, whose requests answer to the enclosing runs."""
    source: Any = client
    if not hasattr(source, "with_middleware"):
        raise TypeError(f"budgeted takes an Anthropic client, got {type(client).__name__}")
    prices.warm()
    # Innermost, so that it sees each request that another middleware makes.
    middleware = [
        *(each for each in source.middleware if not isinstance(each, _Budgets)),
        _Budgets(source.timeout),
    ]
    wrapped: Client = type(source).copy(source, middleware=middleware)
    return with_budgeted_copies(wrapped, budgeted)


class _Budgets(anthropic.Middleware):
    def __init__(self, timeout: Any) -> None:
        self._timeout = timeout

    def handle(self, request: anthropic.APIRequest, call_next: anthropic.CallNext) -> Any:
        if exchange := _exchange(request):
            return exchange.send(lambda: call_next(self._rewritten(request, exchange.grant)))
        token = attach(without_run_id(get_current()))
        try:
            return call_next(request)
        finally:
            detach(token)

    async def handle_async(self, request: anthropic.APIRequest, call_next: anthropic.AsyncCallNext) -> Any:
        await look_up(get_current())
        if exchange := _exchange(request):
            return await exchange.send_async(lambda: call_next(self._rewritten(request, exchange.grant)))
        token = attach(without_run_id(get_current()))
        try:
            return await call_next(request)
        finally:
            detach(token)

    def _rewritten(self, request: anthropic.APIRequest, grant: Grant) -> anthropic.APIRequest:
        if not any(grant):
            return request
        body: Any = request.json
        timeout = request.timeout
        if grant.timeout is not None:
            usual = anthropic.Timeout(self._timeout if isinstance(timeout, anthropic.NotGiven) else timeout)
            timeout = anthropic.Timeout(**shortened(usual.as_dict(), grant.timeout))
        # `request.copy` would copy the whole conversation.
        rewritten = copy.copy(request)
        rewritten.options = copy.copy(request.options)
        rewritten.options.json_data, rewritten.options.timeout = body | _changes(body, grant), timeout
        return rewritten


def _exchange(request: anthropic.APIRequest) -> Exchange | None:
    body = request.json
    if not isinstance(body, dict) or not (endpoint := _SPENDS.search(request.url.partition("?")[0])):
        return None
    context = get_current()
    run = run_in(context)
    if run is None:
        outside_any_run()
        return None
    if endpoint[1]:
        unmeterable(run, context, endpoint[0], spends_tokens=True)
        return None
    continues = (body.get("thread") or {}).get("previous_message_id")
    has_tools = bool(body.get("tools")) or bool(continues and estimate.recall(continues).has_tools)
    choice = (body.get("tool_choice") or {}).get("type", "auto")
    ask = Ask(
        Model(str(body.get("model")), "anthropic", variant=variant_of(body)),
        lambda: body,
        cap=number(body, "max_tokens") if "max_tokens" in body else None,
        has_tools=has_tools,
        may_call_tools=choice == "auto" or (choice == "any" and len(body.get("tools") or ()) != 1),
        continues=continues,
        streams=request.stream,
    )
    return Exchange(context, "anthropic", ask, retry=request.retries_taken > 0)


def _changes(body: dict[str, Any], grant: Grant) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    choice = body.get("tool_choice") or {"type": "auto"}
    if grant.tools_off:
        changes["tool_choice"] = {"type": "none"}
    elif grant.one_tool_at_a_time and choice["type"] != "none":
        changes["tool_choice"] = {**choice, "disable_parallel_tool_use": True}
    if grant.cap is not None:
        changes["max_tokens"] = grant.cap
        if thinking := thinking_within(body.get("thinking"), grant.cap):
            changes["thinking"] = thinking
    return changes
