"""Follows other libraries' spans from start to end, and charges the model calls that they report."""

import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span
from opentelemetry.trace import StatusCode, get_current_span

from budget_otel.models import attributes as read
from budget_otel.models.request import ENCLOSING, Request, latest, request_for
from budget_otel.models.spend import Spend
from budget_otel.runs.context import model_accounts
from budget_otel.runs.joining import Joined
from budget_otel.runs.run import Run
from budget_otel.telemetry import guarded, spans

Afterwards = Callable[["Watch"], None] | None

_MAX_RESPONSES = 1_000

watched: dict[int, "Watch"] = {}
#: The layers that have reported each recent response, by run and response id.
_reporters: OrderedDict[tuple[str, str], set[str]] = OrderedDict()


class Watch:
    """A span that is open. It is bound to its run at the start, since it may end under another."""

    def __init__(self, run: Run, span: Span, context: Context, afterwards: Afterwards) -> None:
        self.run, self.accounts = run, model_accounts(run, context)
        #: What else to do when it ends.
        self.afterwards = afterwards
        self.layer = span.instrumentation_scope.name if span.instrumentation_scope else ""
        self.began = span.start_time or time.time_ns()
        #: A live view, which does not keep the span alive.
        self.attributes: Mapping[str, Any] = span.attributes if span.attributes is not None else {}
        self.parent = watched.get(span.parent.span_id) if span.parent else None
        self.request: Request | None = None
        self.encloses_request = False
        span_id = span.get_span_context().span_id
        self._span = weakref.ref(span, lambda _: _dropped(span_id))  # Some instrumentors never end a span.
        if (embedding := read.embeds(self.attributes)) is not None:
            model = read.model_in(self.attributes)
            self.request = request = request_for(
                run, self.accounts, self.layer, model, embedding, enclosing_request(context)
            )
            request.their_span = self._span
            if not request.gated:
                request.so_far = self.so_far
                run._unfinished.add(request)
        elif spans.tool_name(self.attributes):
            spans.last_tool_span.set(span)

    def so_far(self) -> Spend:
        return self._usage(time.time_ns())[0]

    def _usage(self, now: int) -> tuple[Spend, bool, bool]:
        if self.request is not None:
            self.request.learn(read.model_in(self.attributes))
        return read.spend_in(self.attributes, max(0, now - self.began) / 1e9)

    def charge_model(self, ended: int, failed: bool) -> None:
        request = self.request = self.request or self._late_request()
        if request is None:
            return
        request.open_layers -= 1
        spend, has_input, has_output = self._usage(ended)
        if spend.id and self._seen_by_another_layer(spend.id) and not request.gated:
            request.charge(None)
            return
        request.count()
        if self.layer in request.totals:
            pass
        elif has_input and has_output:
            request.charge(spend)
        elif request.gated:
            pass  # The adapter knows more.
        elif failed and not has_input and not _was_cut_off(self.attributes):
            request.charge(None)
        elif has_input or not request.open_layers:
            request.charge(spend, metered=False)

    def _late_request(self) -> Request | None:
        """The request of a span that was not yet marked as a model call when it started."""
        embedding = read.embeds(self.attributes)
        if embedding is None or self.encloses_request:
            return None
        model, request = read.model_in(self.attributes), latest.get()
        if not (
            request is not None
            and request.began >= self.began
            and request.takes(self.run, self.layer, embedding)
            and request.could_be_for(model)
        ):
            request = Request(self.run, model, embedding, self.accounts)
        request.layers.append(self.layer)
        request.open_layers += 1
        return request

    def _seen_by_another_layer(self, response_id: str) -> bool:
        # Some servers reuse ids, so one layer that reports an id twice has seen two requests.
        key = self.run.id, str(response_id)
        layers = _reporters.pop(key, set())
        duplicate = bool(layers) and self.layer not in layers
        _reporters[key] = {*layers, self.layer} if duplicate else {self.layer}
        if len(_reporters) > _MAX_RESPONSES:
            _reporters.popitem(last=False)
        return duplicate


def enclosing_request(context: Context) -> Request | None:
    """The request that a new model call is made within. Its spans learn that they enclose one."""
    found: Request | None = context.get(ENCLOSING)  # type: ignore[assignment]
    watch = watched.get(get_current_span(context).get_span_context().span_id) if watched else None
    while watch is not None:
        watch.encloses_request = True
        if watch.request is not None and (found is None or watch.request.began > found.began):
            found = watch.request
        watch = watch.parent
    return found


def started(span: Span, run: Run, context: Context, afterwards: Afterwards) -> None:
    span_id = span.get_span_context().span_id
    if span_id in watched:  # Two processors are installed.
        watched[span_id].afterwards = watched[span_id].afterwards or afterwards
    else:
        span.set_attributes(run._stamp)
        watched[span_id] = Watch(run, span, context, afterwards)


@guarded
def ended(span: ReadableSpan) -> None:
    if watch := watched.pop(span.context.span_id, None) if span.context else None:
        _charge(watch, span.end_time or time.time_ns(), span.status.status_code is StatusCode.ERROR)


@guarded
def _dropped(span_id: int) -> None:
    if watch := watched.pop(span_id, None):
        watch.afterwards = None
        _charge(watch, time.time_ns(), failed=False)


def _charge(watch: Watch, ended: int, failed: bool) -> None:
    run = watch.run
    if watch.request is None and not watch.afterwards and read.embeds(watch.attributes) is None:
        return

    def charge() -> None:
        if not isinstance(run, Joined) or run.resolve():
            watch.charge_model(ended, failed)
            if watch.afterwards:
                watch.afterwards(watch)

    if isinstance(run, Joined) and run.found is None:
        run._store.soon(charge)
    else:
        charge()


def _was_cut_off(attributes: Mapping[str, Any]) -> bool:
    kind = str(attributes.get("error.type", "")).lower()
    return "timeout" in kind or "cancel" in kind
