"""A call of a function with `kind="model"`, and the replies of SDKs that it may return or yield."""

from typing import Any

from opentelemetry.context import Context, set_value

from budget_otel.call import PRICED, run_for
from budget_otel.models import estimate, receipts
from budget_otel.models.ask import Ask
from budget_otel.models.attempt import Attempt
from budget_otel.models.outer import OuterCall, under
from budget_otel.models.spend import Model
from budget_otel.providers import endpoints, over_httpx
from budget_otel.providers.dialect import Dialect, Json, Target
from budget_otel.providers.reader import Reader
from budget_otel.providers.tee import Tee
from budget_otel.runs.activity import Args, Kwargs
from budget_otel.values.tool import Tool

_TOKENS_A_CHUNK = 8


class FunctionCall(OuterCall):
    """Its request is unseen, so it is not clamped. A transport that sees the request claims it."""

    _dialect: Dialect | None = None

    def __init__(self, tool: Tool, context: Context, args: Args, kwargs: Kwargs) -> None:
        self.tool, self.context = tool, context
        self._ask = Ask(Model(), lambda: [args, dict(kwargs)], unseen=True)

    def prepare(self) -> Attempt:
        tool = self.tool
        run, context, own_run = run_for(tool, self.context)
        if tool.cost:
            context = set_value(PRICED, True, context)
        attempt = Attempt(
            run,
            under(run, tool.policies, context),
            self._ask,
            name=tool.name,
            price=tool.amounts.get("usd", 0),
        )
        attempt.own_run = own_run
        return attempt

    def yielded(self, item: Any) -> None:
        self.received += estimate.text_tokens(item) if isinstance(item, str) else _TOKENS_A_CHUNK
        if (event := _as_json(item, only_with_usage=True)) and (dialect := self._dialect_of(event)):
            dialect.take(event)
            self.spend, self.final = dialect.spend(), dialect.final

    def _dialect_of(self, reply: Json) -> Dialect | None:
        self._dialect = self._dialect or endpoints.dialect_of_reply(reply)
        return self._dialect

    def read(self, result: object) -> None:
        reply = _as_json(result)
        if reply and (dialect := self._dialect_of(reply)):
            dialect.take_whole(reply)
            self.spend = dialect.spend()
        if not (self.spend and self.spend.input and self.spend.output):
            self.received = estimate.input_of(reply or result).tokens

    def settle(self, attempt: Attempt, error: BaseException | None, result: object) -> None:
        response: Any = getattr(result, "response", None)
        if hasattr(response, "iter_bytes") and (kinds := endpoints.dialects_at(response.request.url.path)):
            # It returned a stream that no transport has seen.
            over_httpx.follow(response, Tee(attempt, Reader(kinds[0](Target(), {}), response.headers)))
            return
        reply = _as_json(result)
        if reply and reply.get("object") == "list" and "usage" in reply:
            self.read(result)
            if self.spend is not None:
                charged = receipts.find(attempt.run, "function", Model(), self.spend)
                attempt.report(None if charged else self.spend)  # Embeddings inside it are charged apart.
        super().settle(attempt, error, result)


def _as_json(item: Any, *, only_with_usage: bool = False) -> Json | None:
    if isinstance(item, dict):
        return item
    if not hasattr(item, "model_fields_set") or (
        only_with_usage
        and not any(getattr(item, name, None) for name in ("usage", "usage_metadata", "message", "response"))
    ):
        return None
    dumped: Json = item.model_dump(warnings=False, by_alias=True)
    return dumped
