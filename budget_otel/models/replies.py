"""How each model last replied. A default tier, a deployment or a gateway can make that dearer than asked."""

from typing import NamedTuple

from budget_otel.models import prices
from budget_otel.models.spend import Model, Spend
from budget_otel.values.recent import Recent

#: What a gateway adds beyond this many times the list price is taken for a fee on each request.
_MAX_MARKUP = 3


class Reply(NamedTuple):
    model: Model
    markup: float = 1
    fee: int = 0


_last: Recent[Model, Reply] = Recent(2_000)


def note(asked: Model, spend: Spend) -> None:
    reply = Reply(prices.answered(asked, spend))
    if spend.cost and (listed := prices.listed_cost(asked, spend)) and spend.cost > listed:
        reply = Reply(
            reply.model, min(spend.cost / listed, _MAX_MARKUP), max(0, spend.cost - _MAX_MARKUP * listed)
        )
    _last.put(asked, reply)


def last_to(asked: Model) -> Reply | None:
    return _last.get(asked)
