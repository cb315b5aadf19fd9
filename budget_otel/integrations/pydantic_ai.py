"""Budgets for pydantic-ai: `Agent(..., capabilities=[BudgetCapability()])`."""

import dataclasses
from typing import Any

from opentelemetry.context import get_current

from budget_otel.budget import Budget
from budget_otel.integrations._invocation import Invocation, checked
from budget_otel.integrations._models import HostedRequest, clamped, highest_cap, offered
from budget_otel.integrations._tools import HostedCall
from budget_otel.models.policy import Ask, Grant, thinking_within
from budget_otel.models.spend import Model, Spend
from budget_otel.values.extras import needs_extra
from budget_otel.values.refusals import BudgetExceeded

with needs_extra("pydantic-ai"):
    from pydantic_ai import (
        ApprovalRequired,
        BinaryContent,
        FileUrl,
        ImageUrl,
        ModelResponse,
        RunContext,
        ToolFailed,
    )
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models import ModelRequestContext

__all__ = ["BudgetCapability"]


class BudgetCapability(AbstractCapability[Any]):
    """Charges an agent's tools and model requests. Given budgets, it opens their runs for each agent run."""

    def __init__(self, *budgets: Budget) -> None:
        super().__init__()
        self.budgets = checked(budgets)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        with (await Invocation(self.budgets).open_async()).spanned():
            return await handler()

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        tool: Any = (ctx.tool_manager.tools or {}).get(call.tool_name) if ctx.tool_manager else None
        while hasattr(tool, "source_tool"):
            tool = tool.source_tool
        schema = getattr(getattr(tool, "call_func", None), "__self__", None)
        function, call_id = getattr(schema, "function", None), call.tool_call_id
        try:
            hosted = HostedCall(call.tool_name, args, function, call_id=call_id, pauses=(ApprovalRequired,))
            return await hosted.call_async(handler, (args,), {})
        except BudgetExceeded as refusal:
            raise ToolFailed(str(refusal)) from None  # ModelRetry would end the run at the second refusal.

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        models = getattr(request_context.model, "models", [request_context.model])
        model, (first, *fallbacks) = models[0], [Model(m.model_name, m.system, m.base_url) for m in models]
        settings: dict[str, Any] = {**(model.settings or {}), **(request_context.model_settings or {})}
        parameters = request_context.model_request_parameters
        choice = settings.get("tool_choice")
        ask = Ask(
            first,
            lambda: _plain([request_context.messages, parameters.function_tools, parameters.output_tools]),
            cap=highest_cap(settings.get("max_tokens"), settings.get("extra_body")),
            has_tools=offered([tool.name for tool in parameters.function_tools]),
            may_call_tools=choice not in ("none", []) and not (isinstance(choice, list) and len(choice) == 1),
            fallbacks=fallbacks,
        )
        request = HostedRequest(get_current(), f"pydantic-ai {id(self)}", ask, _read)

        def send() -> Any:
            changed: Any = {**(request_context.model_settings or {}), **_changes(settings, request.grant)}
            return handler(dataclasses.replace(request_context, model_settings=changed))

        return await request.send_async(send)


def _changes(settings: dict[str, Any], grant: Grant) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if grant.cap is not None:
        changes["max_tokens"] = grant.cap
        if extra := settings.get("extra_body"):
            changes["extra_body"] = clamped(extra, grant.cap)
        if thinking := thinking_within(settings.get("anthropic_thinking"), grant.cap):
            changes["anthropic_thinking"] = thinking
    if grant.tools_off:
        changes["tool_choice"] = "none"  # Output tools stay on.
    elif grant.one_tool_at_a_time:
        changes["parallel_tool_calls"] = False
    return changes


def _read(response: ModelResponse) -> tuple[Spend, Any]:
    usage = response.usage
    spend = Spend(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
    spend.id, spend.model = response.provider_response_id, response.model_name
    spend.truncated = response.finish_reason == "length"
    if searches := usage.details.get("web_search_requests"):
        spend.extras = {"web_searches": searches}
    # A stream that was left early has its input, but not yet its output.
    return (
        (spend, None)
        if response.finish_reason or usage.output_tokens > 1
        else (Spend(), _plain(response.parts))
    )


_CONTENT = (
    "parts",
    "content",
    "args",
    "instructions",
    "name",
    "description",
    "parameters_json_schema",
    "tool_name",
)


def _plain(value: Any) -> Any:
    """What the provider will be sent of a message, as JSON-like data."""
    if isinstance(value, BinaryContent):
        return {
            "type": "image" if value.is_image else "audio" if value.is_audio else "file",
            "data": value.data,
        }
    if isinstance(value, FileUrl):
        return {"type": "image" if isinstance(value, ImageUrl) else "file", "url": value.url}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if type(value).__module__.startswith("pydantic_ai") and dataclasses.is_dataclass(value):
        return {name: _plain(part) for name in _CONTENT if (part := getattr(value, name, None))}
    return value if isinstance(value, str | dict | int | float) else repr(value)
