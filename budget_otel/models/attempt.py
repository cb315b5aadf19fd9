"""One attempt at a model request: admit and hold it, say how it must change, and settle it."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import NoReturn

from opentelemetry.context import Context, set_value
from opentelemetry.trace import Span, set_span_in_context

from budget_otel import gate
from budget_otel.call import Call
from budget_otel.models import attributes, estimate, holder, last_answer, receipts, replies, watch
from budget_otel.models.ask import Ask, Grant
from budget_otel.models.charge import Charge
from budget_otel.models.holder import Holder
from budget_otel.models.request import OFFER, Request, adapter_in, offer_in
from budget_otel.models.spend import UNKNOWN, Spend
from budget_otel.models.worst_case import WorstCase
from budget_otel.runs import loops, settings
from budget_otel.runs.context import model_accounts
from budget_otel.runs.state import RunState
from budget_otel.stores.account import Denial, refuses
from budget_otel.telemetry import metrics, spans
from budget_otel.values import names
from budget_otel.values.refusals import BudgetExceeded, Mistake
from budget_otel.values.usage import plain

_NEVER_SENT = {
    "BudgetExceeded",
    "ClientConnectorError",
    "ConnectError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "ConnectionTimeoutError",
    "EndpointConnectionError",
    "LocalProtocolError",
    "NewConnectionError",
    "PoolTimeout",
    "ProxyError",
    "UnsupportedProtocol",
}


def outside_any_run() -> None:
    """Called for a request that would spend, but has no run to answer to."""
    if settings.active.require_run:
        raise Mistake(
            'A model was called outside any run. Open one around the work: `with Budget("request").run():`'
        )
    metrics.add(metrics.active.families.unscoped)


class Attempt(Call):
    """After `start`, `grant` says how to change the request. Before `finish`, `report` gives its usage."""

    def __init__(
        self,
        run: RunState,
        context: Context,
        ask: Ask,
        *,
        retried: Request | None = None,
        mixins: Sequence[type[Exception]] = (),
        name: str | None = None,
        price: int = 0,
    ) -> None:
        """Make it in the caller's own task or thread. A `price` stands in for the price of its tokens."""
        self.span = self.refusal = None
        self.own_span, self.own_run = True, False
        self.run, self.context, self.ask = run, context, ask
        self.accounts = model_accounts(run, context)
        offer = None if retried else offer_in(context)
        if offer is not None and ask.embedding:
            offer.embedded, offer = True, None
        self.request = retried or (offer and offer.claim()) or Request(name or names.tidy(ask.model.name))
        self.charge = Charge(run, self.accounts, ask.model, paid=bool(price or self.request.price))
        self.grant, self.admitted = Grant(), False
        self._price, self._retries = price, retried is not None
        self._mixins = *mixins, adapter_in(context).mixin
        self._holder = Holder(self.charge, ask)
        self._their_span = watch.claim_spans(context, ask.model, ask.embedding)

    @property
    def key(self) -> tuple[str, str]:
        return "model", self.request.name

    @property
    def mixins(self) -> tuple[type[Exception] | None, ...]:
        return self._mixins

    def start(self) -> None:
        for pause in self._admit(may_wait=gate.may_wait()):
            time.sleep(pause)

    async def start_async(self) -> None:
        step = partial(next, self._admit(may_wait=True), None)
        while (pause := await gate.off_loop(self.run.store, step)) is not None:
            await loops.sleep(pause)

    def _admit(self, may_wait: bool) -> Iterator[float]:
        """Admit the request or raise. It yields each pause that it needs while other holds are in the way."""
        request, counted = self.request, self.request.counted_in
        amounts = {"usd": self._price} if self._price else {}
        if counted is None and not self.ask.embedding:
            amounts["model_calls"] = 1
        # A layer that has counted this request knew nothing of the budgets that were opened inside it.
        new = [] if counted is None else [each for each in self.accounts if each not in counted]
        if new and refuses(denials := gate.admit(self.run, new, {"model_calls": 1})):
            self._raise_refusal(denials)
        wait_until = min(monotonic() + holder.MAX_WAIT, self.deadline() or inf) if may_wait else 0
        denials, worst, standard_tier = yield from self._hold(amounts, wait_until)
        if refuses(denials):
            self._raise_refusal(denials)
        self.admitted, self.started = True, monotonic()
        request.counted_in, request.price = self.accounts, request.price + self._price
        if counted is None:
            self.run.meter.charged(self.key)
        if self._price:
            self.run.meter.spent(self.key, (), self._price)
        self._grant(worst, standard_tier)
        if denials:
            self._refuse(denials)

    def _hold(
        self, amounts: dict[str, int], wait_until: float
    ) -> Generator[float, None, tuple[Sequence[Denial], WorstCase | None, bool]]:
        """Hold a tier that no reply has shown at the dearest. Failing that, ask for the standard one."""
        unknown_tier = self.ask.open_tier and replies.last_to(self.ask.model) is None
        worst_case = partial(WorstCase.of, self.ask, self.accounts, paid=self.charge.paid)
        worst = worst_case(any_tier=unknown_tier)
        denials = yield from self._holder.take(amounts, worst, wait_until)
        if not (unknown_tier and refuses(denials) and denials[0].counter == "usd"):
            return denials, worst, False
        worst = worst_case(any_tier=False)
        return (yield from self._holder.take(amounts, worst, wait_until)), worst, True

    def _grant(self, worst: WorstCase | None, standard_tier: bool) -> None:
        request, ask = self.request, self.ask
        if ask.has_tools and request.last is None:
            request.last = last_answer.is_due(self.run, self.accounts, worst, self._holder.useful)
        enforcing = [account for account in self.accounts if not account.shadow]
        self.grant = grant = Grant(
            cap=self._holder.clamp,
            tools_off=bool(request.last and ask.may_call_tools),
            one_tool_at_a_time=ask.has_tools and not all(each.policy.parallel_tools for each in enforcing),
            standard_tier=standard_tier,
            held=worst is not None and worst.bounds_output(enforcing),
            enforced=bool(enforcing),
        )
        marks = {"budget.output_cap": grant.cap, "budget.last_answer": grant.tools_off}
        # A retry's span is not another call.
        self._trace({name: v for name, v in marks.items() if v}, None if self._retries else "charged")
        if grant.tools_off:
            gate.cut_short(self.run)
            spans.exemplar(self.span)  # The run is cut short, so its trace is worth keeping too.
        self.context = set_value(OFFER, None, self.context)

    def _raise_refusal(self, denials: Sequence[Denial]) -> NoReturn:
        self._trace({}, "refused")
        self.run.meter.refused_call(self.key)
        raise self._refuse(denials)

    def _trace(self, marks: dict[str, object], outcome: str | None) -> None:
        """Write on the span that another layer has open for this request, or else on a new one."""
        if outcome:
            marks["budget.outcome"] = outcome
        shared: Span | None = next(
            (span for span in (self.request.span, self._their_span) if span and span.is_recording()), None
        )
        if shared is not None:
            self.span, self.own_span = shared, False
            if shared is self.request.span and self.ask.model.name != UNKNOWN:
                marks |= attributes.of_request(self.ask, self.ask.model.name)
            spans.annotate(shared, marks)
        elif self.run.tracer is not None:
            marks |= attributes.of_request(self.ask, self.request.name) | self.run.stamp
            name = f"{self.ask.operation} {self.request.name}"
            self.span = spans.start(self.run.tracer, name, self.context, marks, client=True)
            self.own_span = True
            if self.span is not None:
                self.context = set_span_in_context(self.span, self.context)

    def check_time(self, error: BaseException | None = None) -> None:
        """If a request fails once the time is up, the deadline is the reason."""
        deadline = None if isinstance(error, BudgetExceeded) else self.deadline()
        if deadline is not None and monotonic() >= deadline - 0.002:  # Timers can fire a tick early.
            raise self.expired() from None  # With a timeout as its cause, an SDK would retry it.

    def expired(self) -> Exception:
        if not self.own_span and self.span is not None and not self.span.is_recording():
            self._trace({}, None)  # The SDK ended its span when the connection closed.
        return super().expired()

    def longest_output(self) -> int:
        return (self.grant.cap or self.ask.reply_bounds()[0]) * self.ask.replies

    def filled_in(self, spend: Spend | None, final: bool, received: Callable[[], int]) -> tuple[Spend, bool]:
        """The usage that was reported, with a high estimate for what was not; and whether it needed none."""
        ask, spend = self.ask, spend or Spend()
        has_output = ask.embedding or (final and (spend.output > 0 or (spend.silent and not received())))
        if spend.input and has_output:
            return spend, True
        output = spend.output
        if not has_output:
            guess = estimate.output_of(received(), monotonic() - self.started, ask.reasons)
            output = max(output, min(guess, self.longest_output()))
        return replace(spend, input=spend.input or ask.input.tokens, output=output, steps=()), False

    def report(self, spend: Spend | None, *, metered: bool = True) -> None:
        """Charge the usage, or with `None` nothing, and release the hold. Only the first report counts."""
        cost = self.charge.settle(spend, metered=metered, label=self.request.name)
        if cost is None:
            return
        ask, cap = self.ask, self.grant.cap
        receipts.keep(self.run, receipts.GATE, ask.model, spend or Spend(), cost)
        if spend is None:
            return
        if spend.id:
            size = next((step for step in reversed(spend.steps) if step.model is None), spend)
            estimate.remember(spend.id, estimate.Thread(size.input + size.output, ask.has_tools))
        if metered and not self.grant.standard_tier:
            replies.note(ask.model, spend)
        if cap is not None and (spend.truncated or (metered and spend.output >= cap * ask.replies)):
            gate.cut_short(self.run)
        if self.span is not None:
            usage = attributes.of_reply(spend) if self.own_span or self.span is self.request.span else {}
            spans.annotate(self.span, usage | {"budget.cost.usd": plain("usd", cost + self.request.price)})

    def finish(self, error: BaseException | None, result: object = None) -> None:
        if self.admitted:
            if self.charge.is_open:
                timed_out = self.refusal is not None and not self.refusal.shadow
                spent = error is None or timed_out or _may_have_spent(error)
                self.report(self.filled_in(None, False, int)[0] if spent else None, metered=not spent)
            self.run.meter.timed(self.key, monotonic() - self.started)
        else:
            self.report(None)  # It may have been cancelled just as it got its hold.
        self._close(error)

    def hand_over(self, error: BaseException | None) -> None:
        """Finish an attempt whose request an inner one has claimed, and so has charged and timed."""
        self._close(error)


def _may_have_spent(error: BaseException | None) -> bool:
    """False if the provider rejected the request, or never got it."""
    for _ in range(10):
        if error is None:
            break
        if status_of(error) >= 400 or not _NEVER_SENT.isdisjoint(
            kind.__name__ for kind in type(error).__mro__
        ):
            return False
        # urllib3 and requests keep the first error as `reason`, and as their first argument.
        inner = error.__cause__, getattr(error, "reason", None), *error.args[:1]
        error = next((each for each in inner if isinstance(each, BaseException)), None)
    return True


def status_of(error: BaseException) -> int:
    """The HTTP status, wherever an SDK or an HTTP library keeps it."""
    response = getattr(error, "response", None)
    found = (
        *(getattr(error, name, None) for name in ("status_code", "status", "code")),
        getattr(response, "status_code", None),
        response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,
    )
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), 0)
