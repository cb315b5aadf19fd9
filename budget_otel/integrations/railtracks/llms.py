"""railtracks' model requests. A middleware sees neither the model nor its settings, so it changes little."""

from collections.abc import Sequence
from typing import Any

from railtracks.exceptions import NodeInvocationError

from budget_otel.integrations._models import ModelCall, know_tools
from budget_otel.integrations.railtracks import flows
from budget_otel.models.ask import USEFUL_REPLY, Ask
from budget_otel.models.request import Adapter
from budget_otel.models.spend import Model, Spend, number
from budget_otel.values.limits import Policy
from budget_otel.values.refusals import refusal_in


async def request(
    visit: flows.Visit, policies: Sequence[Policy], call: Any, messages: Any, schema: Any, tools: Any
) -> Any:
    visit.govern(for_models=policies, for_tools=flows.limiting(policies, flows.TOOL_LIMITS))
    know_tools(tool.name for tool in tools or ())
    ask = Ask(
        Model(), lambda: [str(each.content) for each in messages], cap=USEFUL_REPLY, may_call_tools=True
    )
    ask.has_tools = bool(tools) and visit.custom_model
    # Any other error would reach the caller wrapped in an LLMError.
    model = _ModelCall(
        Adapter(NodeInvocationError), type(visit.node), lambda: ask, _read, list(visit.for_models)
    )
    try:
        response = await model.call_async(
            lambda: call(messages, schema, None if model.grant.tools_off else tools), (), {}
        )
    except Exception as error:
        refusal = refusal_in(error)
        if refusal is None or refusal is error:
            raise
    else:
        visit.custom_model = model.attempt is not None and not model.was_claimed
        return response
    raise refusal  # litellm has wrapped it.


class _ModelCall(ModelCall):
    was_claimed = False

    def claimed(self) -> None:
        self.was_claimed = True  # An agent's class may be given another model for each call.


def _read(response: Any) -> tuple[Spend, Any]:
    info = response.message_info
    spend = Spend(number(info.input_tokens), number(info.output_tokens), model=info.model_name)
    return spend, None if spend.output else str(response.message.content)
