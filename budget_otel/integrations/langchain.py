"""Budgets for LangChain: `create_agent(..., middleware=[BudgetMiddleware()])`."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.context import get_current

from budget_otel.budget import Budget
from budget_otel.integrations._invocation import Invocation, checked
from budget_otel.integrations._models import CAPS, HostedRequest, clamped, highest_cap, offered
from budget_otel.integrations._tools import HostedCall
from budget_otel.models.policy import Ask, Grant, thinking_within
from budget_otel.models.spend import Model, Spend, number
from budget_otel.stores.waiting import in_thread
from budget_otel.values.extras import needs_extra
from budget_otel.values.refusals import BudgetExceeded

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
    from langchain_core.exceptions import ModelError
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import ToolMessage
    from langgraph.errors import GraphInterrupt

__all__ = ["BudgetMiddleware"]

_TOOLS_OFF = {"anthropic": {"type": "none"}, "openai": "none"}


class _Uncappable(RuntimeError):
    status_code = 400  # It was never sent, so it spent nothing.


class BudgetMiddleware(AgentMiddleware[Any, Any, Any]):
    """Charges an agent's tools and model requests. Given budgets, it opens their runs for each invocation."""

    def __init__(self, *budgets: Budget) -> None:
        super().__init__()
        self.budgets = checked(budgets)
        self._invocations: dict[tuple[int, str], Invocation] = {}
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        return "BudgetMiddleware"  # So LangChain rejects a second one, which would count everything again.

    def __deepcopy__(self, memo: object) -> "BudgetMiddleware":
        return self

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        if request.tool is None:
            return handler(request)
        try:
            with self._invocation(request.runtime).entered():
                return _tool_call(request).call(handler, (request,), {})
        except BudgetExceeded as refusal:
            return _refused(request, refusal)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        if request.tool is None:
            return await handler(request)
        try:
            with (await self._invocation_async(request.runtime)).entered():
                return await _tool_call(request).call_async(handler, (request,), {})
        except BudgetExceeded as refusal:
            return _refused(request, refusal)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        with _sending(self._invocation(request.runtime), request) as call:
            return call.send(lambda: handler(_rewritten(request, call.grant)))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        with _sending(await self._invocation_async(request.runtime), request) as call:
            return await call.send_async(lambda: handler(_rewritten(request, call.grant)))

    def before_agent(self, state: Any, runtime: Any) -> None:
        self._abandon(_key(runtime))  # A sub-agent may be invoked again from the same place.

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        self.before_agent(state, runtime)

    def after_agent(self, state: Any, runtime: Any) -> None:
        # Another middleware may yet send the agent round again, and then the closed runs still bind it.
        if invocation := self._invocations.get(_key(runtime)):
            invocation.close()

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        self.after_agent(state, runtime)

    def _invocation(self, runtime: Any) -> Invocation:
        """Any hook may be the first of an invocation, since one can resume in the middle of the graph."""
        if not self.budgets:
            return Invocation(())
        key = _key(runtime)
        with self._lock:
            if key not in self._invocations:
                self._invocations[key] = Invocation(self.budgets).open()
                # No hook tells of an error or an interrupt.
                weakref.finalize(runtime.stream_writer, self._abandon, key)
            return self._invocations[key]

    async def _invocation_async(self, runtime: Any) -> Invocation:
        if self.budgets and _key(runtime) not in self._invocations:
            return await in_thread(lambda: self._invocation(runtime))
        return self._invocations[_key(runtime)] if self.budgets else Invocation(())

    def _abandon(self, key: tuple[int, str]) -> None:
        if invocation := self._invocations.pop(key, None):
            invocation.close()


def _key(runtime: Any) -> tuple[int, str]:
    """LangGraph makes a stream writer for each invocation, and the namespace tells its subgraphs apart."""
    return id(runtime.stream_writer), runtime.execution_info.checkpoint_ns.rpartition("|")[0]


def _tool_call(request: ToolCallRequest) -> HostedCall:
    function = getattr(request.tool, "func", None) or getattr(request.tool, "coroutine", None)
    # The retry middlewares leave a ModelError alone.
    call = request.tool_call
    return HostedCall(
        call["name"], call["args"], function, mixin=ModelError, call_id=call["id"], pauses=(GraphInterrupt,)
    )


def _refused(request: ToolCallRequest, refusal: BudgetExceeded) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(str(refusal), tool_call_id=call["id"], name=call["name"], status="error")


