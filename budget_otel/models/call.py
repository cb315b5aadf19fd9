"""A model request on its way through an adapter: hold, clamp, send, settle."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NoReturn, TypeVar

from opentelemetry.context import Context, set_value
from opentelemetry.trace import set_span_in_context

from budget_otel import gate
from budget_otel.call import Call
from budget_otel.models import estimate, holding, policy, watch
from budget_otel.models.holding import Holder
from budget_otel.models.policy import Ask, Grant, WorstCase, needs_hold
from budget_otel.models.request import ENCLOSING, Request, latest, request_for
from budget_otel.models.spend import UNKNOWN, Spend
from budget_otel.runs import settings
from budget_otel.runs.context import look_up, model_accounts, run_in, without_run_id
from budget_otel.runs.run import RUN
from budget_otel.stores.account import Denial, refuses
from budget_otel.stores.waiting import in_thread, on_event_loop
from budget_otel.telemetry import metrics, spans
from budget_otel.values.limits import Policy
from budget_otel.values.refusals import BudgetExceeded

T = TypeVar("T")

_NEVER_SENT = {"BudgetExceeded", "ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol"}


def outside_any_run() -> None:
    """Called for a request that would spend, but has no run to answer to."""
    if settings.active.require_run:
        raise RuntimeError(
            'A model was called outside any run. Open one around the work: `with Budget("request").run():`'
        )
    metrics.add(metrics.active.families.unscoped)


class ModelCall(Call):
    """After `start`, `grant` says how to change the request. Before `finish`, `report` gives its usage."""

    request: Request
    #: A fixed price, which only a wrapper has.
    price = 0

    def __init__(
        self, context: Context, layer: str, ask: Ask, *, retry: bool = False, policies: Sequence[Policy] = ()
    ) -> None:
        self.span = self.refusal = None
        self.own_span, self.own_run = True, False
        self.context, self.layer, self.ask, self.retry, self.policies = context, layer, ask, retry, policies
        self.accounts, self.grant = (), Grant()
        self.joined = self.admitted = False

    @property
    def key(self) -> tuple[str, str]:
        return self.request.key

    def send(self, function: Callable[[], T]) -> T:
        """Make the request. If it fails once the time is up, the deadline is the reason."""

        def attempt() -> T:
            try:
                return function()
            except Exception as error:
                self.check_time(error)
                raise

        return self.call(attempt, (), {})

    async def send_async(self, function: Callable[[], Awaitable[T]]) -> T:
        async def attempt() -> T:
            try:
                return await function()
            except Exception as error:
                self.check_time(error)
                raise

        return await self.call_async(attempt, (), {})

    def check_time(self, error: Exception) -> None:
        deadline = None if isinstance(error, BudgetExceeded) else self.deadline()
        if deadline is not None and monotonic() >= deadline - 0.002:  # Timers can fire a tick early.
            raise self.expired() from None  # With a timeout as its cause, an SDK would retry it.

    def start(self) -> None:
        if self._find():
            self._join()
            for pause in self._admit(may_wait=not on_event_loop()):
                time.sleep(pause)

    async def start_async(self) -> None:
        await look_up(self.context)
        if self._find():
            self._join()
            step = partial(next, self._admit(may_wait=True), None)
            while (pause := await in_thread(step) if self.run._store.blocking else step()) is not None:
                await asyncio.sleep(pause)

    def _find(self) -> bool:
        """Find the run. Without one, the request goes ahead untouched."""
        if (run := run_in(self.context)) is None:
            outside_any_run()
            return False
        self.run, self.context = run, set_value(RUN, run, without_run_id(self.context))
        return True

    def _join(self) -> None:
        request = latest.get() if self.retry else None
        enclosing = watch.enclosing_request(self.context)
        if request is None or request.done or request.run is not self.run or self.layer not in request.layers:
            accounts = model_accounts(self.run, self.context)
            request = request_for(
                self.run, accounts, self.layer, self.ask.model, self.ask.embedding, enclosing
            )
        else:
            request.open_layers += 1
        self.request, self.joined = request, True
        if self.policies:
            own = [each for each in self.run._accounts_with(self.policies) if each not in request.accounts]
            request.accounts = *request.accounts, *own
        self.accounts = request.accounts
        self._holder = Holder(request, enclosing, self.ask)
        request.gated, request.so_far = True, None
        self.run._unfinished.discard(request)
        if self.ask.model.name != UNKNOWN:
            request.model = self.ask.model

    def _worst_case(self) -> WorstCase | None:
        return WorstCase.of(self.ask, self.accounts) if needs_hold(self.accounts) else None

    def _admit(self, may_wait: bool) -> Iterator[float]:
        """Admit the request or raise. It yields each pause that it needs while other holds are in the way."""
        request, accounts = self.request, self.accounts
        amounts = {} if request.counted_in or self.ask.embedding else {"model_calls": 1}
        if self.price:
            amounts["usd"] = self.price
        if request.counted_in and (new := [each for each in accounts if each not in request.counted_in]):
            # An outer layer has admitted this request, but knew nothing of this one's own budgets.
            if (denials := gate.admit(self.run, new, {"model_calls": 1})) and refuses(denials):
                self._raise_refusal(denials)
            request.counted_in = accounts
        worst = self._worst_case()
        wait_until = min(monotonic() + holding.MAX_WAIT, self.deadline() or inf) if may_wait else 0
        denials = yield from self._holder.take(amounts, worst, wait_until)
        if refuses(denials):
            self._raise_refusal(denials)
        self.admitted = request.in_flight = True
        if not request.counted_in:
            request.counted_in = accounts
            self.run._meter.charged(request.key, self.price)
        self._let_through(denials, worst)

    def _raise_refusal(self, denials: Sequence[Denial]) -> NoReturn:
        self._trace({}, "refused")
        self.run._meter.refused_call(self.request.key)
        raise self._refuse(denials)

    def _let_through(self, denials: Sequence[Denial], worst: WorstCase | None) -> None:
        request, ask, cap, useful = self.request, self.ask, self._holder.clamp, self._holder.useful
        self.started = monotonic()
        # The outermost adapter decides, since it alone knows which tools carry a structured answer.
        if ask.has_tools and request.decider is None:
            request.decider, request.last = self.layer, policy.is_last(self.run, self.accounts, worst, useful)
        tools_off = request.last and request.decider == self.layer and ask.may_call_tools
        if tools_off:
            gate.cut_short(self.run)
        request.cap = cap or request.cap
        serial = ask.has_tools and any(not (a.policy.parallel_tools or a.shadow) for a in self.accounts)
        deadline = self.deadline()
        self.grant = Grant(
            cap, tools_off, serial, None if deadline is None else max(deadline - monotonic(), 0.001)
        )
        marks = {"budget.output_cap": cap, "budget.last_answer": tools_off}
        self._trace({name: value for name, value in marks.items() if value}, "charged")
        if denials:
            self._refuse(denials)
        elif tools_off:
            spans.exemplar(self.span)  # The run is cut short, so its trace is worth keeping too.
        self.context = set_value(ENCLOSING, request, self.context)

    def _trace(self, attributes: dict[str, Any], outcome: str | None) -> None:
        run, request = self.run, self.request
        if outcome == "refused" or (outcome and not self.retry):  # A retry's span is not another call.
            attributes["budget.outcome"] = outcome
        shared = next(
            (span for span in (request.own_span, request.their_span()) if span and span.is_recording()), None
        )
        if shared is not None:
            self.span, self.own_span = shared, False
            spans.annotate(shared, attributes)
        elif run._tracer is not None:
            operation, name = "embeddings" if self.ask.embedding else "chat", request.key[1]
            attributes |= {"gen_ai.operation.name": operation, "gen_ai.request.model": name, **run._stamp}
            self.span = request.own_span = spans.start(
                run._tracer, f"{operation} {name}", self.context, attributes
            )
            if self.span is not None:
                self.context = set_span_in_context(self.span, self.context)

    def expired(self) -> Exception:
        if not self.own_span and self.span is not None and not self.span.is_recording():
            self.own_span = True  # The SDK ended its span when the connection closed.
            self._trace({}, None)
        return super().expired()

    def report(self, spend: Spend | None, *, metered: bool = True, retryable: bool = False) -> None:
        """Charge the request's usage, unless a layer inside this one has."""
        if spend is not None and spend.id:
            estimate.remember(spend.id, estimate.Thread(spend.input + spend.output, self.ask.has_tools))
        if self.layer in self.request.totals:
            spend, metered = None, True
        self.request.charge(spend, metered=metered, retryable=retryable)

    def guess(self, received: object = None) -> Spend:
        """A high estimate of the usage: from the output that arrived, or else from the time that passed."""
        output = estimate.input_of(received).tokens or estimate.output_after(monotonic() - self.started)
        return Spend(self.ask.input.tokens, min(output, self.longest_output()))

    def longest_output(self) -> int:
        return (self.grant.cap or policy.reply_bounds(self.ask)[0]) * self.ask.replies

    def finish(self, error: BaseException | None, result: object = None) -> None:
        if self.joined:
            self.close(error)

    def close(self, error: BaseException | None) -> None:
        request = self.request
        request.open_layers -= 1
        if self.admitted:
            if request.in_flight:
                timed_out = self.refusal is not None and not self.refusal.shadow
                unknown = error is None or timed_out or _may_have_spent(error)
                self.report(
                    self.guess() if unknown else None, metered=not unknown, retryable=error is not None
                )
            self.run._meter.timed(request.key, monotonic() - self.started)
        self._close(error)


def _may_have_spent(error: BaseException | None) -> bool:
    """False if the provider rejected the request, or never got it."""
    for _ in range(10):
        if error is None:
            break
        status = getattr(error, "status_code", None)
        if (isinstance(status, int) and status >= 400) or not _NEVER_SENT.isdisjoint(
            kind.__name__ for kind in type(error).__mro__
        ):
            return False
        error = error.__cause__
    return True
