"""Budgets for LangChain: `create_agent(..., middleware=[BudgetMiddleware()])`."""

from typing import Any
from weakref import WeakSet

from opentelemetry.context import get_current

from budget_otel.budget import Budget
from budget_otel.integrations._invocation import Invocation, checked
from budget_otel.integrations._models import CACHED, ModelCall, know_tools
from budget_otel.integrations._tools import HostedCall
from budget_otel.models.ask import Ask, Grant
from budget_otel.models.request import Adapter
from budget_otel.models.spend import Model, Spend, number
from budget_otel.runs.context import bound
from budget_otel.runs.patches import Patches
from budget_otel.values.extras import needs_extra
from budget_otel.values.refusals import BudgetExceeded

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
    from langchain_core.exceptions import ModelError
    from langchain_core.messages import ToolMessage
    from langgraph.errors import GraphInterrupt
    from langgraph.pregel import Pregel

__all__ = ["BudgetMiddleware"]

_NAME = "BudgetMiddleware"
#: The retry middlewares leave a ModelError alone.
_ADAPTER = Adapter(ModelError)
_ON_THE_WIRE = ("langchain_anthropic.", "langchain_openai.")
#: What model classes call the output cap.
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")


class _Uncappable(RuntimeError):
    status_code = 400  # It was never sent, so it spent nothing.


class BudgetMiddleware(AgentMiddleware[Any, Any, Any]):
    """Charges an agent's tools and model requests. Given budgets, it opens their runs for each invocation."""

    def __init__(self, *budgets: Budget) -> None:
        super().__init__()
        self.budgets = checked(budgets)
        if budgets:
            _with_budgets.add(self)
        _hooks.apply()

    @property
    def name(self) -> str:
        return _NAME  # So LangChain rejects a second one, which would count everything again.

    def __deepcopy__(self, memo: object) -> "BudgetMiddleware":
        return self

    def before_agent(self, state: Any, runtime: Any) -> None:
        """The node that this gives the agent's graph is how an invocation finds its middleware."""

    async def abefore_agent(self, state: Any, runtime: Any) -> None: ...

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        self._check_open()
        try:
            return (
                handler(request)
                if request.tool is None
                else _tool_call(request).call(handler, (request,), {})
            )
        except BudgetExceeded as refusal:
            return _refused(request, refusal)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        self._check_open()
        try:
            return await (
                handler(request)
                if request.tool is None
                else _tool_call(request).call_async(handler, (request,), {})
            )
        except BudgetExceeded as refusal:
            return _refused(request, refusal)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        self._check_open()
        call = _model_call(request)
        return call.call(lambda: handler(_rewritten(request, call.grant)), (), {})

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        self._check_open()
        call = _model_call(request)
        return await call.call_async(lambda: handler(_rewritten(request, call.grant)), (), {})

    def _check_open(self) -> None:
        run = bound(get_current())
        for budget in self.budgets:
            if run is None or not any(each._policy == budget for each in run._outward()):
                raise RuntimeError(
                    f"No run of {budget.name!r} is open. BudgetMiddleware opens one only for an agent from "
                    "create_agent: around any other graph, use `with budget.run():`."
                )


def _invocation(graph: Pregel[Any, Any, Any, Any]) -> Invocation | None:
    """No hook spans an invocation, or the requests that other middlewares make in nodes of their own."""
    node: Any = graph.nodes.get(f"{_NAME}.before_agent")
    middleware = node and getattr(getattr(node.bound, "func", None), "__self__", None)
    return Invocation(middleware.budgets, _ADAPTER) if isinstance(middleware, BudgetMiddleware) else None


