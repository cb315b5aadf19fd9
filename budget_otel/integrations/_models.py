"""A model request that a framework makes."""

from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.context import Context

from budget_otel.models import estimate
from budget_otel.models.call import ModelCall
from budget_otel.models.policy import Ask
from budget_otel.models.spend import Spend, number
from budget_otel.values import names
from budget_otel.values.limits import Policy

#: Gives the usage in a framework's response or stream event, or `None`, and any output that it holds.
Read = Callable[[Any], tuple[Spend | None, Any]]

#: What providers call the output cap.
CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")


class HostedRequest(ModelCall):
    def __init__(
        self,
        context: Context,
        layer: str,
        ask: Ask,
        read: Read,
        *,
        mixin: type[Exception] | None = None,
        policies: Sequence[Policy] = (),
        read_error: Callable[[BaseException], Spend | None] | None = None,
    ) -> None:
        super().__init__(context, layer, ask, policies=policies)
        self.read, self.read_error, self.mixin = read, read_error, mixin
        self._spend: Spend | None = None
        self._received = 0

    @property
    def mixins(self) -> tuple[type[Exception] | None, ...]:
        return (self.mixin,)

    def _join(self) -> None:
        super()._join()
        for account in self.accounts:
            if account.policy in self.policies:  # A budget on an agent's model covers all of its tools.
                account.all_tools = True

    def yielded(self, item: Any) -> None:
        spend, output = self.read(item)
        if spend is not None and (spend.input or spend.output):
            self._spend = spend
        elif output:
            self._received += estimate.input_of(output).tokens

    def finish(self, error: BaseException | None, result: Any = None) -> None:
        if self.admitted and self.request.in_flight:
            if result is not None:
                self.yielded(result)
            elif error is not None and self.read_error is not None:
                self._spend = self._spend or self.read_error(error)
            if self._spend is not None:
                self.report(self._spend)
            elif self._received:
                self.report(
                    Spend(self.ask.input.tokens, min(self._received, self.longest_output())), metered=False
                )
        super().finish(error)


def highest_cap(cap: int | None, *extras: Any) -> int | None:
    """A framework merges `extra_body` and its like over a request last, so a cap there may be what counts."""
    caps = [cap, *(number(extra, name) for extra in extras for name in CAPS if name in (extra or ()))]
    return max(filter(None, caps)) if all(caps) else None


def clamped(extra: Any, cap: int | None) -> Any:
    """The same extra fields, with none of their caps above this one."""
    if cap is None or not extra:
        return extra
    return {**extra, **{name: min(number(extra, name) or cap, cap) for name in CAPS if name in extra}}


def offered(tools: Sequence[str]) -> bool:
    """Note the tools that a request offers, so that `per_tool` limits on them are not reported as typos."""
    for tool in tools:
        names.know(tool)
    return bool(tools)
