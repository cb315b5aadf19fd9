"""The most that a request can spend, and the output cap that a budget can pay for."""

import math
from collections.abc import Callable, Iterator, Sequence

from budget_otel.models import prices, replies
from budget_otel.models.ask import Ask
from budget_otel.models.prices import MILLION
from budget_otel.models.sizes import Size
from budget_otel.models.spend import Model
from budget_otel.stores.account import Account, Denial
from budget_otel.values.refusals import Mistake
from budget_otel.values.usage import TOKEN_COUNTERS, Amounts

HELD = (*TOKEN_COUNTERS, "usd")
_DEAREST_TIER = (("service_tier", "priority"),)


class WorstCase:
    """A request's greatest possible amounts, as a function of its output cap."""

    def __init__(self, tokens: int, replies: int, input_cost: int, output_rate: int, output: int = 0) -> None:
        # For each counter, in millionths: a fixed part, and a part for each token of the cap.
        self._lines = {
            "input_tokens": (tokens * MILLION, 0),
            "output_tokens": (output * MILLION, replies * MILLION),
            "tokens": ((tokens + output) * MILLION, replies * MILLION),
            "usd": (input_cost, replies * output_rate),
        }

    @classmethod
    def of(
        cls, ask: Ask, size: Size, accounts: Sequence[Account], *, paid: bool, any_tier: bool, warm: bool
    ) -> "WorstCase":
        """A request that is `paid` has had a fixed price charged for it. A `warm` one hits its cache."""
        if ask.unseen:
            return cls(1, 0, 0 if paid or is_free(ask) else MILLION, 0, output=1)
        priced = [account for account in accounts if "usd" in account.limits]
        # Of a model with no name, a layer further in may know the price.
        unpriced = paid or ask.model == Model() or not (priced or prices.rates(ask.model, 0))
        costs = (
            (0, 0) if unpriced else _dearest(ask, size if warm else size._replace(cached=0), priced, any_tier)
        )
        return cls(size.tokens * ask.readings, ask.replies, *costs)

    def amounts(self, cap: int) -> Amounts:
        return {name: -(-(fixed + each * cap) // MILLION) for name, (fixed, each) in self._lines.items()}

    def affordable(
        self, accounts: Sequence[Account], set_aside: Callable[[Account, str], int], among: int = 1
    ) -> tuple[float, Denial | None]:
        """The highest cap that what is left pays for, and the limit that sets it. It may be negative."""
        best: tuple[float, Denial | None] = math.inf, None
        for account, counter in _enforced(accounts):
            tally, (fixed, each) = account.tally, self._lines[counter]
            left = account.limits[counter] - tally.used[counter] - set_aside(account, counter)
            room = left * MILLION // among - fixed if fixed or each else 0
            cap = -1 if room < 0 else room // each if each else math.inf
            if cap < best[0]:
                best = cap, Denial(account, counter, account.limits[counter], tally.used[counter])
        return best

    def bounds_output(self, accounts: Sequence[Account]) -> bool:
        return any(self._lines[counter][1] for _, counter in _enforced(accounts))


def is_free(ask: Ask) -> bool:
    rates = [prices.rates(model, 0) for model in (ask.model, *ask.fallbacks)]
    return not ask.fees and all(each is not None and not any(each) for each in rates)


def _dearest(ask: Ask, size: Size, priced: Sequence[Account], any_tier: bool) -> tuple[int, int]:
    """The cost of the input and the rate of the output, by whichever model or tier may answer."""
    tokens, cache, last = size.tokens, size.cache, replies.last_to(ask.model)
    models = [ask.model, *ask.fallbacks]
    if last is not None and prices.rates(last.model, tokens):
        # A deployment's own name may have no price, though the model behind it has.
        models = [*(models if prices.rates(ask.model, tokens) else ask.fallbacks), last.model]
    elif any_tier:
        models.append(ask.model.varied(_DEAREST_TIER))
    input_cost = output_rate = 0
    for model in models:
        rates = prices.rates(model, tokens) or _assumed(model, priced)
        # Other models cache unasked.
        may_write = cache or not ("claude" in model.name or model.provider == "anthropic")
        written = rates.cache_write_1h if cache == "1h" else rates.cache_write if may_write else 0
        inward = max(rates.input, written, rates.input_audio if "input_audio" in ask.modalities else 0)
        outward = [getattr(rates, name) for name in ask.modalities if name.startswith("output")]
        reading = (tokens - size.cached) * inward + size.cached * min(rates.cache_read, inward)
        input_cost = max(input_cost, reading * ask.readings + rates.request + rates.fees_for(ask.fees))
        output_rate = max(output_rate, rates.output, *outward)
    if last is not None and last.markup > 1:
        return math.ceil(input_cost * last.markup) + last.fee * MILLION, math.ceil(output_rate * last.markup)
    return input_cost, output_rate


def _assumed(model: Model, priced: Sequence[Account]) -> prices.Rates:
    for account in priced:
        if not account.shadow:
            raise Mistake(
                f"No price is known for the model {model.name!r}, so the usd limit of "
                f"{account.policy.name!r} could not hold. Give its dollars for a million tokens: "
                f'setup(prices={{{model.name!r}: {{"input_mtok": 3, "output_mtok": 15}}}})'
            )
    return prices.ASSUMED


def _enforced(accounts: Sequence[Account]) -> Iterator[tuple[Account, str]]:
    return ((a, counter) for a in accounts if not a.shadow for counter in HELD if counter in a.limits)