@contextmanager
def _sending(invocation: Invocation, request: ModelRequest[Any]) -> Iterator[HostedRequest]:
    model = request.model
    settings = {**getattr(model, "kwargs", {}), **request.model_settings}
    messages = [request.system_message, *request.messages] if request.system_message else request.messages
    tools = [tool for tool in request.tools if not isinstance(tool, dict)]

    def content() -> Any:
        said = [{"content": each.content, "calls": getattr(each, "tool_calls", None)} for each in messages]
        return [said, [[tool.name, tool.description, tool.args] for tool in tools]]

    cap = next(filter(None, (settings.get(name) or getattr(model, name, None) for name in CAPS)), None)
    ask = Ask(
        _named(model),
        content,
        cap=highest_cap(cap, _extra_body(request)),
        has_tools=offered([tool.name for tool in tools]),
        may_call_tools=request.tool_choice in (None, "auto", "any", "required"),
        fallbacks=[_named(each) for each in getattr(model, "fallbacks", ())],
    )
    invocation.error = None
    with invocation.entered():
        try:
            yield HostedRequest(get_current(), "langchain adapter", ask, _read, mixin=ModelError)
        except BudgetExceeded as refusal:
            invocation.close(refusal)
            raise
        except Exception as error:
            invocation.error = type(error)  # A retry middleware may yet save the invocation.
            raise


def _extra_body(request: ModelRequest[Any]) -> Any:
    model = request.model
    given = {**getattr(model, "model_kwargs", {}), **getattr(model, "kwargs", {}), **request.model_settings}
    return given.get("extra_body") or getattr(model, "extra_body", None)


def _named(model: Any) -> Model:
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    return Model(name, _provider(model)) if isinstance(name, str) else Model()


def _provider(model: Any) -> str | None:
    """Bound, fallback and configurable models pass attributes on to the model inside."""
    return next((name for name in _TOOLS_OFF if f"{name}-chat" in getattr(model, "_llm_type", "")), None)


def _rewritten(request: ModelRequest[Any], grant: Grant) -> ModelRequest[Any]:
    model, settings, provider = request.model, dict(request.model_settings), _provider(request.model)
    changes: dict[str, Any] = {}
    if grant.cap is not None:
        fields = [cap for cap in CAPS if cap in getattr(type(model), "model_fields", ())]
        if provider:
            settings["max_tokens"] = grant.cap
            if thinking := thinking_within(getattr(model, "thinking", None), grant.cap):
                settings["thinking"] = thinking
        elif fields:
            changes["model"] = model.model_copy(update=dict.fromkeys(fields, grant.cap))
        else:
            raise _Uncappable(
                f"The budget must lower the output cap, but {type(model).__name__} has none of {CAPS}"
            )
        settings.update({cap: grant.cap for cap in CAPS if cap in settings})
        if extra := _extra_body(request):
            settings["extra_body"] = clamped(extra, grant.cap)
    if grant.tools_off:
        # With a response format the agent chooses `tool_choice`, and adds its output tools itself.
        changes |= (
            {"tools": []}
            if request.response_format or not provider
            else {"tool_choice": _TOOLS_OFF[provider]}
        )
    elif grant.one_tool_at_a_time and provider:
        settings["parallel_tool_calls"] = False
    if grant.timeout is not None and provider:
        settings["timeout"] = grant.timeout
    if (
        provider == "openai"
        and isinstance(model, BaseChatModel)
        and getattr(model, "stream_usage", 0) is None
    ):
        changes["model"] = model.model_copy(update={"stream_usage": True})
    return request.override(**changes, model_settings=settings)


def _read(response: Any) -> tuple[Spend | None, Any]:
    message = response.result[0]
    if not (usage := message.usage_metadata):
        return None, [message.content, message.tool_calls]
    details, about = usage.get("input_token_details") or {}, message.response_metadata
    long_writes = number(details, "ephemeral_1h_input_tokens")
    written = max(
        number(details, "cache_creation"), number(details, "ephemeral_5m_input_tokens") + long_writes
    )
    spend = Spend(usage["input_tokens"], usage["output_tokens"], number(details, "cache_read"), written)
    spend.extras = {"cache_write_1h_tokens": long_writes} if long_writes else {}
    spend.model = about.get("model_name")
    spend.truncated = about.get("finish_reason", about.get("stop_reason")) in ("length", "max_tokens")
    return spend, None
