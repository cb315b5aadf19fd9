"""Spend that is known only afterwards: `record_usage`, and functions wrapped as model calls."""

from typing import Any

from opentelemetry.context import Context, get_current

from budget_otel import gate
from budget_otel.models import estimate, watch
from budget_otel.models.http import Exchange
from budget_otel.models.policy import Ask, WorstCase, needs_hold
from budget_otel.models.prices import MILLION
from budget_otel.models.request import Request, latest
from budget_otel.models.responses import spend_in
from budget_otel.models.spend import Model, Spend
from budget_otel.models.stream import Reader
from budget_otel.runs.activity import Args, Kwargs
from budget_otel.runs.context import model_accounts, run_in
from budget_otel.runs.opening import unscoped
from budget_otel.runs.run import Run
from budget_otel.values import names
from budget_otel.values.tool import Tool
from budget_otel.values.usage import Dollars, count, money

_CARRY_USAGE = ("usage", "message", "response")
_TOKENS_A_CHUNK = 8


def record_usage(
    *,
    model: str | None = None,
    input_tokens: int = 0,
    output_tokens: int = 0,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
    usd: Dollars | None = None,
) -> None:
    """Charge spend that has already happened. This never refuses, and counts no model call.

    `input_tokens` includes the cached ones. Without `usd`, the tokens are priced by `model`.
    """
    spend = Spend(
        count("input_tokens", input_tokens),
        count("output_tokens", output_tokens),
        count("cache_read_tokens", cache_read_tokens),
        count("cache_write_tokens", cache_write_tokens),
    )
    price = None if usd is None else money("usd", usd)
    named = Model() if model is None else Model(names.checked("model", model))
    context = get_current()
    run = run_in(context) or unscoped(context)[0]
    request = Request(run, named, False, model_accounts(run, context))
    if seen := _already_charged(run, named, spend):
        spend, price = Spend(), max(0, (price or 0) - seen.cost)
    enclosing = watch.enclosing_request(context)
    if enclosing is not None and enclosing.run is run and not enclosing.answered:
        request.accounts = enclosing.accounts
        price = 0 if price is None and enclosing.price else price
        enclosing.charge(None)  # The function speaks for its own request.
    if price is not None or model is None:
        request.price = price or 0
    if price:
        gate.settle(run, request.accounts, {"usd": price})
        run._meter.spent(request.key, (), price)
    unpriced = model is None and price is None and any("usd" in each.limits for each in request.accounts)
    request.charge(spend, metered=not unpriced)


def _already_charged(run: Run, model: Model, spend: Spend) -> Request | None:
    """The request whose tokens these are, if a span or an adapter has just charged them."""
    request = latest.get()
    if request is None or request.run is not run or (seen := request.spend) is None or not seen.output:
        return None
    request.spend = None
    inputs = seen.input, seen.input - seen.cache_read - seen.cache_write
    return (
        request
        if request.could_be_for(model) and spend.output == seen.output and spend.input in inputs
        else None
    )


class WrappedModelCall(Exchange):
    """A call of a function with `kind="model"`. Its request is unseen, so it is not held or clamped."""

    def __init__(self, tool: Tool, context: Context, args: Args, kwargs: Kwargs) -> None:
        self.tool = tool
        ask = Ask(Model(), lambda: [args, dict(kwargs)])
        super().__init__(context, f"function {tool.name}", ask, policies=tool.policies)
        self.price = tool.amounts.get("usd", 0)
        self._reader, self._yielded = Reader(events=True), 0

    def _find(self) -> bool:
        self.run = self._find_run(self.tool)
        return True

    def _join(self) -> None:
        super()._join()
        request = self.request
        if request.model == Model():
            request.label = self.tool.name
        if self.price:
            request.price = self.price

    def _worst_case(self) -> WorstCase | None:
        # Any request takes at least a token each way, and a unit of money.
        return (
            WorstCase(1, 0, 0 if self.price else MILLION, 0, output=1) if needs_hold(self.accounts) else None
        )

    def yielded(self, item: Any) -> None:
        if hasattr(item, "model_fields_set") and any(getattr(item, name, None) for name in _CARRY_USAGE):
            self._reader.event(item.model_dump(warnings=False))
        self._yielded += estimate.text_tokens(item) if isinstance(item, str) else _TOKENS_A_CHUNK

    def finish(self, error: BaseException | None, result: Any = None) -> None:
        if self.admitted and self.request.in_flight and (error is None or self._yielded):
            body = result.model_dump(warnings=False) if hasattr(result, "model_fields_set") else result
            streamed, whole = self._reader.spend()
            if isinstance(body, dict) and body.get("object") == "list" and latest.get() is not self.request:
                self.report(None)  # A layer inside has charged these embeddings.
            elif spend := spend_in(body) or (streamed if whole else None):
                self.report(spend)
            elif self.request.answered:
                self.admitted = False  # It returned a stream that an adapter is reading.
            elif hasattr(response := getattr(result, "response", None), "iter_bytes"):
                super().finish(None, response)
                return
            else:
                guess = self.guess(body)
                self.report(
                    Spend(streamed.input if streamed else guess.input, self._yielded or guess.output),
                    metered=False,
                )
        super().finish(error)
