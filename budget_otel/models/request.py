"""One request to a model, counted and charged once however many layers see it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache

from opentelemetry.context import create_key
from opentelemetry.trace import Span

from budget_otel import gate
from budget_otel.models import prices
from budget_otel.models.spend import UNKNOWN, Model, Spend
from budget_otel.runs.run import Run
from budget_otel.stores.account import Account, Hold
from budget_otel.telemetry import spans
from budget_otel.values import names
from budget_otel.values.usage import Amounts, plain

#: The context key of the request that an adapter or a wrapper is in the middle of.
ENCLOSING = create_key("budget_otel.request")
#: The request that last began in this task or thread. Some instrumentors' spans enclose nothing.
latest: ContextVar["Request | None"] = ContextVar("budget_otel.latest_request", default=None)

_log = logging.getLogger("budget_otel")


class Request:
    """Its layers are the adapters, wrappers and spans around it. The first to know its usage charges it."""

    def __init__(self, run: Run, model: Model, embedding: bool, accounts: Sequence[Account]) -> None:
        self.run = run
        self.model = model
        self.embedding = embedding
        self._accounts = accounts
        self.began = time.time_ns()
        #: Outermost first.
        self.layers: list[str] = []
        #: The outer layers that went on to enclose other requests too, and so report totals.
        self.totals: list[str] = []
        self.open_layers = 0
        #: Whether an adapter or a wrapper admits it, so that no span has to count it.
        self.gated = False
        #: The accounts that have been charged for it as a call.
        self.counted_in: Sequence[Account] = ()
        self.answered = False
        self.done = False
        self.metered = True
        #: Whether an attempt has been admitted and not yet charged.
        self.in_flight = False
        #: The span that an adapter opened for it, and a weak reference to another library's.
        self.own_span: Span | None = None
        self.their_span: Callable[[], Span | None] = lambda: None
        #: The name that it is counted under, where a wrapper counts it before the model is known.
        self.label: str | None = None
        #: The layer that decided whether it is the last request, and the decision.
        self.decider: str | None = None
        self.last = False
        self.cap: int | None = None
        #: Set where a wrapper gave it a fixed price, which stands in for the price of its tokens.
        self.price: int | None = None
        self.hold_id = os.urandom(8).hex()
        self.held: Amounts = {}
        #: What it was charged, until `record_usage` reports the same again.
        self.spend: Spend | None = None
        self.cost = 0
        #: What is known so far, for when the run closes first.
        self.so_far: Callable[[], Spend] | None = None
        self._posted: Amounts = {}
        self._lock = threading.RLock()

    @property
    def accounts(self) -> Sequence[Account]:
        return self._accounts or self.run._accounts  # A joined run learns its accounts late.

    @accounts.setter
    def accounts(self, accounts: Sequence[Account]) -> None:
        self._accounts = accounts

    @property
    def key(self) -> tuple[str, str]:
        return "model", self.label or names.tidy(self.model.name)

    def learn(self, model: Model) -> None:
        """Take a layer's word for the model, unless an adapter that saw the request has spoken."""
        if model.name != UNKNOWN and not (self.gated and self.model.name != UNKNOWN):
            self.model = model

    def takes(self, run: Run, layer: str, embedding: bool) -> bool:
        return self.run is run and layer not in self.layers and self.embedding == embedding

    def could_be_for(self, model: Model) -> bool:
        mine, theirs = self.model.name, model.name
        return mine in theirs or theirs in mine or UNKNOWN in (mine, theirs)

    def count(self) -> None:
        """Count a call that no gate saw."""
        with self._lock:
            if not self.counted_in and not self.gated:
                self.counted_in = self.accounts
                if not self.embedding:
                    gate.settle(self.run, self.accounts, {"model_calls": 1})
                self.run._meter.charged(self.key)

    def charge(self, spend: Spend | None, *, metered: bool = True, retryable: bool = False) -> None:
        """Charge the usage, if any, and release the hold."""
        with self._lock:
            if self.done:
                return
            self.done, self.in_flight, self.so_far = not retryable, False, None
            self.run._unfinished.discard(self)
            amounts = self._post(spend or Spend(), metered, keep_hold=False)
            self._posted = {}
        if spend is None:
            return
        self.spend, self.cost = spend, amounts["usd"]
        if self.cap is not None and (spend.truncated or (metered and spend.output >= self.cap)):
            gate.cut_short(self.run)
        fresh = spend.input - spend.cache_read - spend.cache_write
        model = self.model.name if self.model.name != UNKNOWN else spend.model or self.key[1]
        tokens = fresh, spend.output, spend.cache_read, spend.cache_write
        self.run._meter.spent(("model", names.tidy(model)), tokens, amounts["usd"])
        cost = {"budget.cost.usd": plain("usd", amounts["usd"] + (self.price or 0))}
        spans.annotate(self.their_span(), cost)
        if self.own_span is not None:
            usage = {
                "gen_ai.usage.input_tokens": spend.input,
                "gen_ai.usage.output_tokens": spend.output,
                "gen_ai.usage.cache_read.input_tokens": spend.cache_read,
                "gen_ai.usage.cache_write.input_tokens": spend.cache_write,
            }
            spans.annotate(self.own_span, usage | cost)

    def run_closed(self) -> None:
        """Charge what is known so far. The rest of the hold stays, since the reply may still be coming."""
        with self._lock:
            if not self.done and self.so_far is not None:
                spend = self.so_far()
                self.count()
                posted = self._post(spend, metered=False, keep_hold=True)
                if self.done:  # The garbage collector charged it in full just now, on this thread.
                    self.held, undone = {}, {name: -n for name, n in posted.items()}
                    gate.settle(self.run, self.accounts, undone, Hold(self.hold_id, {}, {}))
                else:
                    self._posted = posted

    def _post(self, spend: Spend, metered: bool, keep_hold: bool) -> Amounts:
        tokens = spend.input + spend.output
        cost = 0 if self.price is not None or not (tokens or spend.extras) else prices.cost(self.model, spend)
        if cost is None and any("usd" in account.limits for account in self.accounts):
            cost, metered = prices.ASSUMED.cost(spend), False
            _report_unpriced(self.key[1])
        amounts = {
            "input_tokens": spend.input,
            "output_tokens": spend.output,
            "tokens": tokens,
            "usd": cost or 0,
        }
        due = {name: n - self._posted.get(name, 0) for name, n in amounts.items()}
        held = self.held
        self.held = {name: max(0, n - due[name]) for name, n in held.items()} if keep_hold else {}
        if held or any(due.values()):
            gate.settle(self.run, self.accounts, due, Hold(self.hold_id, self.held, {}) if held else None)
        if self.metered and not metered:
            self.metered = False
            self.run._meter.unmetered()
        return amounts


def request_for(
    run: Run,
    accounts: Sequence[Account],
    layer: str,
    model: Model,
    embedding: bool,
    enclosing: Request | None,
) -> Request:
    """The request that a layer which is starting belongs to."""
    last = latest.get()
    for request in (last, enclosing):
        if (
            request is not None
            and request.open_layers
            and not (request.done or request.answered)
            and request.takes(run, layer, embedding)
            and (request is enclosing or request.could_be_for(model))
        ):
            break
    else:
        request = Request(run, model, embedding, accounts)
        if enclosing is not None and enclosing.run is run:
            request.accounts = tuple(dict.fromkeys((*enclosing.accounts, *accounts)))
        if enclosing is not None and not embedding and not enclosing.answered:
            layers = enclosing.layers
            enclosing.totals = layers[: layers.index(layer)] if layer in layers else layers[:]
            if enclosing.open_layers <= len(enclosing.totals):
                enclosing.charge(None)
    request.learn(model)
    request.layers.append(layer)
    request.open_layers += 1
    latest.set(request)
    return request


@lru_cache(maxsize=256)
def _report_unpriced(model: str) -> None:
    _log.warning(
        "No price is known for the model %r, so it is charged at a high assumed one. Use setup(prices=...).",
        model,
    )
