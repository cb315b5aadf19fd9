"""A model request as an HTTP exchange. The Anthropic and OpenAI adapters share this."""

from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from opentelemetry.context import Context

from budget_otel.models.call import ModelCall
from budget_otel.models.policy import HELD
from budget_otel.models.spend import Spend
from budget_otel.models.stream import Reader
from budget_otel.models.tee import Tee
from budget_otel.runs.context import model_accounts
from budget_otel.runs.run import Run

T = TypeVar("T")

_PHASES = ("connect", "read", "write", "pool")


def unmeterable(run: Run, context: Context, path: str, spends_tokens: bool) -> None:
    """Called for a request that costs money, but whose cost no response will tell."""
    bounded = (*HELD, "model_calls") if spends_tokens else ("usd",)
    for account in model_accounts(run, context):
        if not account.shadow and any(counter in account.limits for counter in bounded):
            raise RuntimeError(
                f"{path} cannot be metered, so the limits of {account.policy.name!r} could not hold. Call it "
                "with a client that is not budgeted, in a tool with a fixed price: @traced_budget(usd=...)."
            )
    run._meter.unmetered()


def with_budgeted_copies(client: T, budgeted: Callable[[T], T]) -> T:
    """A copy may get another HTTP client, timeout or middleware, so each is budgeted afresh."""
    source: Any = client

    def copy(**options: Any) -> T:
        return budgeted(type(source).copy(source, **options))

    vars(client).update(copy=copy, with_options=copy)
    return client


def shortened(timeouts: dict[str, float | None], left: float) -> dict[str, float]:
    return {phase: min(timeouts.get(phase) or left, left) for phase in _PHASES}


class Exchange(ModelCall):
    """Its work returns an httpx response, or an object with one as `http_response`."""

    hide_usage = False
    #: Whether the reply is fetched later, by a request that cannot be tied to this one.
    detached = False

    def finish(self, error: BaseException | None, result: Any = None) -> None:
        response = getattr(result, "http_response", result)
        if response is None:
            super().finish(error)
        elif not response.is_success:
            self._hurry_retry(response.headers)
            self.report(None, retryable=True)
            self.close(ErrorStatus())
        else:
            self.request.answered = True
            events = self.ask.streams or "event-stream" in response.headers.get("content-type", "")
            self._reader = Reader(events, self.hide_usage)
            if response.is_stream_consumed:
                self._reader.feed(response.content)
                self._reader.end()
                self._end(None)
            else:
                self.request.so_far = self._so_far
                self.run._unfinished.add(self.request)
                Tee(self, self._reader, self._end).attach(response)

    def _hurry_retry(self, headers: Any) -> None:
        """The SDK sleeps before it retries, for as long as the provider asks or up to 8 s."""
        if (deadline := self.deadline()) is not None:
            left = max(deadline - monotonic(), 0.001)
            try:
                asked = float(headers.get("retry-after-ms", 0)) / 1000 or float(headers.get("retry-after", 0))
            except ValueError:
                asked = left
            if asked >= left or (not asked and left < 8):
                headers["retry-after-ms"] = f"{min(asked or 1, left) * 1000 + 1:.0f}"

    def _so_far(self) -> Spend:
        spend = self._reader.guess(self.ask.input.tokens)
        if self.detached:
            spend.output = self.longest_output()
        elif self._reader.events:
            spend.output = min(spend.output, self.longest_output())
        elif not spend.output:  # The whole reply was written, but nobody read it.
            spend.output = self.guess().output
        return spend

    def _end(self, error: BaseException | None) -> None:
        spend, whole = self._reader.spend()
        self.report(spend if whole else self._so_far(), metered=whole)
        self.close(error)


class ErrorStatus(Exception):
    """The provider answered with an error status."""
