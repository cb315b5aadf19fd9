"""What tokens cost. genai-prices has the table, and is slow to load, so it is imported late."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from budget_otel.models.spend import Model, Spend
from budget_otel.runs import settings
from budget_otel.values import names
from budget_otel.values.usage import money

MILLION = 10**6
_FIELDS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


class Rates(NamedTuple):
    """Units of money for a million tokens, and for a million requests."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    request: int = 0

    def cost(self, spend: Spend) -> int:
        fresh = spend.input - spend.cache_read - spend.cache_write
        cached = spend.cache_read * self.cache_read + spend.cache_write * self.cache_write
        return -(-(fresh * self.input + cached + spend.output * self.output + self.request) // MILLION)


def checked(prices: object) -> dict[str, Rates]:
    """The rates in `setup(prices=...)`."""
    example = '{"my-model": {"input_mtok": 3, "output_mtok": 15}}'
    if not isinstance(prices, Mapping) or not all(isinstance(price, Mapping) for price in prices.values()):
        raise TypeError(f"prices must map model names to dollars for a million tokens, as in {example}")
    rates = {}
    for model, price in prices.items():
        if not set(_FIELDS[:2]) <= set(price) <= set(_FIELDS):
            raise ValueError(f"prices[{model!r}] needs the first two of {_FIELDS}, and takes no others")
        given = [
            money(f"prices[{model!r}][{name!r}]", price.get(name, price[_FIELDS[0]])) for name in _FIELDS
        ]
        rates[names.checked("a model's name in prices", model)] = Rates._make([*given, given[-1], 0])
    return rates


#: Stands in for a price that is unknown when the money has already been spent. Few models cost more.
ASSUMED = checked({"assumed": {"input_mtok": 15, "output_mtok": 75}})["assumed"]


def rates(model: Model, input_tokens: int) -> Rates | None:
    """The rates for a request of this size, or `None` for a model with no known price."""
    if model.name in settings.active.prices:
        return Rates(*settings.active.prices[model.name])
    listed = _listed(model, time.time() // 60)
    return next((rates for start, rates in listed[1] if input_tokens > start), None) if listed else None


def cost(model: Model, spend: Spend) -> int | None:
    """What a request cost, by the model that answered, unless the one asked for has the user's own price."""
    answered = model._replace(name=spend.model or model.name, variant=spend.variant or model.variant)
    for each in (model,) if model.name in settings.active.prices else (answered, model):
        if found := rates(each, spend.input):
            if spend.extras and each.name not in settings.active.prices:
                with suppress(ValueError):  # The provider's counts contradict each other.
                    return _itemised(each, spend)
            return found.cost(spend)
    return None


def warm() -> None:
    """Load the table now, so that no request waits for it."""
    rates(Model("gpt-5"), 0)


def _itemised(model: Model, spend: Spend) -> int:
    from genai_prices import Usage

    listed = _listed(model, time.time() // 60)
    assert listed is not None
    cached = {"cache_read_tokens": spend.cache_read, "cache_write_tokens": spend.cache_write}
    counts = {name: n for name, n in {**cached, **spend.extras}.items() if n}
    price = listed[0].calc_price(Usage(input_tokens=spend.input, output_tokens=spend.output, **counts))
    return money("a request's price", price["total_price"])


@lru_cache(maxsize=512)
def _listed(model: Model, _minute: float) -> tuple[Any, list[tuple[int, Rates]]] | None:
    """The table's entry and its tiers, highest first. Rates cost a hundredth of a call into the table."""
    from genai_prices import Usage, calc_price

    prefix, _, bare = model.name.partition("/")
    for name, source in (
        (model.name, {"provider_api_url": model.url}),
        (model.name, {"provider_id": model.provider}),
        (model.name, {"provider_id": None}),
        (model.name if "anthropic." in model.name else "", {"provider_id": "aws"}),
        (bare, {"provider_id": prefix}),
    ):
        if not name or source == {"provider_api_url": None}:
            continue
        with suppress(LookupError):
            price = calc_price(Usage(), name, price_context=dict(model.variant), **source).model_price
            starts = {tier.start for value in vars(price).values() for tier in getattr(value, "tiers", ())}
            return price, [(start, _tier(price, start)) for start in sorted({-1, *starts}, reverse=True)]
    return None


def _tier(price: Any, start: int) -> Rates:
    def rate(name: str, default: int = 0) -> int:
        value = getattr(price, name)
        if hasattr(value, "tiers"):
            value = next((tier.price for tier in reversed(value.tiers) if tier.start <= start), value.base)
        return default if value is None else money(name, value)

    fresh = rate("input_mtok")
    written = rate("cache_write_mtok", fresh)
    cache = rate("cache_read_mtok", fresh), written, rate("cache_write_1h_mtok", written)
    return Rates(fresh, rate("output_mtok"), *cache, rate("requests_kcount") * 1000)
