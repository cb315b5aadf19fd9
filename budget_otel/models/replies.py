"""How each model last replied. A default tier, a deployment or a gateway can make that dearer than asked."""

from time import monotonic
from typing import NamedTuple

from budget_otel.models import prices
from budget_otel.models.spend import Model, Spend
from budget_otel.values.recent import Recent

#: What a gateway adds beyond this many times the list price is taken for a fee on each request.
_MAX_MARKUP = 3
#: Seconds for which a dear reply outweighs cheaper ones. A router may choose another model each time.
_MEMORY = 600


class Reply(NamedTuple):
    model: Model
    markup: float
    fee: int
    time: float

    def rate(self) -> float:
        rates = prices.rates(self.model, 0)
        return self.markup * (rates.input + rates.output) if rates else 0


_last: Recent[Model, Reply] = Recent(2_000)


def note(asked: Model, spend: Spend) -> None:
    reply, earlier = Reply(prices.answered(asked, spend), 1, 0, monotonic()), _last.get(asked)
    if spend.cost and (listed := prices.listed_cost(asked, spend)) and spend.cost > listed:
        reply = reply._replace(
            markup=min(spend.cost / listed, _MAX_MARKUP), fee=max(0, spend.cost - _MAX_MARKUP * listed)
        )
    if (
        earlier is None
        or earlier[:2] == reply[:2]
        or reply.time > earlier.time + _MEMORY
        or reply.rate() >= earlier.rate()
    ):
        _last.put(asked, reply)


def last_to(asked: Model) -> Reply | None:
    return _last.get(asked)
