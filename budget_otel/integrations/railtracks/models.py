"""railtracks' model requests.

A model middleware sees neither the model nor its settings, so it counts the call, and importing this wraps
`litellm.completion`, where the request can be held and rewritten. That acts only for budgeted agents.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import litellm
import wrapt
from opentelemetry.context import get_current
from railtracks.exceptions import NodeInvocationError

from budget_otel.integrations._models import HostedRequest, clamped, highest_cap, offered
from budget_otel.integrations.railtracks import flows
from budget_otel.models.policy import USEFUL_REPLY, Ask
from budget_otel.models.responses import spend_in
from budget_otel.models.spend import Model, Spend, number
from budget_otel.values.limits import Policy

_LITELLM = "litellm"


async def request(
    visit: flows.Visit,
    policies: Sequence[Policy],
    layer: str,
    call: Any,
    messages: Any,
    schema: Any,
    tools: Any,
) -> Any:
    visit.govern(for_models=policies, for_tools=flows.limiting(policies, flows.TOOL_LIMITS))
    ask = Ask(
        Model(), lambda: [str(each.content) for each in messages], cap=USEFUL_REPLY, may_call_tools=True
    )
    ask.has_tools = offered([tool.name for tool in tools or ()]) and visit.custom_model
    hosted = _hosted(visit, layer, ask, _read_response)
    try:
        return await hosted.send_async(
            lambda: call(messages, schema, None if hosted.grant.tools_off else tools)
        )
    finally:
        visit.custom_model = hosted.joined and _LITELLM not in hosted.request.layers


def _hosted(visit: flows.Visit, layer: str, ask: Ask, read: Any) -> HostedRequest:
    context = get_current()
    # Any other error would reach the caller wrapped in an LLMError.
    return HostedRequest(
        context, layer, ask, read, mixin=NodeInvocationError, policies=list(visit.for_models)
    )


def _read_response(response: Any) -> tuple[Spend, Any]:
    info = response.message_info
    return Spend(number(info.input_tokens), number(info.output_tokens), model=info.model_name), str(
        response.message.content
    )


def _read_completion(item: Any) -> tuple[Spend | None, Any]:
    if getattr(item, "usage", None) is None:
        return None, [getattr(getattr(choice, "delta", None), "content", None) for choice in item.choices]
    body = item.model_dump(warnings=False)
    if spend := spend_in(body):
        spend.cache_write = spend.cache_write or number(body, "usage", "cache_creation_input_tokens")
    return spend, None


class _Stream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, stream: Any, chunks: Iterator[Any]) -> None:
        super().__init__(stream)
        self._self_chunks = chunks

    def __iter__(self) -> Iterator[Any]:
        return self._self_chunks


def _completion(complete: Any, _module: Any, args: Any, kwargs: Any) -> Any:
    visit = flows.governed()
    if visit is None or args:
        return complete(*args, **kwargs)
    field = "max_completion_tokens" if kwargs.get("max_completion_tokens") else "max_tokens"
    provider, _, name = (
        kwargs["model"].partition("/") if "/" in kwargs["model"] else ("", "", kwargs["model"])
    )
    ask = Ask(
        Model(name, provider or None, kwargs.get("api_base")),
        lambda: [kwargs["messages"], kwargs.get("tools")],
        cap=highest_cap(kwargs.get(field), kwargs.get("extra_body")),
        has_tools=bool(kwargs.get("tools")),
        may_call_tools=kwargs.get("tool_choice") in (None, "auto", "required"),
    )
    hosted, streams = _hosted(visit, _LITELLM, ask, _read_completion), []

    def send() -> Any:
        grant = hosted.grant
        changes = {
            field: grant.cap,
            "extra_body": clamped(kwargs.get("extra_body"), grant.cap),
            "timeout": grant.timeout,
            "tool_choice": "none" if grant.tools_off else None,
        }
        changes["parallel_tool_calls"] = False if grant.one_tool_at_a_time and not grant.tools_off else None
        result = complete(**kwargs | {key: value for key, value in changes.items() if value is not None})
        if not kwargs.get("stream"):
            return result
        streams.append(result)
        return (chunk for chunk in result)

    result = hosted.send(send)
    return _Stream(streams[0], result) if streams else result


wrapt.wrap_function_wrapper(litellm, "completion", _completion)
