"""A call of a function with `kind="model"`, and the replies of SDKs that it may return or yield."""

import weakref
from collections.abc import Callable
from typing import Any

import wrapt
from opentelemetry.context import Context, attach, detach, set_value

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
_MANAGERS = ("StreamManager", "ResponseContextManager")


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

    def call(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        def call_it() -> Any:
            result = function(*args, **kwargs)
            return _Unopened(result, self) if type(result).__name__.endswith(_MANAGERS) else result

        return super().call(call_it, (), {})

    def start(self) -> None:
        if self.attempt is None:  # Else a stream manager is being entered.
            super().start()

    def resume(self, enter: Callable[[], Any]) -> Any:
        token = attach(self.context)
        try:
            return super().call(enter, (), {})
        finally:
            detach(token)

    def finish(self, error: BaseException | None, result: object = None) -> None:
        if type(result) is not _Unopened:
            super().finish(error, result)

    def abandon(self) -> None:
        if self.attempt is not None:
            self.attempt.report(None)
        self.finish(None)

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
        if result is not None:
            self.read(result)
        if self._was_charged(attempt, result):
            attempt.report(None)
        super().settle(attempt, error, None)

    def _was_charged(self, attempt: Attempt, result: object) -> bool:
        """Whether it returned embeddings that were charged inside it, or a reply that it had kept."""
        spend = self.spend
        if self._offer is not None and self._offer.embedded and not (spend and spend.output):
            return not isinstance(result, str) and result is not None
        receipt = receipts.with_id(attempt.run, spend.id) if spend else None
        return receipt is not None and receipt.model.url is not None


class _Unopened(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """An SDK's stream manager, which sends its request only when it is entered."""

    def __init__(self, manager: Any, call: FunctionCall) -> None:
        super().__init__(manager)
        self._self_call = call
        self._self_dropped = weakref.finalize(self, call.abandon)

    def __enter__(self) -> Any:
        self._self_dropped.detach()
        return self._self_call.resume(self.__wrapped__.__enter__)

    async def __aenter__(self) -> Any:
        self._self_dropped.detach()
        return await self._self_call.call_async(self.__wrapped__.__aenter__, (), {}, started=True)

    def __exit__(self, *error: Any) -> Any:
        return self.__wrapped__.__exit__(*error)

    async def __aexit__(self, *error: Any) -> Any:
        return await self.__wrapped__.__aexit__(*error)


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