def _stream(stream: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    invocation = _invocation(graph)
    return stream(*args, **kwargs) if invocation is None else invocation.iterate(stream, args, kwargs)


def _stream_async(stream: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    invocation = _invocation(graph)
    return stream(*args, **kwargs) if invocation is None else invocation.iterate_async(stream, args, kwargs)


_with_budgets: WeakSet[BudgetMiddleware] = WeakSet()
_hooks = Patches(with_runs=True, needed=lambda: bool(_with_budgets))
_hooks.add(Pregel, "stream", _stream)
_hooks.add(Pregel, "astream", _stream_async)


def _tool_call(request: ToolCallRequest) -> HostedCall:
    function = getattr(request.tool, "func", None) or getattr(request.tool, "coroutine", None)
    call = request.tool_call
    return HostedCall(
        call["name"], call["args"], function, mixin=ModelError, call_id=call["id"], pauses=(GraphInterrupt,)
    )


def _refused(request: ToolCallRequest, refusal: BudgetExceeded) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(str(refusal), tool_call_id=call["id"], name=call["name"], status="error")


def _model_call(request: ModelRequest[Any]) -> ModelCall:
    tools = [tool for tool in request.tools if not isinstance(tool, dict)]
    know_tools(tool.name for tool in tools)
    answers = [spec.name for spec in getattr(request.response_format, "schema_specs", ())]
    schema = getattr(request.response_format, "schema", None)  # The agent may yet make a tool of it.
    answers.append(str(schema.get("title") if isinstance(schema, dict) else getattr(schema, "__name__", "")))
    unread = next((each for each in _models_in(request.model) if not _is_on_the_wire(each)), None)
    kind = None if unread is None else type(unread)
    return ModelCall(
        _ADAPTER._replace(answer_tools=answers), kind, lambda: _ask(request, unread, tools), _read
    )


def _models_in(model: Any) -> list[Any]:
    """A model may be bound to settings, or have fallbacks."""
    fields = vars(model)
    inner = [fields[name] for name in ("bound", "runnable") if name in fields] + list(
        fields.get("fallbacks", ())
    )
    return [each for part in inner for each in _models_in(part)] if inner else [model]


def _is_on_the_wire(model: Any) -> bool:
    return getattr(getattr(model, "_generate", None), "__module__", "").startswith(_ON_THE_WIRE)


def _ask(request: ModelRequest[Any], model: Any, tools: list[Any]) -> Ask:
    settings = {**getattr(request.model, "kwargs", {}), **request.model_settings}
    messages = [request.system_message, *request.messages] if request.system_message else request.messages
    name = getattr(model, "model_name", None) or getattr(model, "model", None)

    def content() -> Any:
        said = [{"content": each.content, "calls": getattr(each, "tool_calls", None)} for each in messages]
        return [said, [[tool.name, tool.description, tool.args] for tool in tools]]

    return Ask(
        Model(name) if isinstance(name, str) else Model(),
        content,
        cap=next(
            filter(None, (number(settings.get(cap) or getattr(model, cap, None)) for cap in _CAPS)), None
        ),
        has_tools=bool(tools),
        may_call_tools=request.tool_choice in (None, "auto", "any", "required"),
    )


def _rewritten(request: ModelRequest[Any], grant: Grant) -> ModelRequest[Any]:
    if grant.cap is not None:
        settings = {
            name: grant.cap if name in _CAPS else value for name, value in request.model_settings.items()
        }
        request = request.override(model=_capped(request.model, grant.cap), model_settings=settings)
    return request.override(tools=[]) if grant.tools_off else request


def _capped(model: Any, cap: int) -> Any:
    fields = vars(model)
    changes: dict[str, Any] = {
        name: _capped(fields[name], cap) for name in ("bound", "runnable") if name in fields
    }
    if "fallbacks" in fields:
        changes["fallbacks"] = [_capped(each, cap) for each in model.fallbacks]
    if "bound" in fields:
        changes["kwargs"] = {name: cap if name in _CAPS else value for name, value in model.kwargs.items()}
    changes = changes or {name: cap for name in _CAPS if name in getattr(type(model), "model_fields", ())}
    if not changes:
        raise _Uncappable(
            f"The budget must lower the output cap, but {type(model).__name__} has none of {_CAPS}"
        )
    return model.model_copy(update=changes)


def _read(response: Any) -> tuple[Spend | None, Any]:
    message = response.result[0]
    usage, output = message.usage_metadata or {}, [message.content, message.tool_calls]
    if usage.get("total_cost") == 0:  # This is how LangChain marks a hit in its cache.
        return CACHED, None
    details, about = usage.get("input_token_details"), message.response_metadata
    cached = number(details, "cache_read"), number(details, "cache_creation")
    spend = Spend(
        number(usage, "input_tokens"), number(usage, "output_tokens"), *cached, model=about.get("model_name")
    )
    spend.truncated = about.get("finish_reason", about.get("stop_reason")) in ("length", "max_tokens")
    return spend, None if spend.output else output
